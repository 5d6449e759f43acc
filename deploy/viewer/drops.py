"""How many groups were dropped while each step was filled, by reason."""

import threading
from itertools import pairwise
from typing import NamedTuple

from bus.recording.history import History
from bus.recording.reader import Warn
from schemas.events import StepCommitted


class DropsByStep(NamedTuple):
    steps: list[int]
    counts: dict[str, list[int]]
    """By reason, a count for each step."""


class DropCounts:
    """The counts are in the manifests, which are large, so each is read once and only when somebody asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[int, dict[str, int]] = {}
        """By step, the drops since the run began."""

    def by_step(self, history: History, warn: Warn) -> DropsByStep:
        """A step after a damaged one has the drops of both."""
        with self._lock:
            unread = [mark for step, mark in history.recording.manifests().items() if step not in self._totals]
            for _, record in history.recording.readable(unread, warn):
                if isinstance(record.event, StepCommitted):
                    self._totals[record.event.step] = record.event.totals.dropped
            totals = dict(sorted(self._totals.items()))
        if history.steps[:1] == [1]:  # A bundle begins later, and nothing says what was dropped before its first step.
            totals = {0: {}} | totals
        reasons = sorted({reason for each in totals.values() for reason in each})
        counts = {
            reason: [now.get(reason, 0) - before.get(reason, 0) for before, now in pairwise(totals.values())]
            for reason in reasons
        }
        return DropsByStep(list(totals)[1:], {reason: each for reason, each in counts.items() if any(each)})
