"""Bringing engines to a wanted state.

Each unit has a loop of its own, so one that is slow or hung holds up no other. A pass of that loop starts from what the
engines themselves say, so a pass that was cut off anywhere is completed by the next. Only two things couple units: a
weight transfer, and the order of prefill and decode.
"""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from typing import Any

from consumers.engine_admin.changes import Changes
from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.collective import CollectiveUpdate
from consumers.engine_admin.engine_states import engine_state, joined_engine_state
from consumers.engine_admin.health import HealthChecks
from consumers.engine_admin.joined_unit import JoinedUnit
from consumers.engine_admin.stragglers import UpdateTimes
from consumers.engine_admin.transfer import Transfer
from consumers.engine_admin.unit import Unit, Weights, all_of
from consumers.engine_admin.verifier import Verifier
from schemas.config.inference import PauseMode
from schemas.errors import EngineError
from schemas.events import EngineState
from schemas.runtime.tasks import background

_POLL_INTERVAL_S = 1.0
_SHORT_POLL_INTERVAL_S = 0.25
_LATE_AFTER_S = 5.0
"""The least time by which a unit's update must trail its peers' to count as late."""
_ORDER_WAIT_S = 1.0
"""How long decode waits for prefill to pause, and the least that prefill waits for a straggling decode unit to resume."""


