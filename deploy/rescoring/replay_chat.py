"""A worker's chat with a recording in the place of the engines.

The environment asks as it would in a run. Each prompt is checked against the recorded one, and the recorded reply is
read by the worker's own code.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import numpy as np

from deploy.rescoring.transcripts import RecordedTurn, Transcript
from producers.chat.messages import Normal
from producers.envs.api import ConversationTooLong, Tool
from producers.rollouts.chat import RecordingChat
from producers.rollouts.prompts import Prompt
from producers.rollouts.sampler import GroupSampler
from producers.rollouts.template import Template
from producers.rollouts.trajectory import Trajectory
from router.generate_wire import Completion
from schemas.config.model import ModelConfig
from schemas.config.rollouts import SamplingConfig, check_stop_strings
from schemas.model.stop_strings import StopMatcher

_ANY_DATE = "[day of sampling]"
"""Stands for the day on which a rollout was sampled, which some chat templates write into the prompt."""
_LONGEST_DATE = 64
_AFTER_THE_DATE = 8
"""So many characters after the date show where it ends in the recorded prompt."""
_NO_LOGPROBS = np.empty(0, np.float32)
_SHOWN_CHARACTERS = 30


class Diverged(Exception):
    """The environment does not ask what the recording has."""

    def __init__(self, turn: int, difference: str) -> None:
        super().__init__(difference)
        self.turn = turn


class OutOfReplies(Diverged):
    """The environment asks for more turns than were recorded."""


class ReplayTemplate(Template):
    """A template that leaves the date open, and can decode many replies at once."""

    def __init__(self, model: ModelConfig, sampling: SamplingConfig, reply_format: str) -> None:
        super().__init__(model, sampling.chat_template_args, reply_format)
        self._tokenizer.chat_template = _without_date(self._tokenizer.chat_template)
        if "chat_template" in self._args:
            self._args["chat_template"] = _without_date(self._args["chat_template"])
        self._decoded: dict[tuple[int, ...], str] = {}

    @contextmanager
    def decoded_ahead(self, replies: Iterable[list[int]]) -> Iterator[None]:
        """Decode `replies`, less their end tokens, on all cores, for `decode` to find during the block."""
        bodies = list({tuple(ids[:-1] if ids[-1] in self.special_tokens else ids) for ids in replies if ids})
        texts = self.backend_tokenizer.decode_batch(bodies, skip_special_tokens=False)
        self._decoded.update(zip(bodies, texts, strict=True))
        try:
            yield
        finally:
            for body in bodies:
                self._decoded.pop(body, None)

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._decoded.get(tuple(tokens))
        return super().decode(tokens) if text is None else text


class ReplayChat(RecordingChat):
    """`limit` is the model's length. `openings` is shared by a group's chats, whose first prompt is usually the same."""

    def __init__(
        self,
        template: Template,
        sampling: SamplingConfig,
        limit: int | None,
        transcript: Transcript,
        openings: list[tuple[list[Normal], Prompt]],
    ) -> None:
        self._replies = _RecordedReplies(template, sampling, limit, transcript)
        super().__init__(template, cast(GroupSampler, self._replies), sampling.stop)
        self.diverged: Diverged | None = None
        """Kept, in case the environment swallows it."""
        self._limit = limit
        self._transcript = transcript
        self._openings = openings

    @property
    def last_text(self) -> str:
        return self._last.sampled.reply.text if self._last else ""

    def check_all_was_asked(self) -> None:
        """Raise `Diverged` unless the environment has asked for exactly the recorded turns."""
        if self.diverged:
            raise self.diverged
        if (asked := self._replies.given) < len(self._transcript):
            raise Diverged(asked + 1, f"it ends after {asked} of the {len(self._transcript)} recorded turns")

    async def _prompt(self, messages: list[Normal], tools: list[Tool]) -> Prompt:
        number = self._replies.given
        recorded = self._transcript[number].prompt if number < len(self._transcript) else None
        for known, opening in self._openings if number == 0 else ():
            if (known, opening.tools, opening.tokens) == (messages, tools, recorded):
                return opening
        prompt = await super()._prompt(messages, tools)
        if recorded is None:
            if self._limit and len(prompt.tokens) >= self._limit:
                raise ConversationTooLong(len(prompt.tokens), self._limit)
            self.diverged = OutOfReplies(number + 1, f"it asks for more than the {number} recorded turns")
            raise self.diverged
        if prompt.tokens != recorded:
            if difference := _difference(self._template.decode(prompt.tokens), self._template.decode(recorded)):
                self.diverged = Diverged(number + 1, difference)
                raise self.diverged
            prompt = replace(prompt, tokens=recorded)
        if number == 0:
            self._openings[:] = [(messages, prompt)]
        return prompt


class _RecordedReplies:
    """Has the one method of `GroupSampler` that a chat calls."""

    def __init__(self, template: Template, sampling: SamplingConfig, limit: int | None, transcript: Transcript) -> None:
        self.given = 0
        self._template = template
        self._sampling = sampling
        self._limit = limit
        self._transcript = transcript

    async def turn(self, trajectory: Trajectory, prompt: list[int], stop: Sequence[str] = ()) -> list[int]:
        turn = self._transcript[self.given]
        self.given += 1
        stop_string = self._stop_string(turn, stop)
        finish_reason = turn.finish_reason or ("stop" if stop_string else self._finish_reason(turn))
        completion = Completion(turn.reply, _NO_LOGPROBS, [], finish_reason, None, stop_string=stop_string)
        trajectory.add(prompt, [completion], finish_reason)
        return turn.reply

    def _stop_string(self, turn: RecordedTurn, stop: Sequence[str]) -> str | None:
        """Find the stop string that ended a reply, which is not recorded.

        Matching is slow, and is left out where it cannot change the reply: if the finish reason is known and the last
        token is no special one.
        """
        if not (stop or self._sampling.stop) or not turn.reply:
            return None
        if turn.finish_reason and turn.reply[-1] not in self._template.special_tokens:
            return None
        strings = check_stop_strings([*stop, *self._sampling.stop])
        matcher = StopMatcher(self._template.backend_tokenizer, strings, turn.prompt)
        return next(filter(None, map(matcher.feed, turn.reply)), None)

    def _finish_reason(self, turn: RecordedTurn) -> str:
        """A reply ran out of tokens if it has all that it was allowed, and no end token."""
        room = self._limit - len(turn.prompt) if self._limit else self._sampling.max_tokens
        if len(turn.reply) < min(self._sampling.max_tokens, room):
            return "stop"
        return "stop" if self._template.special_tokens.get(turn.reply[-1]) in self._template.end_tokens else "length"


def _without_date(source: Any) -> Any:
    """Make a chat template, or each of a model's named ones, write `_ANY_DATE` where it asks for the time."""
    if isinstance(source, dict):
        return {name: _without_date(each) for name, each in source.items()}
    if isinstance(source, str) and "strftime_now" in source:
        return "{% macro strftime_now(format) %}" + _ANY_DATE + "{% endmacro %}\n" + source
    return source


def _difference(asked: str, recorded: str) -> str:
    """Say where two prompts part, or return "" if they are equal but for the date."""
    while _ANY_DATE in asked:
        before, _, after = asked.partition(_ANY_DATE)
        following = after.partition(_ANY_DATE)[0][:_AFTER_THE_DATE]
        end = recorded.find(following, len(before), len(before) + _LONGEST_DATE + len(following))
        asked = before + recorded[len(before) : max(end, 0)].replace(_ANY_DATE, "") + after
    if asked == recorded:
        return ""
    pairs = enumerate(zip(asked, recorded, strict=False))
    same = next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(asked), len(recorded)))
    shown = slice(max(same - _SHOWN_CHARACTERS, 0), same + _SHOWN_CHARACTERS)
    return f"its prompt has {asked[shown]!r} where the recording has {recorded[shown]!r}"
