"""How many groups were dropped while each step was filled, by reason."""

import threading

from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.curves import Curve
from schemas.events import StepCommitted


class DropCounts:
    """The counts are in the manifests, which are large, so each is read once and only when somebody asks."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: dict[int, dict[str, int]] = {}
        """By step, the drops since the run began."""

    def curves(self, history: History, warn: Warn) -> dict[str, Curve]:
        """Make a curve `dropped/REASON` for each reason. A step after a damaged one has the drops of both."""
        with self._lock:
            unread = [mark for step, mark in history.recording.manifests().items() if step not in self._totals]
            for _, record in history.recording.readable(unread, warn):
                if isinstance(record.event, StepCommitted):
                    self._totals[record.event.step] = record.event.totals.dropped
            steps = sorted(self._totals)
            reasons = sorted({reason for totals in self._totals.values() for reason in totals})
            return {f"dropped/{reason}": Curve(steps, self._increases(steps, reason)) for reason in reasons}

    def _increases(self, steps: list[int], reason: str) -> list[float]:
        totals = [self._totals[step].get(reason, 0) for step in steps]
        return [total - before for before, total in zip([0, *totals], totals, strict=False)]
