"""An OpenAI-compatible endpoint in front of a rollout's chat, for agents that make their own calls.

Whatever an agent asks through it is sampled, recorded and trained on as `Chat.complete` would, with exact tokens.
"""

import asyncio
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from producers.envs.api import Chat, ConversationTooLong, DropGroup, Reply
from producers.envs.openai_wire import BadRequest, Json, completion, completion_chunks, parse_body, read_request
from schemas.errors import ConfigError

MAX_BODY_BYTES = 64 << 20


@dataclass
class _Rollout:
    chat: Chat
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    requests: set[asyncio.Task[Any]] = field(default_factory=set)


class ChatEndpoint:
    """An OpenAI-compatible HTTP server, through which an existing agent can talk to the model in training.

    Enter it once with `async with`, which starts the server on a free port of `host`. Then, in each rollout, use
    `with endpoint.serving(chat) as base_url`. An environment class can simply inherit from it, since each worker enters
    an environment that is an async context manager.
    """

    def __init__(self, host: str = "127.0.0.1") -> None:
        self._host = host
        self._rollouts: dict[str, _Rollout] = {}

    async def __aenter__(self) -> Self:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_post("/{secret}/v1/chat/completions", self._complete)
        app.router.add_get("/{secret}/v1/models", _models)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, self._host, 0, backlog=4096).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    @contextmanager
    def serving(self, chat: Chat) -> Iterator[str]:
        """Yield a base URL for an OpenAI client. Until the block ends, requests to that URL are answered by `chat`.

        The URL belongs to this one rollout, and accepts any API key and model name.
        """
        secret = secrets.token_urlsafe(16)
        self._rollouts[secret] = _Rollout(chat)
        host = f"[{self._host}]" if ":" in self._host else self._host
        try:
            yield f"http://{host}:{self._runner.addresses[0][1]}/{secret}/v1"
        finally:
            for request in self._rollouts.pop(secret).requests:
                request.cancel()

    async def _complete(self, request: web.Request) -> web.Response:
        rollout = self._rollouts.get(request.match_info["secret"])
        if rollout is None:
            return _error_response(404, "This rollout is over.")
        task = asyncio.current_task()
        assert task
        rollout.requests.add(task)
        try:
            body = parse_body(await _read(request))
            turn = read_request(body)
            async with rollout.lock:
                reply = await rollout.chat.complete(turn.messages, tools=turn.tools, stop=turn.stop)
        except BadRequest as error:
            return _error_response(400, str(error), param=error.param)
        except ConversationTooLong as error:
            return _error_response(
                400, f"This model's maximum context length is exceeded: {error.detail}", "context_length_exceeded"
            )
        except (ConfigError, DropGroup) as error:
            # The rollout keeps these too, so an agent that swallows the response cannot hide them.
            return _error_response(400, str(error))
        except Exception as error:  # A chat template raises what it likes.
            return _error_response(400, f"The messages cannot be used: {type(error).__name__}: {error!s:.500}")
        finally:
            rollout.requests.discard(task)
        return _completion_response(body, reply)


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise BadRequest(f"The request's body is over the limit of {MAX_BODY_BYTES} bytes.") from None


def _completion_response(body: Json, reply: Reply) -> web.Response:
    if not body.get("stream"):
        return web.json_response(completion(body, reply))
    events = [*map(json.dumps, completion_chunks(body, reply)), "[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


async def _models(request: web.Request) -> web.Response:
    return web.json_response(
        {"object": "list", "data": [{"id": "policy", "object": "model", "created": 0, "owned_by": "rollbus"}]}
    )


def _error_response(status: int, message: str, code: str | None = None, param: str | None = None) -> web.Response:
    return web.json_response(
        {"error": {"message": message, "type": "invalid_request_error", "code": code, "param": param}}, status=status
    )
