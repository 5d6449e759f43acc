"""What rollbus adds to an engine's HTTP server. Stock vLLM loads it with `--middleware`; the embedded engine wraps itself in it.

It guards the admin routes, keeps an engine without valid weights from generating, makes `/health` tell of a hung core,
says whether an admin call has arrived, reads weights ahead of their load, names the engine in its replies, and carries a
prompt's routed experts from the prefill engine to the decode engine.
"""

import asyncio
import hmac
import json
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from producers.middleware.asgi import (
    App,
    HttpError,
    Message,
    Receive,
    Scope,
    Send,
    answer_json,
    header,
    never_disconnect,
    path_argument,
    read_body,
    receive_from,
)
from producers.middleware.health import CoreWatch, Rotation
from producers.middleware.open_calls import OpenCalls
from producers.middleware.read_ahead import read_ahead
from producers.middleware.replies import Replies
from producers.middleware.route_relay import relay_routes
from producers.middleware.weight_gate import WATCHED_PATHS, WeightGate, read_call
from schemas.engine_health import ABOUT, CALL_HEADER, READ_AHEAD, ROTATION_HEADER, RUN_HEADER, WITHDRAW
from schemas.errors import ConfigError

CREDENTIAL_FILE_VARIABLE = "ROLLBUS_CREDENTIAL_FILE"
"""Names the file that holds the run's credential."""
GATED_VARIABLE = "ROLLBUS_GATED"
"""`0` lets the engine generate before its weights have been labelled, and take any label at any time."""
STEP_ZERO_VARIABLE = "ROLLBUS_HAS_STEP_ZERO"
"""`0` says that the model that the engine starts from is not the run's step 0."""
LOAD_TIMEOUT_VARIABLE = "ROLLBUS_LOAD_TIMEOUT_S"
"""The time after which a load, a pause or a resume counts as failed, and the engine as unhealthy."""
STALL_TIMEOUT_VARIABLE = "ROLLBUS_STALL_TIMEOUT_S"
"""The time for which the engine's core may be silent, outside a load, before the engine counts as unhealthy."""
STARTED_WITH_VARIABLE = "ROLLBUS_STARTED_WITH"
"""JSON that says for which run and with which settings the engine was started. Without it, the engine cannot join a run."""
MAX_BODY_BYTES = 256 << 20
"""The largest request body that the middleware reads. Under prefill/decode it includes the prompt's routes."""

_GENERATE = "/inference/v1/generate"
GENERATION_PATHS = {_GENERATE, "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"}
_PUBLIC = GENERATION_PATHS | {
    "/health",
    "/ping",
    "/version",
    "/metrics",
    "/load",
    "/v1/models",
    "/tokenize",
    "/detokenize",
}


