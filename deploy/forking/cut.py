"""The start of a fork's recording: the parent's segments, cut off where the fork's step was committed.

The segments are shared whole. The fork's first header abandons the rest of the last one, however that may grow. What the
trainer reported of the steps through the fork's came later, so the fork's first segment has a copy of those events.
"""

from collections.abc import Callable
from dataclasses import dataclass

from bus.recording.index import Index, Mark, Progress
from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING, Record, Segments, position_of, segment_and_offset
from bus.recording.writer import RecordingWriter
from schemas.events import (
    CheckpointSaved,
    DropsCommitted,
    Evaluated,
    Rewound,
    RunConfigured,
    StepTrained,
    WeightsPublished,
)
from schemas.runtime.files import link_or_copy
from schemas.runtime.run_dir import RunDir


@dataclass(frozen=True)
class Cut:
    parent: Recording
    step: int
    end: int
    """The position after the last record that the fork shares."""
    opened: int
    """How many groups had been opened by then, as far as the packers knew."""
    is_parents_start: bool
    """Whether the parent's own training begins after `step`: that is 0, or the step at which the parent was forked."""

    @property
    def settings_step(self) -> int:
        """The step whose settings the fork inherits."""
        return self.step + 1 if self.is_parents_start else self.step

    def marks(self, topic: str) -> list[Mark]:
        """The marks of the shared records of one topic."""
        return [mark for mark in self.parent.index.marks(topic) if mark.position < self.end]


def find_cut(parent: Recording, step: int) -> Cut:
    if not step:
        return Cut(parent, 0, BEGINNING, 0, is_parents_start=True)
    rewinds = [mark for mark in parent.index.marks(Rewound.topic) if mark.step == step]
    if any(parent.event(mark, Rewound).parent for mark in rewinds):
        # The parent's own lineage stays, up to the totals that follow its rewind.
        records = parent.history(rewinds[-1].position)
        last = next(position for position, record in records if isinstance(record.event, DropsCommitted))
        opened = parent.event(rewinds[-1], Rewound).first_group
        return Cut(parent, step, parent.segments.stretch_at(last)[1], opened, is_parents_start=True)
    manifest = parent.manifests()[step]
    parent.record(manifest)  # It raises if that is damaged.
    opened = parent.index.progress.opened if manifest.opened is None else manifest.opened
    return Cut(parent, step, parent.segments.stretch_at(manifest.position)[1], opened, is_parents_start=False)


def write_cut(cut: Cut, fork: RunDir, checkpoint_step: int, warn: Callable[[str], None]) -> None:
    """Give `fork` the recording through the cut. Of the parent's checkpoints, those after `checkpoint_step` are left out."""
    parent, segments = cut.parent, Segments(fork)
    fork.recording.mkdir()
    shared = segment_and_offset(cut.end)[0] if cut.step else 0
    for number in range(1, shared + 1):
        link_or_copy(parent.segments.path(number), segments.path(number))
    # Some of these stand in the headers of segments that are not shared.
    abandoned = [(start, min(stop, cut.end)) for start, stop in parent.index.abandoned if start < cut.end]
    unusable = [mark for mark in cut.marks(CheckpointSaved.topic) if mark.step > checkpoint_step]
    abandoned += [parent.segments.stretch_at(mark.position) for mark in unusable]
    if shared:
        abandoned.append((cut.end, position_of(shared + 1)))
    later = [
        Record(record.time, record.event) for _, record in parent.readable(_reported_later(cut, checkpoint_step), warn)
    ]
    recording = Recording(fork)
    recording.index = _index_through(cut)
    RecordingWriter(recording).begin_segment("", 0, abandoned, later).sync()


def _reported_later(cut: Cut, checkpoint_step: int) -> list[Mark]:
    """The events after the cut that are about the steps before it, and the configs that those were trained with."""
    index = cut.parent.index
    trained = [mark for mark in index.marks(StepTrained.topic) if mark.step <= cut.step]
    configs = [mark for mark in index.marks(RunConfigured.topic) if trained and mark.position < trained[-1].position]
    saved = [mark for mark in index.marks(CheckpointSaved.topic) if mark.step <= checkpoint_step]
    # At step 0 the fork publishes the model itself, since it may serve that in another form.
    topics = (Evaluated.topic, WeightsPublished.topic) if cut.step else (Evaluated.topic,)
    results = [mark for mark in index.marks(*topics) if mark.step <= cut.step]
    marks = [mark for mark in (*trained, *configs, *saved, *results) if mark.position >= cut.end]
    return sorted(marks, key=lambda mark: mark.position)


def _index_through(cut: Cut) -> Index:
    """The index of the shared records, made from the parent's so that none of them is read."""
    index = Index()
    index.all_marks = [mark for mark in cut.parent.index.all_marks if mark.position < cut.end]
    # The marks up to the fork's rewind then claim nothing about which groups were opened. The epoch begins here, so
    # that the fork's recorder does not act on damage that was reported to the parent's.
    index.progress = Progress(end=cut.end, epoch_begins=cut.end, manifests_until_sure=2)
    return index
