"""The client that sends generate requests through the router, and validates the engines' replies."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import aiohttp
import msgspec
import numpy as np
from numpy.typing import NDArray

from schemas.columns import Ragged
from schemas.engine_api import (
    LOGPROB_ROUNDING,
    NO_LOGPROB,
    NOT_FINITE,
    Choice,
    GenerateReply,
    TokenLogprob,
    VersionSpan,
)
from schemas.engine_names import NAME_HEADER, read_engine_names
from schemas.errors import EngineError, RoutingError
from schemas.routed_experts import MoeLayout, decode_npy, decode_response
from schemas.sampling_mask import read_sampling_mask

_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
"""Statuses after which a request is sent again. The router answers 500 for a prefill engine that is paused."""
_NOT_FINITE_ANSWERS = ("logits are not finite", "Out of range float values are not JSON compliant")
"""How an engine's error says that it computed NaN: the embedded engine's words, and those of vLLM's JSON encoder."""
_NOT_FINITE_TRIES = 3
"""The fault may be one engine's, so others get the request too. If it is the weights', no wait would help."""
_FINISH_REASONS = {"stop", "length", "repetition", "abort"}
_DECODE_IN_THREAD_BYTES = 1 << 20
_FINISH_TIMEOUT = aiohttp.ClientTimeout(total=10)
_replies = msgspec.json.Decoder(GenerateReply)


class RequestRefused(EngineError):
    """The engine will never take this request."""

    retryable = False


class BadReply(EngineError):
    """The engine answered with less than training needs."""

    retryable = False


@dataclass(frozen=True, slots=True)
class Request:
    prompt: list[int]
    max_tokens: int
    temperature: float
    routes_from: int = 0
    """The first token whose routes are wanted."""
    n: int = 1
    top_p: float = 1.0
    top_k: int = 0
    """If it is not 0, the reply must have each token's kept set. A `top_p` under 1 needs it."""
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Completion:
    tokens: list[int]
    logprobs: NDArray[np.float32]
    versions: list[VersionSpan]
    finish_reason: str
    routes: NDArray[Any] | None
    """Checked rows for tokens `routes_from` to the last but one. None without a layout, or without tokens."""
    kept: Ragged | None = None
    """Each token's kept set, if sampling was truncated."""
    stop_string: str | None = None
    """The stop string at which it ended."""
    engines: tuple[str, ...] = ()
    """The names of the engine that sampled it, and then of any that ran its prompt. Empty if the reply has none."""

    def stopped_at(self, count: int, stop_string: str) -> Self:
        """Return what the engine would have sent if it had stopped after `count` tokens, at `stop_string`."""
        surplus = len(self.tokens) - count
        return replace(
            self,
            tokens=self.tokens[:count],
            logprobs=self.logprobs[:count],
            versions=[VersionSpan(s.version, s.start, min(s.end, count)) for s in self.versions if s.start < count],
            finish_reason="stop",
            routes=None if self.routes is None else self.routes[: len(self.routes) - surplus],
            kept=None if self.kept is None else self.kept[:count],
            stop_string=stop_string,
        )


