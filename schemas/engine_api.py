"""The limits of vLLM's `/inference/v1/generate`, and the part of its reply that rollbus reads."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MIN_TEMPERATURE = 0.01
"""An engine raises a smaller positive temperature to this, since dividing by it can overflow."""
MAX_REQUEST_STOPS = 4
"""The most stop strings that vLLM 0.35 takes in one request, by default."""
LOGPROB_ROUNDING = 1e-3
"""How far from 0 the logprob of a certain token may be."""
NO_LOGPROB = -9999
"""What vLLM sends in place of NaN and minus infinity."""
NOT_FINITE = "not finite"
"""In the detail of each group that is dropped because an engine computed NaN or infinity. The trainer counts those."""


class TokenLogprob(Struct, gc=False):
    logprob: float
    token_id: int | None = None
    token: str | None = None
    """In OpenAI's form of an entry, which has no `token_id`: `token_id:N`, or the token's text."""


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
    stop_reason: int | str | None = None
    sampling_mask: list[list[Annotated[int, Meta(ge=0, lt=2**31)]]] | None = None


class GenerateReply(Struct):
    choices: list[Choice]
    prompt_routed_experts: Any = None


class PromptLogprob(Struct, gc=False):
    logprob: float


class ScoredReply(Struct):
    prompt_logprobs: list[dict[int, PromptLogprob] | None] | None = None
    """For each of the prompt's tokens, a table by token id. The first has none."""
