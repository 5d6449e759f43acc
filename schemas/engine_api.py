"""The part of vLLM's reply to `/inference/v1/generate` that rollbus reads."""

from typing import Any

from msgspec import Struct


class TokenLogprob(Struct, gc=False):
    logprob: float


class Logprobs(Struct):
    content: list[TokenLogprob] | None = None


class VersionSpan(Struct):
    """Output tokens `start` to `end`, half-open, were sampled from the weights `version`."""

    version: str
    start: int
    end: int


class Choice(Struct):
    index: int
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    weight_versions: list[VersionSpan] | None = None
    routed_experts: Any = None


class GenerateReply(Struct):
    choices: list[Choice]
    prompt_routed_experts: Any = None
