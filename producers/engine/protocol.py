"""The requests of vLLM's API that the engine takes. As in vLLM, unknown keys are ignored and null means the default."""

from typing import Annotated, Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from producers.middleware.asgi import HttpError, read_body
from schemas.request_limits import TOO_MANY_VALUES, has_too_many_values

MAX_BODY_BYTES = 16 << 20
MAX_LOGPROBS = 20
MAX_DETOKENIZED = 1 << 20

Json = dict[str, Any]
_Name = Annotated[str, msgspec.Meta(max_length=4096)]
"""A model's name or a request's id. Its length is limited because a streamed reply repeats it in every chunk."""

_Body = TypeVar("_Body")


class SamplingParams(msgspec.Struct, kw_only=True):
    n: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    skip_special_tokens: bool | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool | None = None
    routed_experts_prompt_start: int | None = None
    # vLLM has these and this engine does not. They are read in order to be refused, not dropped.
    repetition_penalty: float | None = None
    presence_penalty: Any = None
    frequency_penalty: Any = None
    min_p: Any = None
    logit_bias: Any = None
    bad_words: Any = None
    allowed_token_ids: Any = None
    structured_outputs: Any = None

    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(dict.fromkeys(self.stop or ()))

    def unsupported(self) -> list[str]:
        names = ["presence_penalty", "frequency_penalty", "min_p", "logit_bias", "bad_words"]
        asked = {name: getattr(self, name) for name in [*names, "allowed_token_ids", "structured_outputs"]}
        asked["repetition_penalty"] = self.repetition_penalty not in (None, 1)
        return [name for name, value in asked.items() if value]


class TransferParams(msgspec.Struct, kw_only=True):
    do_remote_decode: bool = False
    do_remote_prefill: bool = False
    remote_host: str | None = None
    remote_port: int | None = None
    remote_request_id: str | None = None
    remote_weight_version: str | None = None
    remote_blocks_expiry_time: int | None = None
    signature: str | None = None
    asked_prompt_start: int | None = None
    """The client's own `routed_experts_prompt_start`, which the middleware adds."""


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Envelope(msgspec.Struct, kw_only=True):
    """The fields that generate and chat requests share."""

    model: _Name | None = None
    request_id: _Name | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: Annotated[str, msgspec.Meta(min_length=1, max_length=128, pattern=r"^[^@/\\\x00]*$")] | None = None
    """Validated as in vLLM and then ignored, since this engine shares no cache between requests."""
    kv_transfer_params: TransferParams | None = None

    @property
    def streams_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class GenerateRequest(Envelope, kw_only=True):
    token_ids: list[int]
    sampling_params: SamplingParams


class DetokenizeRequest(msgspec.Struct):
    tokens: Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]], msgspec.Meta(max_length=MAX_DETOKENIZED)]


async def body_of(request: Request) -> bytes:
    body = await read_body(request.scope, request.receive, MAX_BODY_BYTES)
    if has_too_many_values(body):
        raise HttpError(413, TOO_MANY_VALUES)
    return body


def parse(body: bytes, kind: type[_Body]) -> _Body:
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise HttpError(400, f"The request is not valid: {error!s:.300}") from None


def json_response(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
