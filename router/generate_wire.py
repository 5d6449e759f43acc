"""A generate request and its reply in vLLM's form, and the checks that a reply has all that training needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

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
from schemas.errors import EngineError, RoutingError
from schemas.routed_experts import MoeLayout, decode_npy, decode_response
from schemas.sampling_mask import read_sampling_mask

_FINISH_REASONS = {"stop", "length", "repetition", "abort"}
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


def request_body(request: Request, *, routes: bool) -> dict[str, Any]:
    """Return the JSON body of `request`. With `routes` it also asks for the routed experts."""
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


def read_reply(data: bytes, request: Request, layout: MoeLayout | None) -> list[Completion]:
    """Check a successful reply to `request`, and return its choices. Raises `BadReply` or `RoutingError`."""
    try:
        reply = _replies.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadReply(f"the engine's reply is not vLLM's: {error}") from None
    if len(reply.choices) != request.n:
        raise BadReply(f"asked the engine for {request.n} choices and got {len(reply.choices)}")
    return [_completion(choice, reply, request, layout) for choice in reply.choices]


def error_message(body: bytes) -> str:
    """Return the message of an error in vLLM's form, or else the start of `body`."""
    try:
        return str(msgspec.json.decode(body)["error"]["message"])[:500]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError):
        return body[:500].decode(errors="replace")


def blaming(engines: Iterable[str], problem: str) -> str:
    """Put the engines' names in front of a problem with their reply, so that they survive if the text is shortened."""
    names = ", ".join(dict.fromkeys(engines))
    return f"{names}: {problem}" if names else problem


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
