"""Counting a run's groups afresh from its events, and comparing that with the totals that its packers kept.

Only the pending groups are held in memory. The settled ones go to `AuditTables`.
"""

import heapq
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field

from bus.recording.audit_tables import AuditTables, Found, GroupRow
from schemas.errors import RunError
from schemas.events import (
    Decision,
    DropsCommitted,
    Event,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    RunFinished,
    StepCommitted,
    StepTrained,
    Totals,
)

_MAX_PROBLEMS = 100


@dataclass(frozen=True)
class Audit:
    steps: int
    opened: int
    trained: int
    dropped: dict[str, int]
    pending: int
    trained_twice: int
    problems: list[str] = field(default_factory=list)
    """Empty if the books balance."""


def audit(events: Iterable[Event], *, whole: bool = True) -> Audit:
    """Count the groups in `events`, sharing no code with the ledger.

    A replay's recording is not `whole`: it has only some groups.
    """
    try:
        with closing(AuditTables()) as tables:
            count = _Count(tables, whole)
            for event in events:
                count.add(event)
            return count.result()
    except sqlite3.OperationalError as error:
        raise RunError(f"the audit cannot write its temporary file ({error}); set TMPDIR to a disk with room") from None


class _Count:
    def __init__(self, tables: AuditTables, whole: bool) -> None:
        self._tables = tables
        self._whole = whole
        self._unsettled: dict[int, GroupRow] = {}
        self._oldest_first: list[int] = []
        """A heap of the unsettled groups, and of later ones that were settled since."""
        self._given_up: dict[int, str] = {}
        """The reasons of the unsettled groups that a worker dropped."""
        self._opened = self._trained = self._steps = 0
        self._highest_opened = self._highest_settled = -1
        self._dropped: Counter[str] = Counter()
        self._last_step: int | None = None
        self._problems: list[str] = []
        self._problems_left_out = 0

    def add(self, event: Event) -> None:
        match event:
            case GroupsOpened():
                for group in event.groups:
                    self._open(group)
            case GroupFinished() | GroupDropped():
                self._add_result(event)
            case StepCommitted() | DropsCommitted():
                self._decide(event)
            case StepTrained():
                self._tables.add_reported(event.step)
            case RunFinished():
                untrained = self._tables.steps_not_reported(through=event.step)
                self._note(untrained, "the run finished without training step")

    def result(self) -> Audit:
        tables = self._tables
        tables.save(self._unsettled)
        if self._problems_left_out:
            self._problems.append(f"{self._problems_left_out} more problems of those kinds are not listed")
        missing = self._highest_opened + 1 - self._opened if self._whole else 0
        twice = tables.trained_twice()
        findings = {
            "nobody opened group": (tables.first_not_opened(), missing) if missing else None,
            "there is no manifest of the trained step": tables.steps_not_committed(),
            "more than one step trained on group": twice,
            "a step trained on the dropped group": tables.trained_and_dropped(),
        }
        return Audit(
            steps=self._steps,
            opened=self._opened,
            trained=self._trained,
            dropped=dict(self._dropped + Counter(self._given_up.values())),
            pending=len(self._unsettled) - len(self._given_up),
            trained_twice=twice[1] if twice else 0,
            problems=self._problems + [_sentence(found, problem) for problem, found in findings.items() if found],
        )

    def _row(self, group: int) -> GroupRow:
        return self._unsettled.get(group) or self._tables.group(group) or GroupRow()

    def _open(self, group: int) -> None:
        if not (row := self._row(group)).opened:
            row.opened = True
            self._opened += 1
            self._highest_opened = max(self._highest_opened, group)
            self._unsettled[group] = row
            heapq.heappush(self._oldest_first, group)

    def _add_result(self, result: GroupFinished | GroupDropped) -> None:
        row = self._row(result.group)
        if not row.opened or row.has_result:
            return
        row.has_result, row.has_rollouts = True, isinstance(result, GroupFinished)
        if result.group not in self._unsettled:
            self._tables.save({result.group: row})
        elif isinstance(result, GroupDropped):
            self._given_up[result.group] = result.reason

    def _decide(self, decision: Decision) -> None:
        totals, dropped = decision.totals, [drop.group for drop in decision.drops]
        taken = [each.group for each in decision.taken] if isinstance(decision, StepCommitted) else []
        if isinstance(decision, StepCommitted):
            self._add_step(totals.step)
        rows = {group: self._row(group) for group in [*taken, *dropped]}
        without_rollouts = [group for group in taken if not rows[group].has_rollouts]
        self._note(_among(without_rollouts), f"step {totals.step} has no rollouts for group")
        self._note(_among([group for group in dropped if rows[group].dropped]), "more than one decision dropped group")
        repeats = any(rows[group].times_trained for group in taken) or len(set(taken)) < len(taken)
        for group in taken:
            rows[group].times_trained += 1
        self._trained += len(taken)
        for drop in decision.drops:
            if not rows[drop.group].dropped:
                rows[drop.group].dropped = True
                self._dropped[drop.reason] += 1
        self._settle(rows)
        if self._whole and not self._problems:  # One fault would show again in all later books.
            self._note(self._lost_track_of(totals), f"the books of step {totals.step} lose track of group")
            if repeats or (totals.trained, sum(totals.dropped.values())) != (self._trained, self._dropped.total()):
                self._report(f"the totals in the books of step {totals.step} are not those of its events")

    def _add_step(self, step: int) -> None:
        first = 1 if self._whole else step
        expected = first if self._last_step is None else self._last_step + 1
        if step != expected:
            self._report(f"step {step} comes where step {expected} should")
        self._steps, self._last_step = self._steps + 1, step
        self._tables.add_committed(step)

    def _settle(self, rows: dict[int, GroupRow]) -> None:
        self._tables.save(rows)
        for group in rows:
            self._unsettled.pop(group, None)
            self._given_up.pop(group, None)
            self._highest_settled = max(self._highest_settled, group)
        if len(self._oldest_first) > 2 * len(self._unsettled):  # One group that never ends would hold all later ones.
            self._oldest_first = sorted(self._unsettled)
        while self._oldest_first and self._oldest_first[0] not in self._unsettled:
            heapq.heappop(self._oldest_first)

    def _lost_track_of(self, totals: Totals) -> Found | None:
        """Find the groups that are pending by `totals` and not by the events, or the other way round."""
        if totals.settled_before is None:
            return _among({group for group in self._unsettled if group < totals.opened} ^ set(totals.listed_pending))
        oldest = min([*self._oldest_first[:1], totals.opened])
        if oldest != totals.settled_before:
            return min(oldest, totals.settled_before), 1
        if totals.opened <= self._highest_settled:
            return self._highest_settled, 1
        if not (never_opened := max(totals.opened, self._highest_opened + 1) - self._opened):
            return None
        self._tables.save(self._unsettled)
        return self._tables.first_not_opened(), never_opened

    def _note(self, found: Found | None, problem: str) -> None:
        if found:
            self._report(_sentence(found, problem))

    def _report(self, problem: str) -> None:
        if len(self._problems) < _MAX_PROBLEMS:
            self._problems.append(problem)
        else:
            self._problems_left_out += 1


def _among(numbers: Collection[int]) -> Found | None:
    return (min(numbers), len(numbers)) if numbers else None


def _sentence(found: Found, problem: str) -> str:
    lowest, count = found
    return f"{problem} {lowest}" + (f", and {count - 1} more" if count > 1 else "")
