"""Stopping a run that drops too much: it would hold its GPUs and train on little, or on a biased rest."""

import heapq
import math
from collections import Counter, deque
from collections.abc import Mapping

from bus.ledger import Ledger
from consumers.packer.checks import NO_SIGNAL
from schemas.config.rollouts import RolloutsConfig
from schemas.errors import RunError
from schemas.events import (
    SKIP_REASONS,
    AcceptedGroup,
    Drop,
    DropsCommitted,
    Event,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    StepCommitted,
)


class NoSignalLeft(RunError):
    """Too many groups were dropped, and most of those because their rewards were all equal."""


class DropWatch:
    """Looks at the latest groups in the order that they ended.

    The order of decisions would mislead: drops are committed as they come and good groups a step at a time, so the
    drops of one large step could fill the window. A watch starts empty, so that a mended run can be resumed.

    Solved tasks tend to be quick, so the first of a large step's groups to end may all lack a signal. That no signal is
    left must therefore also hold in the order that groups were opened.
    """

    def __init__(self, ledger: Ledger, config: RolloutsConfig) -> None:
        self._ledger = ledger
        self._config = config
        self._outcomes: dict[int, Drop | None] = {}
        self._as_opened = _OpeningOrder(config.drop_window)
        self._unknown = sorted([*ledger.running, *ledger.finished])
        """A heap that has every group whose outcome is not known yet, and some whose outcome is."""

    def note(self, event: Event) -> None:
        """Note an event that has just reached the ledger, which keeps only a group's first result."""
        match event:
            case GroupsOpened():
                for group in event.groups:
                    heapq.heappush(self._unknown, group)
            case GroupFinished() if self._ledger.finished.get(event.group) is event:
                self._add(event.group, None)
            case GroupDropped() if self._ledger.failed.get(event.group) is event and self._counts(event):
                self._add(event.group, Drop(event.group, event.reason, event.detail))
            case DropsCommitted() | StepCommitted():
                self._outcomes.update({drop.group: drop for drop in event.drops if drop.group in self._outcomes})
                self._as_opened.update(event.drops)

    def check(self, verdicts: Mapping[int, AcceptedGroup | Drop]) -> None:
        """Raise `RunError` if too many were dropped. A finished group counts once it is checked or decided on."""
        size = self._config.drop_window
        known = [group for group in self._outcomes if self._is_known(group, verdicts)]
        for group in known[:-size]:
            del self._outcomes[group]
        latest = known[-size:]
        drops = [drop for group in latest if (drop := self._outcomes[group])]
        self._limit([drop for drop in drops if drop.reason == "bad_routes"], len(latest), "max_routing_drop_fraction")
        as_opened = self._as_opened.latest(before=self._first_unknown(verdicts))
        try:
            self._limit(drops, len(latest), "max_drop_fraction")
        except NoSignalLeft:
            self._limit([drop for drop in as_opened if drop], len(as_opened), "max_drop_fraction")

    def _counts(self, dropped: GroupDropped) -> bool:
        """A skip is no fault, and an engine that has joined is dismissed for its bad replies."""
        if self._ledger.roster and (blamed := dropped.blamed):
            return any(engine.name in blamed for engine in self._ledger.engines if not engine.joined)
        return dropped.reason not in SKIP_REASONS

    def _is_known(self, group: int, verdicts: Mapping[int, AcceptedGroup | Drop]) -> bool:
        if group in self._ledger.finished:
            return isinstance(verdicts.get(group), AcceptedGroup)
        return group not in self._ledger.running

    def _first_unknown(self, verdicts: Mapping[int, AcceptedGroup | Drop]) -> float:
        while self._unknown and self._is_known(self._unknown[0], verdicts):
            heapq.heappop(self._unknown)
        return self._unknown[0] if self._unknown else math.inf

    def _add(self, group: int, drop: Drop | None) -> None:
        self._outcomes[group] = drop
        self._as_opened.add(group, drop)

    def _limit(self, drops: list[Drop], seen: int, key: str) -> None:
        if len(drops) / self._config.drop_window < getattr(self._config, key):
            return
        reasons = Counter(drop.reason for drop in drops).most_common()
        example = next(drop for drop in reversed(drops) if drop.reason == reasons[0][0])
        counts = ", ".join(f"{count} {reason}" for reason, count in reasons)
        error = NoSignalLeft if reasons[0][0] == NO_SIGNAL else RunError
        raise error(
            f"{len(drops)} of the last {seen} groups were dropped ({counts}), which reaches "
            f"rollouts.{key}. Group {example.group}: {example.detail}"
        )


class _OpeningOrder:
    """Puts outcomes in the order of their groups' ids. An outcome is a drop, or None for a good group."""

    def __init__(self, size: int) -> None:
        self._latest: deque[Drop | None] = deque(maxlen=size)
        self._early: dict[int, Drop | None] = {}
        """The outcomes that wait for that of an earlier group."""
        self._early_heap: list[int] = []

    def add(self, group: int, drop: Drop | None) -> None:
        if group not in self._early:
            heapq.heappush(self._early_heap, group)
        self._early[group] = drop

    def update(self, drops: list[Drop]) -> None:
        self._early.update({drop.group: drop for drop in drops if drop.group in self._early})

    def latest(self, *, before: float) -> list[Drop | None]:
        """Return the latest outcomes of the groups below `before`, which is the first group without a known outcome."""
        while self._early_heap and self._early_heap[0] < before:
            self._latest.append(self._early.pop(heapq.heappop(self._early_heap)))
        return list(self._latest)
