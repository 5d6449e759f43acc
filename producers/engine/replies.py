"""What the generate and chat routes share in their replies: waiting for a request's end, streaming it, and its usage."""

import asyncio
from collections.abc import AsyncIterator, Callable

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from producers.engine.generation import Generation, Sequence
from producers.engine.protocol import Json
from producers.engine.scheduler import Scheduler
from producers.middleware.asgi import HttpError, Receive, Scope, Send

LOWEST_LOGPROB = -9999.0
"""What vLLM sends in place of minus infinity, which JSON lacks."""


async def await_end(scheduler: Scheduler, request: Request, generation: Generation) -> None:
    """Wait until the request has finished. A client that disconnects aborts its request."""
    disconnect = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(lambda _: scheduler.abandon(generation))
    try:
        await generation.changed.wait()
    finally:
        disconnect.cancel()
    _require_no_error(generation.sequences)


def stream(
    scheduler: Scheduler,
    generation: Generation,
    chunk: Callable[[Sequence, int, int, bool], Json],
    last: Callable[[], Json] | None,
) -> Response:
    """Reply with server-sent events: `chunk(sequence, start, end, finished)` for new tokens, then `last()`."""

    async def events() -> AsyncIterator[bytes]:
        try:
            async for sequence, start, end, finished in _follow(generation):
                yield _event(chunk(sequence, start, end, finished))
            if last:
                yield _event(last())
        except HttpError as error:
            yield b"data: " + error.body + b"\n\n"
        yield b"data: [DONE]\n\n"

    return _EventStream(events(), lambda: scheduler.abandon(generation))


def usage(generation: Generation) -> Json:
    prompt, completion = len(generation.prompt), sum(generation.progress)
    cached = prompt if generation.used_import else 0
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + completion,
        "completion_tokens": completion,
        "prompt_tokens_details": {"cached_tokens": cached, "created_cache_tokens": None, "multimodal_tokens": None},
        "completion_tokens_details": None,
    }


def streamed_usage(generation: Generation) -> Json:
    """The usage of a streamed reply, from which vLLM leaves out the fields that are null."""

    def without_nulls(fields: Json) -> Json:
        kept = {name: value for name, value in fields.items() if value is not None}
        return {name: without_nulls(value) if isinstance(value, dict) else value for name, value in kept.items()}

    return without_nulls(usage(generation))


def _require_no_error(sequences: list[Sequence]) -> None:
    if any(sequence.finish_reason == "error" for sequence in sequences):
        raise HttpError(500, "The model's weights are unusable: they failed to load, or its logits are not finite.")


async def _follow(generation: Generation) -> AsyncIterator[tuple[Sequence, int, int, bool]]:
    """Yield `(sequence, start, end, finished)` whenever a sequence has new tokens or ends."""
    sent = dict.fromkeys(generation.sequences, 0)
    while sent:
        await generation.changed.wait()
        generation.changed.clear()
        progress, ended = generation.progress, generation.ended
        for sequence, start in list(sent.items()):
            end = progress[sequence.index]
            sent[sequence] = end
            if ended[sequence.index]:
                _require_no_error([sequence])
                del sent[sequence]
            if end > start or ended[sequence.index]:
                yield sequence, start, end, ended[sequence.index]


def _event(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


class _EventStream(StreamingResponse):
    """Calls `afterwards` however the stream ends, also when the client has gone before it began."""

    def __init__(self, events: AsyncIterator[bytes], afterwards: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._afterwards = afterwards

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._afterwards()
