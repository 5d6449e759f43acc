"""Following and changing a run's roster, from a process that is not one of its services."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress

from msgspec.structs import replace

from bus.log import Log
from deploy.control.connecting import open_log
from deploy.joining.live_run import LiveRun
from schemas.events.roster import Departure, JoinedEngine, RosterChanged
from schemas.runtime.tasks import background


class RosterView:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.engines: list[JoinedEngine] = []
        self.departures: dict[str, Departure] = {}
        """By name, how each engine last left."""
        self._sequence = 0
        self._changed = asyncio.Event()

    def listed(self, names: Sequence[str]) -> list[JoinedEngine]:
        return [engine for engine in self.engines if engine.name in names]

    async def propose(self, engines: list[JoinedEngine], departures: Sequence[Departure] = ()) -> None:
        """Make `engines` the roster, unless it has changed since this view. The view is then up to date."""
        await self.log.publish_after(RosterChanged(engines=engines, departures=list(departures)), self._sequence)
        await self.catch_up()

    async def ask_to_drain(self, names: Sequence[str]) -> None:
        """Mark those of the engines `names` that are on the roster as draining."""
        while not all(engine.draining for engine in self.listed(names)):
            await self.propose([replace(each, draining=True) if each.name in names else each for each in self.engines])

    async def changed(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self._changed.wait()

    async def catch_up(self) -> None:
        end = await self.log.end(RosterChanged.topic)
        while self._sequence < end:
            await self._changed.wait()

    async def follow(self) -> None:
        async with aclosing(self.log.follow(RosterChanged.topic)) as batches:
            async for batch in batches:
                for entry in batch:
                    self._sequence = entry.sequence
                    if isinstance(entry.event, RosterChanged):
                        self.engines = entry.event.engines
                        self.departures |= {each.name: each for each in entry.event.departures}
                self._changed.set()
                self._changed = asyncio.Event()


@asynccontextmanager
async def open_roster(run: LiveRun) -> AsyncIterator[RosterView]:
    """Give a view that is up to date, and stays so. The block fails with `LogReplaced` if the log is refilled."""
    async with open_log(run.config.bus, run.run_dir, run.config.supervisor.startup_timeout_s) as log:
        view = RosterView(log)
        async with background(view.follow()):
            await view.catch_up()
            yield view
