"""The client that asks a teacher's servers for its logprobs of given tokens."""

import asyncio
import itertools
import random
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
import numpy as np
from numpy.typing import NDArray

from router.generate_wire import BadReply, RequestRefused, error_message
from schemas.engine_api import LOGPROB_ROUNDING, NO_LOGPROB, ScoredReply

_REFUSALS = {400, 413, 422}
"""Statuses that blame the sample. After any other the request is sent again, so that no group is lost to a server."""
_AVOID_FAILED_S = 5
_DECODE_IN_THREAD_BYTES = 1 << 20
_replies = msgspec.json.Decoder(ScoredReply)


@dataclass
class _Replica:
    url: str
    in_flight: int = 0
    avoided_until: float = 0


class TeacherClient:
    """Sends each request to the least busy replica, and retries it while replicas are down."""

    def __init__(
        self,
        urls: Sequence[str],
        *,
        model: str | None = None,
        credential: str | None = None,
        waiting_for: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """With `model`, a server that has another answers nothing. `waiting_for` is entered while a request is retried."""
        self.last_error: str | None = None
        self._replicas = [_Replica(url) for url in urls]
        self._model = model
        self._headers = {"Content-Type": "application/json"} | authorization(credential)
        self._waiting_for = waiting_for

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            headers=self._headers,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.close()

    async def logprobs(self, tokens: list[int]) -> NDArray[np.float32]:
        """Return the teacher's logprob of each token given those before it, and 0 for the first.

        They are at temperature 1 and over the whole vocabulary. The caller sets the deadline. Raises `RequestRefused`
        or `BadReply`.
        """
        reply = await self._ask(msgspec.json.encode(self._body(tokens)))
        if len(reply) > _DECODE_IN_THREAD_BYTES:
            return await asyncio.to_thread(_read_logprobs, reply, tokens)
        return _read_logprobs(reply, tokens)

    def _body(self, tokens: list[int]) -> dict[str, Any]:
        sampling = {
            "prompt_logprobs": 0,
            "detokenize": False,
            # The one token that must be sampled is not used. An engine that returns kept sets demands a top_k.
            "max_tokens": 1,
            "temperature": 1.0,
            "top_k": 1,
            "routed_experts_prompt_start": len(tokens),
        }
        return {"model": self._model, "token_ids": tokens, "sampling_params": sampling}

    async def _ask(self, body: bytes) -> bytes:
        with ExitStack() as stack:
            for failures in itertools.count():
                replica = self._choose()
                status, reply = await self._post(replica, body)
                if status == 200:
                    self.last_error = None
                    break
                error = f"{replica.url} {f'answered {status}' if status else 'did not answer'}: {error_message(reply)}"
                if status in _REFUSALS:
                    raise RequestRefused(error)
                self.last_error, replica.avoided_until = error, time.monotonic() + _AVOID_FAILED_S
                if not failures:
                    stack.enter_context(self._waiting_for("the teacher"))
                await asyncio.sleep(min(0.05 * 2 ** min(failures, 7), 2) * random.uniform(0.5, 1))
        return reply

    def _choose(self) -> _Replica:
        now = time.monotonic()
        return min(self._replicas, key=lambda each: (max(each.avoided_until, now), each.in_flight, random.random()))

    async def _post(self, replica: _Replica, body: bytes) -> tuple[int, bytes]:
        """Send one request, and return its status and body. Status 0 means no answer, and the body has the cause."""
        replica.in_flight += 1
        try:
            async with self._http.post(f"{replica.url}/inference/v1/generate", data=body) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            return 0, str(error).encode()
        finally:
            replica.in_flight -= 1


def authorization(credential: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {credential}"} if credential else {}


def _read_logprobs(data: bytes, tokens: list[int]) -> NDArray[np.float32]:
    try:
        tables = _replies.decode(data).prompt_logprobs or []
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadReply(f"the teacher's reply is not vLLM's: {error}") from None
    if len(tables) != len(tokens):
        raise BadReply(f"the teacher gave {len(tables)} prompt_logprobs for {len(tokens)} tokens")
    logprobs = [0.0]
    for position, (token, table) in enumerate(zip(tokens[1:], tables[1:], strict=True), start=1):
        # By id: a table may also hold likelier tokens, in any order.
        if not (entry := (table or {}).get(token)):
            raise BadReply(f"the teacher gave no logprob for token {token} at position {position}")
        if entry.logprob > LOGPROB_ROUNDING:
            raise BadReply(f"the teacher gave the positive logprob {entry.logprob:g}; it may be sending logits")
        logprobs.append(entry.logprob if entry.logprob > NO_LOGPROB else -np.inf)
    return np.array(logprobs, np.float32)
