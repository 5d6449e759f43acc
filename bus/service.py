"""A service's life cycle: a heartbeat, a connection, and a ledger that follows the log."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from functools import partial
from typing import Generic, TypeVar

import click
import uvloop

from bus.connection import connect
from bus.ledger import ControlLedger, Ledger, LedgerPart
from bus.log import Entry, Log
from bus.payloads import PayloadStore
from bus.streams import Streams, find_streams
from schemas.config.bus import BusConfig
from schemas.config.run import RunConfig
from schemas.errors import BusError, RunError
from schemas.events import Event
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import RunMode, resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus")
T = TypeVar("T")
Part = TypeVar("Part", bound=LedgerPart)
_Part_co = TypeVar("_Part_co", bound=LedgerPart, covariant=True)
Control = TypeVar("Control", bound=ControlLedger)

name_option = click.option("--name", help="What to call this process in the run's status.")


class Service(Generic[_Part_co]):
    """What a service works with. `ledger` changes only while the service awaits something."""

    def __init__(
        self, ledger: _Part_co, streams: Streams, run_dir: RunDir, mode: RunMode, heartbeat: Heartbeat
    ) -> None:
        self.ledger = ledger
        self.run_dir = run_dir
        self.mode = mode
        self.heartbeat = heartbeat
        self.log = Log(streams)
        self.payloads = PayloadStore(streams, run_dir)
        self.observers: list[Callable[[Entry], None]] = []
        """Each is called with every entry, after the ledger has taken it."""
        self._changed = asyncio.Event()

    def last_step(self: "Service[ControlLedger]") -> int:
        """The step after which the run ends. `rollbus set` may move it while the service awaits something."""
        return self.mode.steered_last_step(self.ledger.settings)

    def run_finished(self: "Service[ControlLedger]") -> bool:
        return self.ledger.finished_early or self.ledger.finished_step >= self.last_step()

    async def changed(self) -> None:
        await self._changed.wait()

    def wake(self) -> None:
        """Have every waiter look again."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], T | None], what: str | None = None) -> T:
        """Wait for the first true value of `condition`, which is tried after each change."""
        with self.heartbeat.waiting_for(what) if what else nullcontext():
            while not (value := condition()):
                await self.changed()
        return value

    async def until_ready(
        self: "Service[Ledger]", condition: Callable[[], T | None], what: str, startup_timeout_s: float
    ) -> T:
        """`until`, for a part of the run that is starting. Raises `RunError` if that takes too long."""
        try:
            return await asyncio.wait_for(self.until(condition, what), startup_timeout_s)
        except TimeoutError:
            problems = "".join(f"; {engine.problem}" for engine in self.ledger.engines[:4] if engine.problem)
            raise RunError(
                f"waited {startup_timeout_s:g} s (supervisor.startup_timeout_s) for {what}{problems}"
            ) from None

    async def reach(self, sequence: int) -> None:
        """Wait until the ledger has applied the entry at `sequence`."""
        await self.until(lambda: self.ledger.sequence >= sequence)

    async def propose(self, event: Event) -> None:
        """Append `event` unless its subject has an entry that the ledger lacks. The ledger then has the winner."""
        chain = self.ledger.last.get(event.subject, 0)
        end = await self.log.publish_after(event, chain) or await self.log.end(event.subject)
        await self.until(lambda: self.ledger.sequence >= end, f"the broker to deliver entry {end}")
        if self.ledger.last.get(event.subject, 0) == chain:
            raise BusError(f"the broker skipped entry {end} of the log, which has to be read afresh")

    async def follow(self) -> None:
        """Keep the ledger up to date, for ever."""
        async with aclosing(self.log.follow(self.ledger.subject)) as batches:
            async for batch in batches:
                for entry in batch:
                    self.ledger.apply(entry.sequence, entry.subject, entry.event)
                    for observe in self.observers:
                        observe(entry)
                self.wake()


@asynccontextmanager
async def join(
    ledger: Part,
    bus: BusConfig,
    run_dir: RunDir,
    mode: RunMode,
    heartbeat: Heartbeat,
    *,
    startup_timeout_s: float,
    observer: Callable[[Service[Part], Entry], None] | None = None,
) -> AsyncIterator[Service[Part]]:
    """Join the run as soon as its log is open, and bring the empty `ledger` up to the present.

    `observer` gets the past entries too.
    """
    run_dir.create()  # Services that are started by hand may come in any order.
    async with connect(bus, run_dir) as connection:
        deadline = time.monotonic() + startup_timeout_s
        with heartbeat.waiting_for("the recorder (python -m consumers.recorder) to open the log"):
            while not (streams := await find_streams(connection, run_dir.namespace)):
                if time.monotonic() > deadline:
                    raise RunError(f"no recorder opened the log in {startup_timeout_s:g} s")
                await asyncio.sleep(0.1)
        service = Service(ledger, streams, run_dir, mode, heartbeat)
        if observer:
            service.observers.append(partial(observer, service))
        present = await service.log.end(ledger.subject)
        async with background(service.follow()):
            await service.reach(present)
            yield service


def serve(
    work: Callable[[Service[Control], RunConfig], Awaitable[None]],
    ledger: Control,
    config: RunConfig,
    run_dir: RunDir,
    *,
    role: str,
    name: str | None,
    observer: Callable[[Service[Control], Entry], None] | None = None,
) -> None:
    """Run `work` until the run is finished. It gets the whole config, and hands each of its parts their own section."""

    async def main() -> None:
        heartbeat, mode = Heartbeat(role, name, run_dir), resolve_mode(run_dir, config.max_steps)
        timeout_s = config.supervisor.startup_timeout_s
        joining = join(ledger, config.bus, run_dir, mode, heartbeat, startup_timeout_s=timeout_s, observer=observer)
        async with background(heartbeat.beat()), joining as service:

            async def do_work() -> None:
                await work(service, config)

            if not service.run_finished():
                async with background(do_work()):
                    await service.until(service.run_finished)
            logger.info("the run finished at step %d", service.ledger.finished_step)

    uvloop.run(main())
