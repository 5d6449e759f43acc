"""`POST /v1/chat/completions`: text messages through the model's chat template."""

import asyncio
import time
from typing import Annotated, Any, Literal, cast

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from transformers import PreTrainedTokenizerBase

from producers.engine.frontend import Frontend
from producers.engine.generation import Sequence
from producers.engine.protocol import Envelope, Json, SamplingParams, body_of, json_response, parse
from producers.engine.replies import LOWEST_LOGPROB, await_end, stream, streamed_usage, usage
from producers.middleware.asgi import HttpError
from schemas.model.prompt_tokens import TooManyTokens, encode_prompt
from schemas.request_limits import MAX_MESSAGES


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Message(msgspec.Struct):
    role: str
    content: str | list[_TextPart]


class _ChatRequest(Envelope, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[Any] | None = None
    response_format: dict[str, Any] | None = None


class _ChatSampling(SamplingParams, kw_only=True):
    logprobs: Any = None
    """Overrides the type: in a chat request it is a flag, and in `SamplingParams` a count."""


async def chat(frontend: Frontend, request: Request) -> Response:
    raw = await body_of(request)
    body, params = parse(raw, _ChatRequest), parse(raw, _ChatSampling)
    if body.tools or (body.response_format or {}).get("type", "text") != "text":
        raise HttpError(400, "The embedded engine does not support tools or response_format.")
    if params.stop or params.prompt_logprobs is not None:
        name = "stop" if params.stop else "prompt_logprobs"
        raise HttpError(400, f"The embedded engine supports {name} only at /inference/v1/generate.", name)
    prompt = await asyncio.to_thread(_render, frontend.tokenizer, body, frontend.max_model_len)
    params.logprobs = (body.top_logprobs or 0) if body.logprobs else None
    params.max_tokens = params.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params.routed_experts_prompt_start = len(prompt)  # The reply has no routes.
    generation = await frontend.start(request, body, prompt, params, "chatcmpl-")
    common = {"id": generation.request_id, "created": int(time.time()), "model": frontend.model_name}
    texts = [_Detokenizer(frontend.tokenizer, sequence) for sequence in generation.sequences]

    def choice(sequence: Sequence, start: int, end: int, finished: bool) -> Json:
        message = {"content": texts[sequence.index].advance(end, finished)}
        return {
            "index": sequence.index,
            "delta" if body.stream else "message": message if start else {"role": "assistant", **message},
            "logprobs": _logprobs(frontend.tokenizer, sequence, start, end) if body.logprobs else None,
            "finish_reason": sequence.finish_reason if finished else None,
            "stop_reason": frontend.stop_reason(sequence) if finished else None,
        }

    def chunk(sequence: Sequence, start: int, end: int, finished: bool) -> Json:
        return {**common, "object": "chat.completion.chunk", "choices": [choice(sequence, start, end, finished)]}

    def last() -> Json:
        return {**common, "object": "chat.completion.chunk", "choices": [], "usage": streamed_usage(generation)}

    if body.stream:
        return stream(frontend.scheduler, generation, chunk, last if body.streams_usage else None)
    await await_end(frontend.scheduler, request, generation)
    return json_response(
        {
            **common,
            "object": "chat.completion",
            "choices": [choice(sequence, 0, len(sequence.tokens), True) for sequence in generation.sequences],
            "usage": usage(generation),
            "kv_transfer_params": frontend.transfer_params(request, body, generation),
        }
    )


def _render(tokenizer: PreTrainedTokenizerBase, body: _ChatRequest, max_model_len: int) -> list[int]:
    messages = [{"role": message.role, "content": _text_of(message)} for message in body.messages]
    variables = body.chat_template_kwargs or {}
    if "chat_template" in variables:
        raise HttpError(400, "A request cannot bring its own chat template.", "chat_template_kwargs")
    try:
        text = tokenizer.apply_chat_template(
            messages, add_generation_prompt=body.add_generation_prompt, tokenize=False, **variables
        )
        return encode_prompt(tokenizer, cast(str, text), max_model_len)
    except TooManyTokens as error:
        problem = f"The messages have at least {error.counted} tokens, and the model's length is {max_model_len}."
        raise HttpError(400, problem, "messages") from None
    except Exception as error:  # A template raises what it likes, and the tokenizers library a bare Exception.
        raise HttpError(400, f"The messages cannot be turned into tokens: {error!s:.300}", "messages") from None


def _text_of(message: _Message) -> str:
    return message.content if isinstance(message.content, str) else "\n".join(part.text for part in message.content)


class _Detokenizer:
    """Turns a sequence's tokens into text incrementally."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, sequence: Sequence) -> None:
        self._tokenizer = tokenizer
        self._tokens = sequence.tokens
        self._context = self._sent = 0

    def advance(self, end: int, finished: bool) -> str:
        """Return the text that the tokens up to `end` add. A token's text depends on the tokens before it."""
        before, after = (
            cast(str, self._tokenizer.decode(self._tokens[self._context : stop], skip_special_tokens=True))
            for stop in (self._sent, end)
        )
        if not finished and (after == before or after.endswith("\N{REPLACEMENT CHARACTER}")):
            return ""  # A character's remaining bytes are still to come.
        self._context, self._sent = self._sent, end
        return after[len(before) :]


def _logprobs(tokenizer: PreTrainedTokenizerBase, sequence: Sequence, start: int, end: int) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text = cast(str, tokenizer.decode([token]))
        return {"token": text, "logprob": max(logprob, LOWEST_LOGPROB), "bytes": list(text.encode())}

    content = [
        entry(sequence.tokens[at], sequence.logprobs[at])
        | {"top_logprobs": [entry(*pair) for pair in sequence.top_logprobs[at]] if sequence.top_logprobs else []}
        for at in range(start, end)
    ]
    return {"content": content}