class Session:
    """Requests that should share an engine, and so its prefix cache."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.ids = [f"{name}-0"]
        """Every id that the router has known it by."""
        self.last_error: str | None = None
        self.last_status = 0
        self.engines: dict[str, None] = {}
        """The names of the engines that have answered its requests, in the order of their first answers."""

    @property
    def id(self) -> str:
        return self.ids[-1]

    def reassign(self, failed_id: str) -> None:
        """Take a new id, so that the router picks an engine again, unless another request already has."""
        if self.id == failed_id:
            self.ids.append(f"{self._name}-{len(self.ids)}")


class GenerateClient:
    """Sends generate requests, and retries them.

    It uses aiohttp, whose cost for each request stays flat with thousands in flight; httpx's does not.
    """

    def __init__(
        self,
        url: str,
        layout: MoeLayout | None,
        may_send: Callable[[], Awaitable[object]],
        *,
        finish_sessions: bool = False,
    ) -> None:
        """Make a client for the router at `url`. `may_send` is awaited before every attempt.

        Set `finish_sessions` for a router that measures load by open sessions. Unless it is told when they end, it
        assigns sessions round robin, however far an engine has fallen behind.
        """
        self.url = url
        self._layout = layout
        self._may_send = may_send
        self._finish_sessions = finish_sessions
        self._finishing: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            # Shorter than the servers' keep-alive, so that no request lands on a connection as it closes.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            await asyncio.gather(*self._finishing)
        finally:
            await self._http.close()

    @contextmanager
    def session(self, name: str) -> Iterator[Session]:
        """Open a session for the block.

        Its failed ids are also finished only when the block ends. Otherwise an engine that refuses every request would
        look the least loaded.
        """
        session = Session(name)
        try:
            yield session
        finally:
            if self._finish_sessions:
                task = asyncio.create_task(self._finish(session))
                self._finishing.add(task)
                task.add_done_callback(self._finishing.discard)

    async def generate(self, request: Request, session: Session) -> list[Completion]:
        """Sample completions, retrying through pauses, restarts and overload. The caller sets the deadline.

        Raises `RequestRefused`, `BadReply` or `RoutingError`.
        """
        body = msgspec.json.encode(_body(request, routes=self._layout is not None))
        not_finite: list[tuple[str, ...]] = []
        for failures in itertools.count():
            await self._may_send()
            session_id = session.id
            status, reply, engines = await self._post(body, session_id)
            session.engines |= dict.fromkeys(engines)
            if status == 200:
                break
            message = error_message(reply)
            answer = f"{self.url} answered {status}: {message}" if status else message
            session.last_error = blaming(engines, answer)
            session.last_status = status
            if any(words in message for words in _NOT_FINITE_ANSWERS):
                not_finite.append(engines)
                if len(not_finite) == _NOT_FINITE_TRIES:
                    problem = f"the engine's numbers are {NOT_FINITE}: {answer}"
                    raise BadReply(blaming(itertools.chain(*not_finite), problem))
            elif status and status not in _RETRYABLE_STATUSES:
                raise RequestRefused(session.last_error)
            session.reassign(session_id)
            await asyncio.sleep(min(0.02 * 2 ** min(failures, 7), 2) * random.uniform(0.5, 1))
        try:
            if len(reply) > _DECODE_IN_THREAD_BYTES:
                completions = await asyncio.to_thread(read_reply, reply, request, self._layout)
            else:
                completions = read_reply(reply, request, self._layout)
        except (BadReply, RoutingError) as error:
            raise type(error)(blaming(engines, str(error))) from None
        return [replace(completion, engines=engines) for completion in completions]

    async def _finish(self, session: Session) -> None:
        # A router that does not answer is replaced, and its sessions go with it.
        with suppress(aiohttp.ClientError, TimeoutError):
            for session_id in session.ids:
                query = {"session_id": session_id}
                async with self._http.post(
                    f"{self.url}/finish_session", params=query, timeout=_FINISH_TIMEOUT
                ) as reply:
                    await reply.read()

    async def _post(self, body: bytes, session_id: str) -> tuple[int, bytes, tuple[str, ...]]:
        """Send one request, and return its status, its body and the names of the engines that answered.

        Status 0 means no answer, and the body has the cause.
        """
        headers = {"Content-Type": "application/json", "X-Session-ID": session_id}
        try:
            async with self._http.post(f"{self.url}/inference/v1/generate", data=body, headers=headers) as response:
                engines = read_engine_names(response.headers.get(NAME_HEADER, ""))
                return response.status, await response.read(), engines
        except (aiohttp.ClientError, TimeoutError) as error:
            return 0, f"{self.url} did not answer: {error}".encode(), ()


def blaming(engines: Iterable[str], problem: str) -> str:
    """Put the engines' names in front of a problem with their reply, where a cut of the text leaves them."""
    names = ", ".join(dict.fromkeys(engines))
    return f"{names}: {problem}" if names else problem


def read_reply(data: bytes, request: Request, layout: MoeLayout | None) -> list[Completion]:
    try:
        reply = _replies.decode(data)
    except msgspec.DecodeError as error:
        raise BadReply(f"the engine's reply is not vLLM's: {error}") from None
    if len(reply.choices) != request.n:
        raise BadReply(f"asked the engine for {request.n} choices and got {len(reply.choices)}")
    return [_completion(choice, reply, request, layout) for choice in reply.choices]


