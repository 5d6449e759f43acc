"""A unit: engines that pause, load and resume only together. It is one data-parallel group, or one engine."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from consumers.engine_admin.client import AdminClient, EngineStatus
from schemas.config.inference import PauseMode
from schemas.errors import EngineError

logger = logging.getLogger("rollbus.engine_admin")
_UNSET_LABEL = "default"
"""vLLM's label until one is set."""


@dataclass(frozen=True)
class Weights:
    label: str
    source: str
    """The directory that an engine loads them from."""
    is_base: bool
    """Whether a fresh engine already has them."""
    is_adapter: bool = False
    """Whether they are a LoRA adapter for the model that engines start from."""
    checksum: str = ""
    """The hash of the published directory's list of checksums. Empty if it has no such list."""


@dataclass(eq=False)
class Engine:
    client: AdminClient
    status: EngineStatus | None = None
    """None while the engine is unreachable, or after a call to its unit failed."""
    poll_problem: str | None = None
    health_problem: str | None = None
    failed_checks: int = 0
    """Health checks in a row that have failed."""
    told_in: bool = False
    """Whether the last health check told it that it is in the rotation."""

    @property
    def problem(self) -> str | None:
        return self.health_problem or self.poll_problem

    def lacks(self, weights: Weights) -> bool:
        assert self.status
        return self.status.label != weights.label and not (weights.is_base and self.status.label == _UNSET_LABEL)


class Unit:
    """What the admin last saw of one unit's engines, and the calls that change them.

    Every change goes to all ranks at once, and only if all have answered a poll. A rank that is paused or resumed alone
    waits in a collective, where it answers nothing more.
    """

    def __init__(self, clients: Sequence[AdminClient], pause_mode: PauseMode) -> None:
        self.engines = [Engine(client) for client in clients]
        self.role = clients[0].address.role
        self.lock = asyncio.Lock()
        """Held by whoever polls or changes the unit."""
        self.polled = False
        self.settled: EngineStatus | None = None
        """Its state before the update that is under way, or else now. None if its ranks differ."""
        self.paused_s = 0.0
        """How long it stood paused for its last update."""
        self.late = False
        """Whether the other units have stopped waiting for its update."""
        self.loading: Weights | None = None
        """Weights whose directory it may be reading."""
        self.reading_ahead = False
        self.loaded: Weights | None = None
        """The weights that this admin last had it load from a directory."""
        self._pause_mode = pause_mode
        self._failure: str | None = None
        self._pause_failed = False
        self._paused_at: float | None = None

    @property
    def problem(self) -> str | None:
        """Why the unit cannot be relied on, in words that name the engine at fault."""
        return next((engine.problem for engine in self.engines if engine.problem), self._failure)

    @property
    def in_rotation(self) -> bool:
        """Whether the router is to send it requests, and the other units are to wait for it."""
        return not (self.problem or self.late)

    @property
    def label(self) -> str | None:
        """The label that all of its ranks have."""
        labels = {engine.status.label if engine.status else None for engine in self.engines}
        return labels.pop() if len(labels) == 1 else None

    @property
    def all_paused(self) -> bool:
        return all(engine.status and engine.status.paused for engine in self.engines)

    @property
    def any_paused(self) -> bool:
        return any(engine.status and engine.status.paused for engine in self.engines)

    def snapshot(self) -> object:
        """A value that changes whenever anything does that others can read of the unit."""
        engines = [(engine.status, engine.problem, engine.failed_checks) for engine in self.engines]
        return engines, self.polled, self.settled, self.paused_s, self.late, self.loading, self._failure

    async def poll(self) -> bool:
        """Ask each rank for its state, and return whether all have answered."""

        async def ask(engine: Engine) -> None:
            try:
                engine.status = await engine.client.status()
                engine.poll_problem, engine.health_problem, engine.failed_checks = None, None, 0
            except EngineError as error:
                engine.status, engine.poll_problem = None, str(error)

        await asyncio.gather(*map(ask, self.engines))
        self.polled = True
        if not all(engine.status for engine in self.engines):
            self._failure = None
            return False
        if not self.any_paused:  # It has restarted, or the pause never reached it.
            self._paused_at = None
        if self._paused_at is None:
            self._settle()
        return True

    async def pause(self, *, for_update: bool, freeze: bool) -> None:
        """Pause every rank. A pause for an update clears the cache. `freeze` asks to keep requests as they are."""
        if for_update and self._paused_at is None:
            self._paused_at = time.monotonic()
        # Requests that are already frozen would never drain.
        mode = "keep" if freeze or self.any_paused else self._pause_mode
        # vLLM cannot clear its cache under `keep` while a request waits for a slot with KV that it has pulled.
        # And a frozen request would outlast its lease on the prefill engine's KV.
        if self._pause_failed or (mode == "keep" and self.role == "decode"):
            mode = "abort"
        self._pause_failed = True
        await self._call_all(lambda engine: engine.client.pause(mode, clear_cache=for_update))
        self._pause_failed = False
        self._note(paused=True)

    async def read_ahead(self, weights: Weights) -> None:
        """Have the ranks that lack `weights` read them into memory, without a pause."""
        self.reading_ahead = True
        try:
            await all_of([engine.client.read_ahead(weights.source) for engine in self.engines if engine.lacks(weights)])
        finally:
            self.reading_ahead = False

    async def load(self, weights: Weights) -> None:
        """Have the paused ranks that lack `weights` read them from their directory. `set_label` must follow."""

        async def reload(engine: Engine) -> None:
            if engine.lacks(weights):
                load = engine.client.load_adapter if weights.is_adapter else engine.client.reload
                await load(weights.source)

        await self._call_all(reload)
        self.loaded = weights

    async def transfer(self, path: str, body: object) -> None:
        """Make one of the calls of vLLM's weight transfer on every rank."""
        await self._call_all(lambda engine: engine.client.transfer(path, body))

    async def set_label(self, weights: Weights) -> None:
        await self._call_all(lambda engine: engine.client.set_label(weights.label))
        for engine in self.engines:
            engine.status = EngineStatus(weights.label, paused=True)

    async def resume(self) -> None:
        await self._call_all(lambda engine: engine.client.resume())
        self._note(paused=False)

    def finish_pass(self) -> None:
        """Record that the unit is in the state that this pass was to bring it to."""
        if self._paused_at is not None:
            self.paused_s = round(time.monotonic() - self._paused_at, 4)
        self._paused_at, self._failure, self.loading = None, None, None
        self._settle()

    def fail(self, error: EngineError) -> None:
        """Record a failed call. Nothing is known of the ranks until the next poll, so none of them is resumed."""
        if str(error) != self._failure:
            logger.error("%s", error)
        self._failure = str(error)
        for engine in self.engines:
            engine.status = None

    def _settle(self) -> None:
        self.settled = EngineStatus(self.label, self.all_paused) if self.label else None

    def _note(self, *, paused: bool) -> None:
        for engine in self.engines:
            assert engine.status
            engine.status = EngineStatus(engine.status.label, paused)

    async def _call_all(self, call: Callable[[Engine], Awaitable[None]]) -> None:
        await all_of([call(engine) for engine in self.engines])


async def all_of(calls: Sequence[Awaitable[object]]) -> None:
    """Run `calls` at once, each to its end, and then raise the first error."""
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
