"""Reading a run's surviving history, from any place in it."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from bus.ledger import ControlLedger, Ledger
from bus.recording.index import DAMAGE, Index, Mark
from bus.recording.segments import BEGINNING, Damage, Damaged, Record, Segments
from schemas.events import (
    CheckpointSaved,
    PauseSet,
    Rewound,
    RunFinished,
    SettingsChanged,
    StepCommitted,
    WeightsPublished,
)
from schemas.runtime.run_dir import RunDir

logger = logging.getLogger("rollbus")
Warn = Callable[[str], None]
_T = TypeVar("_T")
_NEVER_GO_BACK = WeightsPublished.topic, CheckpointSaved.topic
"""On these topics the event of the highest step is in effect, and on the others the last one."""


class Recording:
    """The recording as it is at first use. Make another to see what a live run has added since."""

    def __init__(self, run_dir: RunDir) -> None:
        self.run_dir = run_dir
        self.segments = Segments(run_dir)

    @cached_property
    def index(self) -> Index:
        return Index.load(self.run_dir)

    def history(self, start: int = BEGINNING, stop: int | None = None) -> Iterator[tuple[int, Record]]:
        """Yield the records that count, each with its position. Raises `Damaged` on reaching one that cannot be read."""
        for begins, ends in self.index.surviving(start, stop or self.index.progress.end):
            for found in self.segments.scan(begins, ends):
                if isinstance(found.content, Damage):
                    raise Damaged(found.start, found.content.problem)
                yield found.start, found.content

    def record(self, mark: Mark) -> Record:
        if mark.topic == DAMAGE:
            raise Damaged(mark.position, mark.name)
        for _, record in self.history(mark.position, mark.position + 1):
            if record.event.topic == mark.topic:
                return record
        raise Damaged(mark.position, f"{self.run_dir.recording} has lost a record that its index names")

    def event(self, mark: Mark, kind: type[_T]) -> _T:
        if not isinstance(event := self.record(mark).event, kind):
            raise Damaged(mark.position, f"{self.run_dir.recording_index} is wrong; delete it")
        return event

    def readable(self, marks: Iterable[Mark], warn: Warn) -> Iterator[tuple[int, Record]]:
        """Yield the records of `marks`, and warn of those that cannot be read."""
        for mark in marks:
            try:
                yield mark.position, self.record(mark)
            except Damaged as error:
                warn(str(error))

    def manifests(self) -> dict[int, Mark]:
        """By step."""
        return {mark.step: mark for mark in self.index.marks(StepCommitted.topic)}

    def checkpoints(self) -> dict[int, Mark]:
        """By step, oldest first. Their directories may have been deleted since."""
        return dict(sorted({mark.step: mark for mark in self.index.marks(CheckpointSaved.topic)}.items()))

    def checkpoint_step(self) -> int:
        """The step of the last complete checkpoint, or 0."""
        return max(self.checkpoints(), default=0)

    def committed_step(self) -> int:
        return max(self.manifests(), default=0)

    def rewind_at(self, step: int) -> Mark | None:
        """The last rewind that went back to `step`."""
        return next((mark for mark in reversed(self.index.marks(Rewound.topic)) if mark.step == step), None)

    def labels(self) -> set[str]:
        """Of all the weights that the run has published, also in a history that it has abandoned."""
        return {mark.name for mark in self.index.all_marks if mark.topic == WeightsPublished.topic}

    def control(self) -> ControlLedger:
        """The wanted weights, the pause, the changed settings and the end of the run. It reads four records."""
        ledger = ControlLedger()
        topics = WeightsPublished.topic, PauseSet.topic, SettingsChanged.topic, RunFinished.topic
        for position, record in self.readable(_in_effect(self.index.marks(*topics)), logger.warning):
            ledger.apply(position, record.event.subject, record.event)
        return ledger

    def ledger(self, *, holds_steps: bool = True) -> Ledger:
        """The state at the end of the history."""
        ledger = Ledger(holds_steps=holds_steps)
        for position, record in self.since_step(self.checkpoint_step()):
            ledger.apply(position, record.event.subject, record.event)
        return ledger

    def since_step(self, step: int) -> Iterator[tuple[int, Record]]:
        """Yield what a ledger needs to know every step after `step`, which is what a trimmed log has and a little more.

        That is each record since the groups were opened that `step` left pending, and the earlier ones in effect.
        """
        start = self._start_for(step)
        topics = {mark.topic for mark in self.index.all_marks} - {StepCommitted.topic, DAMAGE}
        earlier = [mark for mark in self.index.marks(*topics) if mark.position < start]
        # The services publish these events again as they start, so damage to one need not stop a run.
        yield from self.readable(_in_effect(earlier), logger.warning)
        yield from self.history(start)

    def _start_for(self, step: int) -> int:
        if rewind := self.rewind_at(step):  # It left no group pending.
            return rewind.position
        # If damage hides the step's own manifest, start from the one before, so that older damage is still not read.
        manifests = self.manifests()
        manifest = manifests.get(max((number for number in manifests if number <= step), default=0))
        return self.index.before_opening(manifest.first_pending, latest=manifest.position) if manifest else BEGINNING


def _in_effect(marks: Iterable[Mark]) -> list[Mark]:
    by_topic: dict[str, Mark] = {}
    for mark in marks:
        earlier = by_topic.get(mark.topic)
        if earlier is None or mark.topic not in _NEVER_GO_BACK or mark.step >= earlier.step:
            by_topic[mark.topic] = mark
    return sorted(by_topic.values(), key=lambda mark: mark.position)
