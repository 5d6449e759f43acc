"""The engines that have joined the run: from the roster into the fleet and the router, and out of all three again."""

import asyncio
import hmac
import logging
import time
from contextlib import AsyncExitStack, suppress
from functools import partial

import httpx

from bus.ledger import ControlLedger
from bus.service import Service
from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.fleet import Fleet
from consumers.engine_admin.joined_unit import JoinedUnit
from consumers.engine_admin.unit import all_of
from router.joined_engines import RouterEngines
from schemas.config.run import RunConfig
from schemas.engine_joining import joining_proof
from schemas.errors import EngineError, RunError
from schemas.events.roster import Departure, JoinedEngine, RosterChanged, by_unit
from schemas.runtime.live import Addresses, EngineAddress
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.engine_admin")
_POLL_INTERVAL_S = 0.25
_ROUTER_CHECK_INTERVAL_S = 1.0
"""A router that has restarted knows only the run's own engines."""
_ABORT_TIMEOUT_S = 10

_UnitKey = tuple[tuple[str, str, str], ...]


class JoinedEngines:
    """Follows the roster. Nothing that a joined engine does ends the run: at worst it is taken off the roster."""

    def __init__(self, service: Service[ControlLedger], config: RunConfig, fleet: Fleet, addresses: Addresses) -> None:
        self._service = service
        self._inference = config.inference
        self._silence_timeout_s = config.supervisor.silence_timeout_s
        self._fleet = fleet
        self._addresses = addresses

    async def run(self) -> None:
        """Keep one task for each unit on the roster, for ever."""
        serving: dict[_UnitKey, asyncio.Task[None]] = {}
        async with background(self._keep_router_current()), asyncio.TaskGroup() as tasks:
            while True:
                listed = {_key(unit): unit for unit in by_unit(self._roster())}
                if unlisted := [serving.pop(key) for key in serving.keys() - listed.keys()]:
                    for task in unlisted:
                        task.cancel()
                    await asyncio.wait(unlisted)  # A new entry may have the address of an old one.
                    continue
                for key in listed.keys() - serving.keys():
                    serving[key] = tasks.create_task(self._host(listed[key]))
                await self._service.changed()

    def _roster(self) -> list[JoinedEngine]:
        roster = self._service.ledger.roster
        return roster.engines if roster else []

    async def _host(self, engines: list[JoinedEngine]) -> None:
        """Have a unit serve until it leaves, and then take it off the roster."""
        try:
            self._require_proof(engines)
            departure = await self._serve(engines)
        except (RunError, httpx.InvalidURL) as error:
            departure = partial(Departure, reason=str(error), refused=True)
        departures = [departure(name=engine.name) for engine in engines]
        names = [engine.name for engine in engines]
        logger.warning("%s left the run: %s", ", ".join(names), departures[0].reason)
        # It also ends by being cancelled, since the roster then lacks this unit.
        while (staying := [each for each in self._roster() if each.name not in names]) != self._roster():
            await self._service.propose(RosterChanged(engines=staying, departures=departures))

    def _require_proof(self, engines: list[JoinedEngine]) -> None:
        """Raise `RunError` before any call, since each call hands the credential to whoever is at the address."""
        for engine in engines:
            expected = joining_proof(self._service.run_dir, engine.name, engine.url)
            if not hmac.compare_digest(engine.proof.encode(), expected.encode()):
                raise RunError("it was listed without the run's credential")

    async def _serve(self, engines: list[JoinedEngine]) -> partial[Departure]:
        """Keep a unit in the fleet until it has drained or died. Raises `RunError` if the run cannot use it."""
        run_dir, timeout_s = self._service.run_dir, self._inference.admin_timeout_s
        async with AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(
                    AdminClient(
                        EngineAddress(each.name, each.url), run_dir.credential, timeout_s, run=run_dir.namespace
                    )
                )
                for each in engines
            ]
            unit = JoinedUnit(clients, self._inference.pause_mode)
            unit.draining = self._is_asked_to_drain(unit)
            async with background(self._fleet.keep_joined(unit)):
                if problem := await self._wait_for_drain_or_death(unit):
                    return partial(Departure, reason=problem, may_return=True)
                outcome = await self._drain(unit)
            await _abort_requests(unit)
            return partial(Departure, reason=outcome)

    async def _wait_for_drain_or_death(self, unit: JoinedUnit) -> str | None:
        """Return None once the unit is asked to drain, or its problem once that has lasted too long."""
        well_at = time.monotonic()
        while not self._is_asked_to_drain(unit):
            await asyncio.sleep(_POLL_INTERVAL_S)
            if not unit.problem:
                well_at = time.monotonic()
            elif time.monotonic() - well_at > self._silence_timeout_s:
                return f"given up after {self._silence_timeout_s:g} s (supervisor.silence_timeout_s): {unit.problem}"
        return None

    def _is_asked_to_drain(self, unit: JoinedUnit) -> bool:
        names = {engine.client.address.name for engine in unit.engines}
        return any(each.draining and each.name in names for each in self._roster())

    async def _drain(self, unit: JoinedUnit) -> str:
        """Stop a unit's traffic, wait for the requests that it has, and say how that went. It still gets updates."""
        unit.draining = True
        self._fleet.announce(unit)
        timeout_s = self._inference.drain_timeout_s
        try:
            async with asyncio.timeout(timeout_s):
                await self._fleet.changes.until(lambda: not unit.routed)
                while True:
                    await asyncio.sleep(_POLL_INTERVAL_S)  # First, since a request may still be on its way there.
                    if not any([await engine.client.in_flight() for engine in unit.engines]):
                        return "drained"
        except TimeoutError:
            return f"not drained after {timeout_s:g} s (inference.drain_timeout_s); other engines take its requests"
        except EngineError as error:
            return f"lost while it drained: {error}"

    async def _keep_router_current(self) -> None:
        """Keep in the router's list the run's own engines, the joined ones that are in the rotation, and no others."""
        fleet, logged = self._fleet, ""
        async with RouterEngines(self._addresses.url, [engine.url for engine in self._addresses.engines]) as router:
            while True:
                ready = self._ready_for_requests()
                try:
                    await self._route_to(router, ready)
                except EngineError as error:
                    if fleet.joined and str(error) != logged:
                        logger.warning("%s", logged := str(error))
                else:
                    logged = ""
                    if not ready:
                        await fleet.changes.until(self._ready_for_requests)
                await fleet.changes.until_changed(self._ready_for_requests, ready, _ROUTER_CHECK_INTERVAL_S)

    def _ready_for_requests(self) -> list[JoinedUnit]:
        return [unit for unit in self._fleet.joined if unit.is_ready_for_requests]

    async def _route_to(self, router: RouterEngines, ready: list[JoinedUnit]) -> None:
        for unit in ready:
            unit.routed = True
        missing = await router.keep_only({engine.client.address.url for unit in ready for engine in unit.engines})
        for unit in self._fleet.joined:
            unit.routed = unit in ready
            self._fleet.announce(unit)
        await router.add(missing)


def _key(unit: list[JoinedEngine]) -> _UnitKey:
    return tuple((engine.name, engine.url, engine.proof) for engine in unit)


async def _abort_requests(unit: JoinedUnit) -> None:
    """Leave a unit paused, so that it samples nothing more. Workers continue its aborted requests elsewhere."""
    with suppress(EngineError, TimeoutError):
        async with asyncio.timeout(_ABORT_TIMEOUT_S):
            await all_of([engine.client.pause("abort", clear_cache=False) for engine in unit.engines])
