"""The client that sends generate requests through the router, and retries them until an engine answers."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Self

import aiohttp
import msgspec

from router.generate_wire import (
    BadReply,
    Completion,
    Request,
    RequestRefused,
    blaming,
    error_message,
    read_reply,
    request_body,
)
from schemas.engine_api import (
    NOT_FINITE,
)
from schemas.engine_names import NAME_HEADER, read_engine_names
from schemas.errors import RoutingError
from schemas.routed_experts import MoeLayout

_RETRYABLE_STATUSES = {408, 429, 500, 502, 503, 504}
"""Statuses after which a request is sent again. The router answers 500 for a prefill engine that is paused."""
_NOT_FINITE_ANSWERS = ("logits are not finite", "Out of range float values are not JSON compliant")
"""How an engine's error says that it computed NaN: the embedded engine's words, and those of vLLM's JSON encoder."""
_NOT_FINITE_TRIES = 3
"""The fault may be one engine's, so others get the request too. If it is the weights', no wait would help."""
_DECODE_IN_THREAD_BYTES = 1 << 20
_FINISH_TIMEOUT = aiohttp.ClientTimeout(total=10)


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
        body = msgspec.json.encode(request_body(request, routes=self._layout is not None))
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