class Fleet:
    """The engines of a run. `want` sets the goal, `run` pursues it, and `states` says how far that has got."""

    def __init__(
        self,
        clients: Sequence[AdminClient],
        pause_mode: PauseMode,
        transfer: Transfer | None = None,
        *,
        group_size: int = 1,
    ) -> None:
        """Each `group_size` neighbouring clients are the ranks of one data-parallel group."""
        self._units = [
            Unit(clients[first : first + group_size], pause_mode) for first in range(0, len(clients), group_size)
        ]
        self.joined: list[JoinedUnit] = []
        """The units that have joined the live run. They take no part in a transfer."""
        self._by_role = {
            role: [unit for unit in self._units if unit.role == role] for role in ("both", "prefill", "decode")
        }
        self._collective = CollectiveUpdate(transfer, self._units) if transfer else None
        self._verifier = Verifier()
        self._weights: Weights | None = None
        self._paused = False
        self._run_labels: set[str] = set()
        """Every label that has been wanted. An engine that comes from another run may have any other."""
        self._times = UpdateTimes()
        self._sending: Weights | None = None
        self._announced: dict[Unit, object] = {}
        self.changes = Changes()
        self._health = HealthChecks(self.changes, self.announce)

    def want(self, weights: Weights | None, *, paused: bool) -> None:
        """Set the goal. Without `weights`, no engine is updated or resumed."""
        if weights != self._weights:
            self._times = UpdateTimes()
        if weights:
            self._run_labels.add(weights.label)
        self._weights, self._paused = weights, paused
        self.changes.wake()

    async def run(self) -> None:
        """Keep the engines in the wanted state, for ever.

        Raises `RunError` for a fault that no retry can mend, and `DamagedWeights` before any engine serves those.
        """
        loops = [self._keep_current(unit) for unit in self._units]
        loops += [self._health.keep_checking(unit, engine) for unit in self._units for engine in unit.engines]
        if self._collective:
            loops.append(self._keep_sending(self._collective))
        async with background(*loops):
            await self._keep_marking_late()

    async def keep_joined(self, unit: JoinedUnit) -> None:
        """Keep `unit` in the wanted state too, until cancelled. Raises as `run` does."""
        self.joined.append(unit)
        try:
            async with background(*(self._health.keep_checking(unit, engine) for engine in unit.engines)):
                await self._keep_current(unit)
        finally:
            self.joined.remove(unit)
            self._announced.pop(unit, None)
            self.changes.wake()

    def states(self) -> list[EngineState]:
        """Each engine's state, or nothing until all of the run's own have been polled.

        An engine that is out of the rotation has no label, so pacing and evaluation do not wait for it.
        """
        if not all(unit.polled for unit in self._units):
            return []
        own = [engine_state(unit, engine, self._run_labels) for unit in self._units for engine in unit.engines]
        joined = [
            joined_engine_state(unit, engine, self._run_labels) for unit in self.joined for engine in unit.engines
        ]
        return own + joined

    def labels_in_use(self) -> set[str]:
        """The weights whose directories an engine or the sender may still read."""
        units = [*self._units, *self.joined]
        labels = {unit.settled.label for unit in units if unit.settled and not unit.problem}
        reading = [self._weights, self._sending, *(unit.loading for unit in units)]
        return labels | {weights.label for weights in reading if weights}

    def announce(self, unit: Unit) -> None:
        """Wake the waiters if `unit` has changed. Every loop is a waiter, so a poll that finds nothing must wake none."""
        if isinstance(unit, JoinedUnit):
            unit.review_admission(self._weights, self._run_labels)
        now = unit.snapshot(), self._times.is_done(unit)
        if now != self._announced.get(unit):
            self._announced[unit] = now
            self.changes.wake()

    async def _keep_marking_late(self) -> None:
        """Take a unit out of the rotation once its update is far behind those of its peers."""
        while True:
            await asyncio.sleep(_SHORT_POLL_INTERVAL_S)
            for role, own in self._by_role.items():
                peers = [*own, *(unit for unit in self.joined if unit.role == role and unit.in_rotation)]
                if not (self._weights and self._times.is_overdue(peers, _LATE_AFTER_S)):
                    continue
                for unit in peers:
                    # An engine that has just started serves nothing yet, so nothing waits for it.
                    if not self._times.is_done(unit) and unit.settled and unit.settled.label in self._run_labels:
                        unit.late = True
                        self.announce(unit)

    # One unit's loop.

    async def _keep_current(self, unit: Unit) -> None:
        while True:
            async with unit.lock:
                seen = self._outlook()
                await self._attempt(unit, self._reconcile(unit))
            await self.changes.until_changed(
                self._outlook, seen, _SHORT_POLL_INTERVAL_S if unit.problem else _POLL_INTERVAL_S
            )

    def _outlook(self) -> object:
        """What a unit's next pass depends on, apart from the unit itself."""
        return self._weights, self._paused, self._left_to_transfer()

    async def _attempt(self, unit: Unit, work: Coroutine[Any, Any, None]) -> None:
        try:
            await self._health.while_healthy([unit], work)
        except EngineError as error:
            unit.fail(error)
        self.announce(unit)

    async def _reconcile(self, unit: Unit) -> None:
        """Make one pass: poll the unit, update it if it lacks the weights, and pause or resume it."""
        answered = await unit.poll()
        self.announce(unit)
        weights = self._weights
        if not answered or (self._left_to_transfer() and not isinstance(unit, JoinedUnit)):
            return
        if weights and unit.label != weights.label:
            await self._update(unit, weights)
        elif not unit.all_paused and (self._paused or unit.any_paused):
            # A group that is paused in part can only be resumed once the rest of it has paused too.
            await self._pause(unit, for_update=False)
        await self._finish(unit, weights)

    async def _update(self, unit: Unit, weights: Weights) -> None:
        unit.loading = weights
        collective = None if isinstance(unit, JoinedUnit) else self._collective
        if collective and collective.has_patch_for(unit, weights):
            await self._pause(unit, for_update=True)
            await collective.apply_patch(unit)
            await unit.set_label(weights)
            return
        if collective:
            await collective.end_session()
        # An engine without the run's weights has just started, perhaps long after they were verified.
        preparations = [self._verifier.verify(weights, afresh=unit.label not in self._run_labels)]
        if not (self._paused or unit.any_paused):
            preparations.append(self._read_ahead(unit, weights))
        await all_of(preparations)
        await self._pause(unit, for_update=True)
        await unit.load(weights)
        await self._verifier.confirm(weights)
        await unit.set_label(weights)

    async def _read_ahead(self, unit: Unit, weights: Weights) -> None:
        """Have a unit read `weights` while it serves.

        Prefill and decode need each other, and pause in an order. So such a unit then waits for the others to finish
        reading, for at most as long as its own reading took, plus `_ORDER_WAIT_S`.
        """
        began = time.monotonic()
        await unit.read_ahead(weights)
        if unit.role != "both":
            self.changes.wake()
            await self.changes.until(
                lambda: not any(each.reading_ahead and each.in_rotation for each in self._units),
                time.monotonic() - began + _ORDER_WAIT_S,
            )

    async def _pause(self, unit: Unit, *, for_update: bool) -> None:
        """Pause a unit. Decode lets prefill go first, since prefill's pause waits until its KV has been fetched.

        Decode waits only briefly. A full decode engine would fetch nothing for long, and its abort releases that KV.
        """
        if unit.role == "decode":
            await self.changes.until(
                lambda: not any(map(self._has_yet_to_pause, self._by_role["prefill"])), _ORDER_WAIT_S
            )
        await unit.pause(for_update=for_update, freeze=self._paused or not for_update)
        self.announce(unit)

    def _has_yet_to_pause(self, unit: Unit) -> bool:
        is_stale = self._weights is not None and unit.label != self._weights.label
        return unit.in_rotation and not unit.all_paused and (self._paused or is_stale)

    async def _finish(self, unit: Unit, weights: Weights | None) -> None:
        """Resume a unit that has `weights`, unless it is to stay paused. Prefill lets decode go first."""
        if unit.role == "prefill" and unit.any_paused:
            while weights and weights == self._weights and not self._paused and not self._decode_is_ready():
                await self.changes.until(self._decode_is_ready, _SHORT_POLL_INTERVAL_S)
        if weights and unit.any_paused and not self._paused and self._weights:
            await unit.resume()
        unit.finish_pass()
        if weights == self._weights:
            unit.late = False
            self._times.record_done(unit)

    def _decode_is_ready(self) -> bool:
        awaited = [unit for unit in self._by_role["decode"] if unit.in_rotation]
        if not all(map(self._times.is_done, awaited)):
            return self._times.is_overdue(self._by_role["decode"], _ORDER_WAIT_S)
        return not awaited or not all(unit.any_paused for unit in awaited)

    # Transfers.

    def _left_to_transfer(self) -> bool:
        collective, weights = self._collective, self._weights
        return bool(collective and weights and collective.can_send(weights, self._run_labels))

    async def _keep_sending(self, collective: CollectiveUpdate) -> None:
        while True:
            await self.changes.until(self._left_to_transfer)
            async with AsyncExitStack() as stack:
                for unit in self._units:
                    await stack.enter_async_context(unit.lock)
                await all_of([unit.poll() for unit in self._units])
                if (weights := self._weights) and self._left_to_transfer():
                    self._sending = weights
                    await self._transfer(collective, weights)
                    self._sending = None
            self.changes.wake()

    async def _transfer(self, collective: CollectiveUpdate, weights: Weights) -> None:
        """Broadcast `weights` to all units, or write a patch that each then applies in its own loop."""
        sent = False

        async def pause_all() -> None:
            await all_of([self._pause(unit, for_update=True) for unit in self._units])

        async def send() -> None:
            nonlocal sent
            if collective.needs_pause_to_prepare:
                await pause_all()
            if await collective.prepare(weights):
                await pause_all()
                await collective.broadcast(weights)
                await self._verifier.confirm(weights)
                sent = True

        async def write_patch() -> None:
            # A patch is the difference from the weights before, so damage to those would reach the engines too.
            previous = collective.previous()
            await collective.write_patch(weights)
            for each in filter(None, [previous, weights]):
                await self._verifier.confirm(each)

        async def label_and_resume(unit: Unit) -> None:
            await unit.set_label(weights)
            await self._finish(unit, weights)

        try:
            await self._verifier.verify(weights)
            await self._health.while_healthy(self._units, write_patch() if collective.patches else send())
        except EngineError as error:
            await collective.abandon(error)
        if sent:
            await all_of([self._attempt(unit, label_and_resume(unit)) for unit in self._units])
