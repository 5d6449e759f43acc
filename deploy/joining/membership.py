"""Keeping engines on a run's roster, from when they are up until they have left."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from bus.log import Log
from bus.streams import LogReplaced
from deploy.console.display import say
from deploy.joining.engine_checks import ask_engine
from deploy.joining.live_run import LiveRun
from deploy.joining.roster_view import RosterView, open_roster
from schemas.config.loading import parse_config
from schemas.config.run import RunConfig
from schemas.engine_joining import joining_proof
from schemas.errors import EngineError, RunError
from schemas.events import EnginesReported, RunConfigured
from schemas.events.roster import CATCHING_UP, Departure, JoinedEngine, by_unit
from schemas.runtime.live import EngineAddress
from schemas.runtime.tasks import background

_POLL_INTERVAL_S = 0.5
_DRAIN_MARGIN_S = 20
"""How long past `inference.drain_timeout_s` to wait for the engine admin, which may be down."""


@dataclass(eq=False)
class _Unit:
    entries: list[JoinedEngine]
    is_leaving: bool = False
    is_listed: bool = False
    is_serving: bool = False
    problem: str | None = None
    """The last that the user was told of."""

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def say(self, news: str) -> None:
        say(f"{', '.join(self.names)}: {news}")


class Membership:
    """Lists units on the roster whenever they are up and it lacks them: at first, after a refill, after a restart.

    Each node of a unit that spans several does the same for it, and compare-and-set lets one of them win.
    """

    def __init__(
        self, run: LiveRun, units: Sequence[Sequence[EngineAddress]], on_left: Callable[[str], None] = lambda _: None
    ) -> None:
        """`on_left` gets the name of each engine that has left for good."""
        self._run = run
        self._units = [_Unit(_entries(run, unit)) for unit in units]
        self._on_left = on_left
        self._give_up_at: float | None = None

    @property
    def is_leaving(self) -> bool:
        return self._give_up_at is not None

    def leave(self, *, at_once: bool = False) -> None:
        """Have every unit drain, or with `at_once` have `run` return without that."""
        wait_s = 0 if at_once else self._run.config.inference.drain_timeout_s + _DRAIN_MARGIN_S
        self._give_up_at = time.monotonic() + wait_s
        for unit in self._units:
            unit.is_leaving = True

    async def run(self) -> None:
        """Return once every unit has left or the run has ended. Raises `RunError` if the run refuses a unit."""
        over = asyncio.Event()

        async def end_with_the_run() -> None:
            await self._run.wait_for_end()
            say("the run has ended")
            over.set()

        async def end_when_all_have_left() -> None:
            await self._keep_listed()
            over.set()

        async def end_when_out_of_time() -> None:
            while self._give_up_at is None or time.monotonic() < self._give_up_at:
                await asyncio.sleep(_POLL_INTERVAL_S)
            say("stopping before the engine admin has taken the engines off the roster")
            over.set()

        async with background(end_with_the_run(), end_when_all_have_left(), end_when_out_of_time()):
            await over.wait()

    async def _keep_listed(self) -> None:
        while self._units:
            try:
                async with open_roster(self._run) as view:
                    while self._units:
                        for unit in list(self._units):
                            await self._reconcile(unit, view)
                        await self._tell_who_serves(view.log)
                        await view.changed(_POLL_INTERVAL_S)
            except LogReplaced:
                say("the run's log is being refilled, and begins with an empty roster")

    async def _reconcile(self, unit: _Unit, view: RosterView) -> None:
        if listed := view.listed(unit.names):
            if not unit.is_listed:
                unit.say("joined, and getting the current weights")
            unit.is_listed = True
            unit.is_leaving |= any(entry.draining for entry in listed)
            if unit.is_leaving:
                await view.ask_to_drain(unit.names)
            return
        departure = view.departures.get(unit.names[0])
        if departure and departure.refused:
            raise RunError(f"the run cannot use {departure.name}: {departure.reason}")
        if unit.is_leaving or (departure and not departure.may_return):
            unit.say(f"left the run: {departure.reason}" if departure else "stopped")
            self._units.remove(unit)
            for name in unit.names:
                self._on_left(name)
            return
        if unit.is_listed and departure:
            unit.say(f"taken off the roster, and joins again once it is up: {departure.reason}")
        unit.is_listed = unit.is_serving = False
        await self._list_if_up(unit, view)

    async def _list_if_up(self, unit: _Unit, view: RosterView) -> None:
        config = await self._config_on_the_log(view.log)
        try:
            for entry in unit.entries:
                await ask_engine(self._run, entry.url, config)
        except EngineError:
            return
        # The roster may have changed meanwhile. Whatever it has at these addresses is an engine that has gone.
        if view.listed(unit.names) or ((left := view.departures.get(unit.names[0])) and not left.may_return):
            return
        urls = {entry.url for entry in unit.entries}
        gone = [each for other in by_unit(view.engines) if any(each.url in urls for each in other) for each in other]
        departures = [Departure(name=each.name, reason=f"{unit.names[0]} joined at its address") for each in gone]
        await view.propose([*(each for each in view.engines if each not in gone), *unit.entries], departures)

    async def _config_on_the_log(self, log: Log) -> RunConfig:
        """The run may have been resumed with other settings since these engines were configured."""
        last = await log.last(RunConfigured.topic)
        if last and isinstance(last.event, RunConfigured):
            return parse_config(last.event.toml, self._run.run_dir.config)
        return self._run.config

    async def _tell_who_serves(self, log: Log) -> None:
        waiting = [unit for unit in self._units if unit.is_listed and not unit.is_serving]
        report = await log.last(EnginesReported.topic) if waiting else None
        states = report.event.engines if report and isinstance(report.event, EnginesReported) else []
        by_name = {state.name: state for state in states}
        for unit in waiting:
            if not (state := by_name.get(unit.names[0])):
                continue
            if state.label:
                unit.is_serving = True
                unit.say(f"serving {state.label}")
            elif state.problem not in (None, CATCHING_UP, unit.problem) and not unit.is_leaving:
                unit.problem = state.problem
                unit.say(f"not serving yet: {state.problem}")


def _entries(run: LiveRun, unit: Sequence[EngineAddress]) -> list[JoinedEngine]:
    first = unit[0].name if len(unit) > 1 else ""
    return [
        JoinedEngine(name=each.name, url=each.url, unit=first, proof=joining_proof(run.run_dir, each.name, each.url))
        for each in unit
    ]
