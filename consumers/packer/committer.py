"""The half of a packer that checks finished groups, and races other packers to commit drops and steps."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from bus.ledger import Ledger
from bus.log import Entry
from bus.service import Service
from bus.steering import has_open_request
from consumers.packer.advantages import load_advantage
from consumers.packer.checks import ColumnTypes, check_shape, check_values, score
from consumers.packer.decisions import Stragglers, decide_drops, decide_step, totals_after
from consumers.packer.drop_watch import DropWatch, NoSignalLeft
from consumers.packer.group_columns import READS_AT_ONCE, GroupColumns
from consumers.packer.updates import UpdateSplitter
from consumers.packer.waiting import Verdict, WaitingGroups
from schemas.columns import Columns
from schemas.config.run import RunConfig
from schemas.config.steering import changes_at, is_weight
from schemas.errors import PayloadError
from schemas.events import Drop, DropsCommitted, GroupFinished, ModelAnnounced, StepCommitted

_GATHER_S = 0.05
_SHARE_FOR_STRAGGLERS = 0.05
"""Whether a full step must still wait depends on every pending group. Asking that takes at most this share of the time."""
_MAX_HOLD_S = 1


@dataclass(frozen=True)
class _Hold:
    """A full step was found to wait for `groups`. That is not asked again before `until`, unless all have ended."""

    groups: list[int]
    seen: int
    """The last entry of the log that the finding is known to account for."""
    until: float


class Committer:
    def __init__(
        self,
        service: Service[Ledger],
        columns: GroupColumns,
        config: RunConfig,
        splitter: UpdateSplitter,
    ) -> None:
        self._service = service
        self._ledger = service.ledger
        self._columns = columns
        self._run_config = config
        self._config = config.packer
        self._data_ranks = config.trainer.data_ranks
        self._splitter = splitter
        self._advantage = load_advantage(config.packer.advantage)
        self._waiting = WaitingGroups(self._ledger, config.packer.lag_limit)
        self._drops = DropWatch(self._ledger, config.rollouts)
        self._column_types = ColumnTypes()
        self._hold: _Hold | None = None
        self._straggler_wait_s = 0.0
        """How long the step that is being filled has waited for slow groups."""
        service.observers.append(self._note)

    @property
    def _model(self) -> ModelAnnounced:
        assert self._ledger.model is not None
        return self._ledger.model

    def _steps_remain(self) -> bool:
        return self._ledger.totals.step < self._service.last_step() and not self._ledger.ends_run

    async def run(self) -> None:
        while self._steps_remain():
            try:
                self._drops.check(self._waiting.verdicts)
            except NoSignalLeft as error:
                if not self._ledger.totals.step:
                    raise  # There never was any, so the reward or the tasks are at fault.
                totals = totals_after(self._ledger, [], [])
                await self._service.propose(DropsCommitted(drops=[], totals=totals, ends_run=str(error)))
            else:
                await self._take_turn()

    async def _take_turn(self) -> None:
        """Judge the new groups, then commit what they allow or else wait for news."""
        ledger, seen = self._ledger, self._ledger.sequence
        await self._judge(list(self._waiting.unchecked.values()))
        if not self._steps_remain():
            return
        # Nothing is awaited from here to `propose`, so a decision is chained to the ledger that it was made from.
        if manifest := self._next_manifest(seen):
            await self._service.propose(replace(manifest, straggler_wait_s=self._straggler_wait_s))
        elif drops := decide_drops(ledger, self._waiting, self._config):
            await self._service.propose(drops)
        elif self._hold:
            await self._await_stragglers(self._hold)
        else:
            what = f"workers to finish the groups of step {ledger.totals.step + 1}"
            await self._await_news(seen, what, lambda: len(ledger.finished) >= self._config.groups_per_step)

    def _next_manifest(self, seen: int) -> StepCommitted | None:
        """Return the next step's manifest if it can be committed. Sets `_hold` if it waits for stragglers."""
        began, ledger = time.monotonic(), self._ledger
        if has_open_request(ledger):
            self._hold = None
            return None
        if self._hold and began < self._hold.until and not self._have_ended(self._hold.groups):
            return None
        changes = changes_at(self._run_config, ledger.settings, ledger.totals.step + 1)
        settings = [change for change in changes if not is_weight(change.key)]
        step = decide_step(
            ledger, self._waiting, self._config, data_ranks=self._data_ranks, splitter=self._splitter, settings=settings
        )
        if isinstance(step, Stragglers):
            hold_s = min((time.monotonic() - began) / _SHARE_FOR_STRAGGLERS, _MAX_HOLD_S)
            self._hold = _Hold(step.groups, seen, until=began + hold_s)
            return None
        self._hold = None
        return step

    def _have_ended(self, groups: list[int]) -> bool:
        return self._ledger.running.keys().isdisjoint(groups)

    async def _await_stragglers(self, hold: _Hold) -> None:
        began, was_paused, step = time.monotonic(), self._ledger.paused, self._ledger.totals.step + 1
        what = f"slow groups to finish before step {step} (packer.late_groups), such as group {hold.groups[0]}"
        await self._await_news(hold.seen, what, lambda: self._have_ended(hold.groups))
        if not was_paused:
            self._straggler_wait_s += time.monotonic() - began

    async def _await_news(self, seen: int, what: str, could_commit: Callable[[], bool]) -> None:
        """Wait for an entry after `seen`. Unless `could_commit`, more then gather, so that drops share a decision."""
        service = self._service
        await service.until(lambda: service.ledger.sequence > seen, what)
        with suppress(TimeoutError), service.heartbeat.waiting_for(what):
            async with asyncio.timeout(_GATHER_S):
                await service.until(could_commit)

    async def _judge(self, groups: list[GroupFinished]) -> None:
        """Give each group its verdict. The event loop turns after every few."""
        bus_bytes = self._service.log.streams.connection.config.max_bytes
        for start in range(0, len(groups), READS_AT_ONCE):
            to_read = []
            for group in groups[start : start + READS_AT_ONCE]:
                if drop := check_shape(group, self._model.layout, self._config, bus_bytes, self._model.batching):
                    self._waiting.add_verdict(drop)
                else:
                    to_read.append(group)
            async for group, columns in self._columns.read(to_read):
                self._waiting.add_verdict(self._verdict(group, columns))
            await asyncio.sleep(0)

    def _verdict(self, group: GroupFinished, columns: Columns | PayloadError) -> Verdict:
        if isinstance(columns, PayloadError):
            return Drop(group.group, "payload_lost", str(columns))
        return (
            check_values(group, columns, self._model.vocab_size)
            or self._column_types.check(group)
            or score(group, self._advantage)
        )

    def _note(self, entry: Entry) -> None:
        self._waiting.note(entry.event)
        self._drops.note(entry.event)
        if isinstance(entry.event, StepCommitted):
            self._straggler_wait_s, self._hold = 0.0, None
        if isinstance(entry.event, StepCommitted | DropsCommitted):
            self._columns.forget(drop.group for drop in entry.event.drops)
