"""Sampling turns for the rollouts of one group."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from producers.envs.api import ConversationTooLong, DropGroup
from producers.rollouts.trajectory import Trajectory
from router.generate import GenerateClient, Session
from router.generate_wire import BadReply, Completion, Request, RequestRefused, blaming
from schemas.config.inference import InferenceConfig
from schemas.config.rollouts import SamplingConfig, check_stop_strings
from schemas.engine_api import MAX_REQUEST_STOPS
from schemas.errors import RoutingError
from schemas.events import ModelAnnounced, is_label
from schemas.group_payload import row_bytes
from schemas.model.stop_strings import StopMatcher

_SHARED_REPLY_BYTES = 16 << 20
"""Parsing a reply holds the GIL, so requests are joined only while their one reply stays under this size."""
_BYTES_PER_LOGPROB = 150
_BYTES_PER_KEPT_ID = 7


@dataclass
class _Shared:
    """Equal requests made in one turn of the event loop, which go out as one with `n` choices."""

    count: int
    task: asyncio.Task[list[Completion]]


class GroupSampler:
    def __init__(
        self,
        client: GenerateClient,
        session: Session,
        model: ModelAnnounced,
        tokenizer: Tokenizer,
        sampling: SamplingConfig,
        inference: InferenceConfig,
    ) -> None:
        self.failure: DropGroup | None = None
        """Kept, so that an environment which swallows it cannot have a broken rollout scored."""
        self._client = client
        self._session = session
        self._model = model
        self._tokenizer = tokenizer
        self._sampling = sampling
        self._limit = inference.max_model_len or model.max_positions or 1 << 62
        # Under prefill/decode the first choice to read the prompt's KV releases it.
        self._most_shared = 1 if inference.disaggregated else inference.max_num_seqs
        self._gathering: dict[tuple[object, ...], _Shared] = {}
        self._tasks: list[asyncio.Task[list[Completion]]] = []

    async def turn(self, trajectory: Trajectory, prompt: list[int], stop: Sequence[str] = ()) -> list[int]:
        """Sample a reply to `prompt` into `trajectory`. A request that an engine aborts is continued.

        The reply ends with the token that completes one of `stop` or of `sampling.stop`. Raises `ValueError` for stop
        strings that cannot be used.
        """
        stop_strings = check_stop_strings([*stop, *self._sampling.stop])
        trajectory.unanswered = prompt
        if len(prompt) >= self._limit:
            raise ConversationTooLong(len(prompt), self._limit)
        budget = min(self._sampling.max_tokens, self._limit - len(prompt))
        try:
            return await self._sample(trajectory, prompt, budget, stop_strings)
        except RoutingError as error:
            self.failure = DropGroup("bad_routes", str(error))
        except RequestRefused as error:
            self.failure = DropGroup("request_refused", str(error))
        except BadReply as error:
            self.failure = DropGroup("bad_reply", str(error))
        raise self.failure

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _sample(self, trajectory: Trajectory, prompt: list[int], budget: int, stop: tuple[str, ...]) -> list[int]:
        # One id outside the vocabulary can kill an engine.
        if not prompt or not self._in_vocabulary(prompt):
            raise RequestRefused(f"the prompt is empty, or has ids outside the vocabulary of {self._model.vocab_size}")
        request = self._request(prompt, budget, stop, trajectory.routes_from(prompt))
        # The engine's matching only saves work. It takes a few strings, and sees a continued reply in pieces.
        matcher = StopMatcher(self._tokenizer, stop, prompt) if stop else None
        parts: list[Completion] = []
        while True:
            part = await self._generate(request)
            if part.tokens:
                if problem := self._problem_with(part):
                    raise BadReply(blaming(part.engines, problem))
                part = _end_at_stop_string(part, matcher) if matcher else part
                parts.append(part)
            if part.finish_reason != "abort" or len(part.tokens) == request.max_tokens:
                break
            if part.tokens:
                asked, left = request.prompt + part.tokens, request.max_tokens - len(part.tokens)
                request = replace(request, prompt=asked, max_tokens=left, routes_from=len(asked) - 1)
            await asyncio.sleep(0.02)
        # Only now, so that a turn which the environment gives up leaves nothing behind.
        trajectory.add(prompt, parts, "length" if part.finish_reason == "abort" else part.finish_reason)
        return request.prompt[len(prompt) :] + part.tokens

    def _request(self, prompt: list[int], budget: int, stop: tuple[str, ...], routes_from: int) -> Request:
        sampling = self._sampling
        temperature, top_k = sampling.temperature, sampling.effective_top_k
        if sampling.truncates and temperature == 0:
            temperature, top_k = 1.0, 1  # Greedy evaluation. An engine that returns kept sets refuses temperature 0.
        return Request(
            prompt, budget, temperature, routes_from, top_p=sampling.top_p, top_k=top_k, stop=stop[:MAX_REQUEST_STOPS]
        )

    def _problem_with(self, completion: Completion) -> str | None:
        if not self._in_vocabulary(completion.tokens):
            return f"the engine sampled ids outside the vocabulary of {self._model.vocab_size}"
        if completion.kept is not None and completion.kept.values.max() >= self._model.vocab_size:
            return f"the engine's sampling_mask has ids outside the vocabulary of {self._model.vocab_size}"
        if unknown := [span.version for span in completion.versions if not is_label(span.version)]:
            return f"the engine sampled from weights labelled {unknown[0]!r}, which this run did not publish"
        return None

    def _in_vocabulary(self, tokens: list[int]) -> bool:
        return min(tokens) >= 0 and max(tokens) < self._model.vocab_size

    async def _generate(self, request: Request) -> Completion:
        if self._most_shared == 1 or request.routes_from:
            return (await self._client.generate(request, self._session))[0]
        key = (request.max_tokens, request.stop, *request.prompt)
        shared = self._gathering.get(key)
        if shared is None or shared.count >= min(self._most_shared, _SHARED_REPLY_BYTES // self._reply_bytes(request)):

            async def send() -> list[Completion]:
                assert shared is not None
                if self._gathering.get(key) is shared:
                    del self._gathering[key]
                return await self._client.generate(replace(request, n=shared.count), self._session)

            shared = self._gathering[key] = _Shared(0, asyncio.create_task(send()))
            self._tasks.append(shared.task)
        index, shared.count = shared.count, shared.count + 1
        return (await asyncio.shield(shared.task))[index]

    def _reply_bytes(self, request: Request) -> int:
        row = row_bytes(self._model.layout) if self._model.layout else 0
        sampled = _BYTES_PER_LOGPROB + min(request.top_k, self._model.vocab_size) * _BYTES_PER_KEPT_ID
        return (len(request.prompt) + request.max_tokens) * row * 4 // 3 + request.max_tokens * sampled


def _end_at_stop_string(part: Completion, matcher: StopMatcher) -> Completion:
    """End `part` with the token that completes a stop string, whether or not the engine stopped there."""
    for count, token in enumerate(part.tokens, start=1):
        if stop_string := matcher.feed(token):
            return part.stopped_at(count, stop_string)
    if part.stop_string:
        # The match is not in the reply. When a prompt ends inside a character, vLLM searches the prompt's text too.
        return replace(part, finish_reason="abort", stop_string=None)
    return part