def _body(request: Request, *, routes: bool) -> dict[str, Any]:
    sampling: dict[str, Any] = {
        "n": request.n,
        "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "logprobs": 0,
        # These are always sent, so that a model's own defaults cannot change the distribution that the trainer scores.
        "top_p": request.top_p,
        "top_k": request.top_k,
        "repetition_penalty": 1.0,
    }
    if request.stop:
        # Otherwise special tokens are left out of the text that the engine searches.
        sampling |= {"stop": request.stop, "skip_special_tokens": False}
    else:
        sampling["detokenize"] = False  # The API server would turn every token into text that nobody reads.
    if routes:
        sampling["routed_experts_prompt_start"] = request.routes_from
    return {"token_ids": request.prompt, "sampling_params": sampling}


def _completion(choice: Choice, reply: GenerateReply, request: Request, layout: MoeLayout | None) -> Completion:
    tokens, versions = choice.token_ids or [], choice.weight_versions or []
    content = (choice.logprobs and choice.logprobs.content) or []
    if choice.finish_reason not in _FINISH_REASONS or (not tokens and choice.finish_reason != "abort"):
        raise BadReply(f"the engine's reply has {len(tokens)} tokens and finish_reason {choice.finish_reason!r}")
    if len(tokens) > request.max_tokens:
        raise BadReply(f"asked the engine for at most {request.max_tokens} tokens and got {len(tokens)}")
    logprobs = _logprobs(content, tokens)
    starts, ends = [span.start for span in versions], [span.end for span in versions]
    if [0, *ends] != [*starts, len(tokens)] or [0, *ends] != sorted([0, *ends]):
        raise BadReply(f"the engine's weight_versions do not cover its {len(tokens)} tokens: {versions}")
    routes = None
    if layout and tokens:
        body = {
            "choices": [{"index": 0, "token_ids": tokens, "routed_experts": choice.routed_experts}],
            "prompt_routed_experts": reply.prompt_routed_experts,
        }
        routes = decode_response(body, layout=layout, prompt_len=len(request.prompt), start=request.routes_from)
        # Stock vLLM does not echo the start, and one row too many passes for the last token's.
        encoded = choice.routed_experts
        if request.routes_from == 1 and isinstance(encoded, str) and len(decode_npy(encoded)) != len(routes):
            raise RoutingError("the engine sent routes from token 0, and token 1 was asked for")
    try:
        kept = read_sampling_mask(choice.sampling_mask, tokens, logprobs) if request.top_k and tokens else None
    except ValueError as error:
        raise BadReply(str(error)) from None
    stop_string = choice.stop_reason if choice.stop_reason in request.stop else None
    return Completion(tokens, logprobs, versions, str(choice.finish_reason), routes, kept, stop_string)


def _logprobs(content: list[TokenLogprob], tokens: list[int]) -> NDArray[np.float32]:
    """Check that `content` has a possible logprob for each of `tokens`, and return them."""
    if len(content) != len(tokens):
        raise BadReply(f"the engine gave {len(content)} logprobs for {len(tokens)} tokens")
    for entry, token in zip(content, tokens, strict=True):
        if not entry.logprob > NO_LOGPROB:
            raise BadReply(f"the engine sampled a token whose logprob is {NOT_FINITE}")
        if entry.logprob > LOGPROB_ROUNDING:
            raise BadReply(f"the engine gave the positive logprob {entry.logprob:g}; it may be sending logits")
        if entry.token_id is not None and entry.token_id != token:
            raise BadReply(f"the engine sampled token {token} and gave the logprob of token {entry.token_id}")
        if entry.token and entry.token.startswith("token_id:") and entry.token != f"token_id:{token}":
            raise BadReply(f"the engine sampled token {token} and gave the logprob of {entry.token:.40}")
    return np.array([entry.logprob for entry in content], np.float32)


def error_message(body: bytes) -> str:
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (msgspec.DecodeError, KeyError, TypeError):
        return body[:500].decode(errors="replace")
