"""A rollout's conversation: messages for the environment, exact tokens for the engines."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

from producers.chat.messages import Normal, call_entry, normal_message, normal_tools
from producers.chat.parsing import Parts, parse_reply
from producers.envs.api import Message, Reply, Tool
from producers.rollouts.history import History, SampledReply
from producers.rollouts.prompts import Prompt, Turn, build_prompt
from producers.rollouts.sampler import GroupSampler
from producers.rollouts.template import Template
from producers.rollouts.trajectory import Trajectory
from schemas.errors import ConfigError

_TOKENS_WORTH_A_THREAD = 8192
"""The template renders the whole conversation at each turn, and a rewritten one is tokenised again. From about this
length on that takes milliseconds, for which the event loop should not stand still."""
_renderer = ThreadPoolExecutor(1, "prompts")
"""Not the default pool, which synchronous agents can fill while they wait for these very prompts."""


class RecordingChat:
    """The `Chat` that environments get, which records every turn in `trajectory`.

    `stop` is `sampling.stop`, which the sampler sends to the engines and which is cut from replies here.
    """

    def __init__(self, template: Template, sampler: GroupSampler, stop: Sequence[str] = ()) -> None:
        self.trajectory = Trajectory()
        self.refusal: ConfigError | None = None
        """Why the run cannot go on. Kept, so that it ends the run even if the environment swallows it."""
        self._template = template
        self._sampler = sampler
        self._stop = stop
        self._messages: list[Normal] = []
        self._history = History()
        self._last: Turn | None = None
        self._calls = 0
        self._busy = False

    async def send(
        self, messages: str | Sequence[Message], *, tools: Sequence[Tool] | None = None, stop: str | Sequence[str] = ()
    ) -> Reply:
        new: Sequence[Message] = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        if tools is None:
            tools = self._last.prompt.tools if self._last else ()
        return await self._turn([*self._messages, *map(normal_message, new)], tools, stop)

    async def complete(
        self, messages: Sequence[Message], *, tools: Sequence[Tool] = (), stop: str | Sequence[str] = ()
    ) -> Reply:
        return await self._turn([normal_message(message) for message in messages], tools, stop)

    def set_column(self, name: str, values: float | Sequence[float], *, turn: int = -1) -> None:
        self.trajectory.set_column(name, values, turn)

    def credit(self, reward: float, *, turn: int = -1) -> None:
        self.trajectory.credit(reward, turn)

    async def _turn(self, messages: list[Normal], tools: Sequence[Tool], stop: str | Sequence[str]) -> Reply:
        if self._busy:
            raise RuntimeError("a chat takes one turn at a time; await each reply before asking for the next")
        stop = [stop] if isinstance(stop, str) else list(stop or ())
        self._busy = True
        try:
            prompt = await self._prompt(messages, normal_tools(tools) if tools else [])
            ids = await self._sampler.turn(self.trajectory, prompt.tokens, stop)
        finally:
            self._busy = False
        sampled = self._read(prompt, ids, [*self._stop, *stop])
        reply = sampled.reply
        self._history.add(sampled)
        self._last = Turn(prompt, sampled)
        self._messages = [*messages, {"role": "assistant", "content": reply.text}]
        if prompt.tools:
            metrics = self.trajectory.metrics
            metrics["tool_calls"] = metrics.get("tool_calls", 0) + len(reply.tool_calls)
            metrics["malformed_tool_calls"] = metrics.get("malformed_tool_calls", 0) + reply.malformed_calls
        # An environment may change a call's arguments as it runs the tool.
        return replace(reply, tool_calls=deepcopy(reply.tool_calls)) if reply.tool_calls else reply

    async def _prompt(self, messages: list[Normal], tools: list[Tool]) -> Prompt:
        def build() -> Prompt:
            return build_prompt(self._template, self._history.restore(messages), tools, self._last)

        try:
            if len(self.trajectory.tokens) < _TOKENS_WORTH_A_THREAD:
                return build()
            return await asyncio.get_running_loop().run_in_executor(_renderer, build)
        except ConfigError as error:
            self.refusal = error
            raise

    def _read(self, prompt: Prompt, ids: list[int], stop: Sequence[str]) -> SampledReply:
        template, finish_reason = self._template, self.trajectory.finish_reason
        end_token = template.special_tokens.get(ids[-1], "") if ids else ""
        stopped_by_token = finish_reason == "stop" and not self.trajectory.stop_string
        if not stopped_by_token and end_token not in template.end_tokens:
            end_token = ""
        text = template.decode(ids[:-1] if end_token else ids)
        text = text[: min((at for each in stop if (at := text.find(each)) >= 0), default=len(text))]
        cut = finish_reason != "stop"
        parts = parse_reply(template.format, text, prompt.tools, lead=prompt.lead, end=end_token, cut=cut)
        # Nine letters and digits, which is what the strictest templates demand of an id.
        parts.calls = [replace(call, id=f"call{self._calls + n:05d}") for n, call in enumerate(parts.calls)]
        self._calls += len(parts.calls)
        reply = Reply(
            text,
            finish_reason,
            len(prompt.tokens),
            len(ids),
            token_ids=tuple(ids),
            reasoning=parts.reasoning,
            content=parts.content,
            tool_calls=tuple(parts.calls),
            malformed_calls=parts.malformed_calls,
            unfinished_reasoning=parts.unfinished_reasoning,
        )
        if prompt.prefill or prompt.lead.partition("<think>")[2].strip():
            whole = parse_reply(template.format, prompt.lead + text, prompt.tools, end=end_token, cut=cut)
            parts = replace(whole, calls=parts.calls)
        return SampledReply(reply, prompt.prefill, end_token, _as_message(template, prompt, text, parts))


def _as_message(template: Template, prompt: Prompt, text: str, parts: Parts) -> Normal:
    """Write a turn for the history: as parts where the template renders them, and otherwise as it was sampled."""
    # A `<think>` at the end of the user's own text stays in the user's message.
    opened_by_user = bool(prompt.history) and prompt.history[-1]["content"].endswith(prompt.lead) and not prompt.prefill
    written = text if opened_by_user else prompt.lead + text
    if not (template.shows_calls(len(parts.calls)) if parts.calls else template.reasoning_key):
        return {"role": "assistant", "content": written}
    message: Normal = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if parts.calls:
        message["tool_calls"] = [call_entry(call) for call in parts.calls]
    return message
