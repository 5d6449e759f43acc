"""Counting a run's groups afresh from its events, and comparing that with the totals that its packers kept."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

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
)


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
    count = _Count(whole)
    for event in events:
        count.add(event)
    return count.result()


class _Count:
    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._opened: set[int] = set()
        self._results: dict[int, str | None] = {}
        """Each group's first: a worker's reason to drop it, or None for rollouts."""
        self._trained: Counter[int] = Counter()
        self._dropped: dict[int, str] = {}
        self._unsettled: set[int] = set()
        self._steps: list[int] = []
        self._reported: set[int] = set()
        self._problems: list[str] = []

    def add(self, event: Event) -> None:
        match event:
            case GroupsOpened():
                self._unsettled |= set(event.groups) - self._opened
                self._opened.update(event.groups)
            case GroupFinished() | GroupDropped() if event.group in self._opened:
                self._results.setdefault(event.group, event.reason if isinstance(event, GroupDropped) else None)
            case StepCommitted() | DropsCommitted():
                self._decide(event)
            case StepTrained():
                self._reported.add(event.step)
            case RunFinished():
                untrained = [step for step in self._steps if step <= event.step and step not in self._reported]
                self._note(untrained, "the run finished without training step")

    def result(self) -> Audit:
        if self._whole:
            self._note(set(range(max(self._opened, default=0))) - self._opened, "nobody opened group")
        self._note(self._reported - set(self._steps), "there is no manifest of the trained step")
        twice = [group for group, times in self._trained.items() if times > 1]
        self._note(twice, "more than one step trained on group")
        self._note(self._trained.keys() & self._dropped.keys(), "both trained and dropped is group")
        unlisted = [reason for group in self._unsettled if (reason := self._results.get(group))]
        return Audit(
            steps=len(self._steps),
            opened=len(self._opened),
            trained=self._trained.total(),
            dropped=dict(Counter([*self._dropped.values(), *unlisted])),
            pending=len(self._unsettled) - len(unlisted),
            trained_twice=len(twice),
            problems=self._problems,
        )

    def _decide(self, decision: Decision) -> None:
        totals, dropped = decision.totals, [drop.group for drop in decision.drops]
        taken = [each.group for each in decision.taken] if isinstance(decision, StepCommitted) else []
        if isinstance(decision, StepCommitted):
            first = 1 if self._whole else totals.step
            expected = self._steps[-1] + 1 if self._steps else first
            if totals.step != expected:
                self._problems.append(f"in the place of step {expected} is step {totals.step}")
            self._steps.append(totals.step)
        self._note(
            [each for each in taken if self._results.get(each, "") is not None],
            f"step {totals.step} has no rollouts for group",
        )
        self._note([each for each in dropped if each in self._dropped], "dropped twice is group")
        self._trained.update(taken)
        self._dropped |= {drop.group: drop.reason for drop in decision.drops}
        self._unsettled -= {*taken, *dropped}
        if self._whole and not self._problems:  # One fault would show again in all later books.
            pending = {group for group in self._unsettled if group < totals.opened}
            lost = pending ^ set(totals.listed_pending)
            if totals.settled_before is not None:
                first = min(pending, default=totals.opened)
                lost = set() if first == totals.settled_before else {min(first, totals.settled_before)}
            self._note(lost, f"the books of step {totals.step} lose track of group")
            if (totals.trained, sum(totals.dropped.values())) != (len(self._trained), len(self._dropped)):
                self._problems.append(f"the totals in the books of step {totals.step} are not those of its events")

    def _note(self, numbers: Iterable[int], problem: str) -> None:
        if found := sorted(numbers):
            others = f", and {len(found) - 1} more" if len(found) > 1 else ""
            self._problems.append(f"{problem} {found[0]}{others}")
