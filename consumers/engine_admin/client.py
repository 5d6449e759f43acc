"""Admin calls. They go to one engine's own address, never through the router, which would hand them to any engine."""

import asyncio
import logging
import uuid
from dataclasses import dataclass
from typing import Any, Self

import httpx

from schemas.config.inference import PauseMode
from schemas.engine_health import (
    ABOUT,
    CALL_HEADER,
    LOAD_ADAPTER,
    OUT_OF_ROTATION,
    READ_AHEAD,
    ROTATION_HEADER,
    RUN_HEADER,
    WITHDRAW,
    RotationWord,
)
from schemas.engine_names import NAME_HEADER
from schemas.errors import KNOWN_VLLM, EngineError, RunError
from schemas.runtime.live import EngineAddress
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.engine_admin")
_POLL_TIMEOUT_S = 10
_ASK_AFTER_S = 5.0
"""How long a call goes unanswered before the engine is asked whether it is working on it."""
_PERMANENT_STATUSES = {401, 403, 404, 405}
"""Statuses that no retry can change: a wrong credential, or a route that the engine lacks."""


@dataclass(frozen=True)
class EngineStatus:
    label: str
    paused: bool


class AdminClient:
    """Makes one engine's admin calls.

    Every call raises `EngineError` if the engine is unreachable or fails, and `RunError` if a retry could not help.
    """

    def __init__(self, address: EngineAddress, credential: str, timeout_s: float, *, run: str = "") -> None:
        """With `run`, the namespace of a run, an engine that was started for another run refuses every call."""
        self.address = address
        headers = {"Authorization": f"Bearer {credential}", NAME_HEADER: address.name}
        self._reads_ahead = True
        self._http = httpx.AsyncClient(
            base_url=address.url,
            headers=headers | {RUN_HEADER: run} if run else headers,
            timeout=httpx.Timeout(timeout_s, connect=_POLL_TIMEOUT_S),
            limits=httpx.Limits(keepalive_expiry=4),
            verify=address.url.startswith("https:"),  # Loading CA certificates takes 20 ms an engine.
            trust_env=False,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    async def status(self) -> EngineStatus:
        """Check the engine's health, and read its label and whether it is paused."""
        await self._call("GET", "/health", timeout=_POLL_TIMEOUT_S)
        return EngineStatus(str(await self._field("/weight_info", "weight_version")), await self.is_paused())

    async def check_in(self, word: RotationWord) -> None:
        """Check the engine's health, and tell it whether the router is to send it requests."""
        await self._call("GET", "/health", headers={ROTATION_HEADER: word}, timeout=_POLL_TIMEOUT_S)

    async def is_paused(self) -> bool:
        return bool(await self._field("/is_paused", "is_paused"))

    async def in_flight(self) -> int:
        """Count the requests for generation that the engine has taken and not answered."""
        count = await self._field(ABOUT, "in_flight")
        if not isinstance(count, int):
            raise EngineError(f"{self.address.name} gave no number of requests at {ABOUT}")
        return count

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        await self._call("POST", "/pause", params={"mode": mode, "clear_cache": clear_cache})

    async def resume(self) -> None:
        await self._call("POST", "/resume")

    async def reload(self, path: str) -> None:
        await self._call("POST", "/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": path}})

    async def load_adapter(self, path: str) -> None:
        try:
            await self._call("POST", LOAD_ADAPTER, json={"path": path})
        except RunError as error:
            advice = 'start it with `rollbus inference` and trainer.lora.serve = "adapter", or set that to "merged"'
            raise RunError(f"{self.address.name} takes no adapter: {advice}. {error}") from None

    async def read_ahead(self, path: str) -> None:
        """Have the engine's node read the weights in `path` into memory. It never fails: the load will say what is wrong."""
        if not self._reads_ahead:
            return
        try:
            await self._call("POST", READ_AHEAD, json={"path": path})
        except RunError:  # It runs without rollbus's middleware.
            self._reads_ahead = False
        except EngineError as error:
            logger.warning("%s", error)

    async def set_label(self, label: str) -> None:
        await self._call("POST", "/update_weight_version", json={"new_version": label})

    async def transfer(self, path: str, body: object) -> None:
        """Make one of the calls of vLLM's weight transfer."""
        await self._call("POST", path, json=body)

    async def abandon_transfer(self) -> None:
        """Give up a transfer. An engine that is in the middle of one reports itself unhealthy from then on."""
        await self._call("POST", "/rollbus/abandon_transfer", timeout=_POLL_TIMEOUT_S)

    async def _field(self, path: str, name: str) -> object:
        response = await self._call("GET", path, timeout=_POLL_TIMEOUT_S)
        try:
            return response.json()[name]
        except (ValueError, KeyError, TypeError):
            raise EngineError(f"{self.address.name} gave no {name} at {path}: {response.text[:200]}") from None

    async def _call(self, method: str, path: str, **options: Any) -> httpx.Response:
        engine = f"{self.address.name} at {self.address.url}"
        try:
            if method == "POST":
                response = await self._post(path, **options)
            else:
                response = await self._http.request(method, path, **options)
        except httpx.HTTPError as error:
            raise EngineError(f"{engine} did not answer {path}: {str(error) or type(error).__name__}") from None
        if response.status_code != 200 and (path, response.status_code) != ("/health", OUT_OF_ROTATION):
            refusal = f"{engine} answered {path} with {response.status_code}: {response.text[:500]}"
            if response.status_code in _PERMANENT_STATUSES and path != "/health":
                raise RunError(f"{refusal}. {KNOWN_VLLM}")
            raise EngineError(refusal)
        return response

    async def _post(self, path: str, **options: Any) -> httpx.Response:
        """Make a call, and fail if it is lost. A load may take minutes, so a time-out would show that too late."""
        headers = {CALL_HEADER: uuid.uuid4().hex}
        async with background(self._fail_if_lost(headers)):
            return await self._http.post(path, headers=headers, **options)

    async def _fail_if_lost(self, headers: dict[str, str]) -> None:
        await asyncio.sleep(_ASK_AFTER_S)
        while not await self._withdraw(headers):
            await asyncio.sleep(_ASK_AFTER_S)
        await asyncio.sleep(_ASK_AFTER_S)  # The call may have ended just now, with its answer on the way.
        raise httpx.NetworkError("the network lost the call or its answer")

    async def _withdraw(self, headers: dict[str, str]) -> bool:
        try:
            response = await self._http.delete(WITHDRAW, headers=headers, timeout=_POLL_TIMEOUT_S)
            return response.json()["withdrawn"] is True
        except (httpx.HTTPError, ValueError, KeyError, TypeError):  # It is cut off, or lacks rollbus's middleware.
            return False