class EngineMiddleware:
    """ASGI middleware that checks the credential, gates generation on the weights, and relays routed experts.

    A setting that is not given comes from the environment, because vLLM passes nothing but the app.
    """

    def __init__(
        self,
        app: App,
        *,
        credential: str | None = None,
        gated: bool | None = None,
        has_step_zero: bool | None = None,
        load_timeout_s: float | None = None,
        started_with: dict[str, Any] | None = None,
    ) -> None:
        self._app = app
        credential = _credential_from_environment() if credential is None else credential
        if not credential:
            raise ConfigError("the run's credential is empty, so it would guard nothing")
        self._authorization = f"Bearer {credential}".encode()
        if gated is None:
            gated = os.environ.get(GATED_VARIABLE) != "0"
        if has_step_zero is None:
            has_step_zero = os.environ.get(STEP_ZERO_VARIABLE) != "0"
        self._load_timeout_s = load_timeout_s or float(os.environ.get(LOAD_TIMEOUT_VARIABLE, "inf"))
        self._core = CoreWatch(app, float(os.environ.get(STALL_TIMEOUT_VARIABLE, "inf")))
        self._rotation = Rotation(gated=gated)
        self._gate = WeightGate(gated=gated, has_step_zero=has_step_zero)
        self._open_calls = OpenCalls()
        self._replies = Replies()
        self._started_with = started_with or json.loads(os.environ.get(STARTED_WITH_VARIABLE, "null"))
        # A label or a resume must not overtake a load whose caller gave up on it.
        self._admin_lock = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            if self._authorized(scope):
                await self._app(scope, receive, send)
            else:
                await send({"type": "websocket.close"})
        else:
            try:
                await self._handle(scope, receive, send)
            except HttpError as error:
                await error.answer(send)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in GENERATION_PATHS:
            with self._replies.answering(send) as send_named:
                await self._generate(scope, receive, send_named)
            return
        if scope["path"] in _PUBLIC:
            await self._route(scope, receive, send)
            return
        if not self._authorized(scope):
            raise HttpError(401, "This route needs the run's credential as a bearer token.")
        self._replies.take_name(scope)
        call_id = header(scope, CALL_HEADER.encode())
        if scope["method"] == "DELETE" and scope["path"] == WITHDRAW:
            await answer_json(send, {"withdrawn": self._open_calls.withdraw(call_id)})
        elif call_id:
            # A call has arrived only once its body has, which the network may lose by itself.
            body = await read_body(scope, receive, MAX_BODY_BYTES)
            with self._open_calls.working_on(call_id):
                await self._route(scope, receive_from(body, receive), send)
        else:
            await self._route(scope, receive, send)

    async def _generate(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._gate.require_serving()
        if scope["method"] == "POST" and scope["path"] == _GENERATE:
            body = await read_body(scope, receive, MAX_BODY_BYTES)
            await relay_routes(self._app, scope, body, receive, send, label=self._gate.label, name=self._replies.name)
        else:
            await self._app(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == "/health":
            self._check_health(scope)
        if scope["method"] == "GET" and path == ABOUT:
            about = {"name": self._replies.name, "in_flight": self._replies.in_flight}
            await answer_json(send, about | {"started_with": self._started_with})
        elif scope["method"] == "POST" and path == "/rollbus/abandon_transfer":
            self._gate.abandon_transfer()
            await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body", "body": b""})
        elif scope["method"] == "POST" and path == READ_AHEAD:
            await _read_ahead(path_argument(await read_body(scope, receive, MAX_BODY_BYTES)), send)
        elif scope["method"] == "POST" and path in WATCHED_PATHS:
            await self._run_admin_call(scope, await read_body(scope, receive, MAX_BODY_BYTES), send)
        else:
            await self._app(scope, receive, send)

    def _check_health(self, scope: Scope) -> None:
        if (word := header(scope, ROTATION_HEADER.encode())) and self._authorized(scope):
            self._rotation.tell(word.decode("latin-1"))
        self._gate.require_healthy()
        self._core.require_responsive(scope)
        self._rotation.require_in()

    def _authorized(self, scope: Scope) -> bool:
        run = header(scope, RUN_HEADER.encode()).decode("latin-1")
        if run and self._started_with and run != self._started_with["run"]:
            return False
        return hmac.compare_digest(header(scope, b"authorization"), self._authorization)

    async def _run_admin_call(self, scope: Scope, body: bytes, send: Send) -> None:
        """Run an admin call to its end even if the caller disconnects, and update the gate before replying."""
        reply: list[Message] = []

        async def keep(message: Message) -> None:
            reply.append(message)

        call = read_call(scope["path"], body)
        async with self._admin_lock if call.is_ordered else nullcontext():
            self._gate.admit(call)
            status = 500
            overdue = asyncio.get_running_loop().call_later(
                min(self._load_timeout_s, 1e7), self._gate.record_timeout, call
            )
            try:
                with self._core.long_call() if call.occupies_core else nullcontext():
                    await self._app(scope, receive_from(body, never_disconnect), keep)
                status = reply[0]["status"]
            finally:
                overdue.cancel()
                self._gate.record_result(call, status)
        for message in reply:
            await send(message)


async def _read_ahead(directory: Path, send: Send) -> None:
    try:
        count = await asyncio.to_thread(read_ahead, directory)
    except (OSError, ValueError) as error:
        raise HttpError(500, f"Cannot read the weights in {directory}: {error}") from None
    await answer_json(send, {"bytes": count})


def _credential_from_environment() -> str:
    if CREDENTIAL_FILE_VARIABLE not in os.environ:
        raise ConfigError(f"set {CREDENTIAL_FILE_VARIABLE} to the file that holds the run's credential")
    path = Path(os.environ[CREDENTIAL_FILE_VARIABLE])
    try:
        return path.read_text().strip()
    except OSError as error:
        raise ConfigError(f"cannot read the credential {path}: {error.strerror}") from None
