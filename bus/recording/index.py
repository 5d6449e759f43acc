"""The recording's index, with which a reader starts near what it wants.

It has a `Mark` for each event that is not about single groups, which makes a handful a step. The recorder saves it in
`recording/index`, as far as the recording is synced. Readers take that file up to its first fault and index the rest of
the recording in memory, so the file may be damaged or deleted at no cost but time.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Literal

import msgspec
from msgspec.structs import replace

from bus.recording.frames import read_frame
from bus.recording.segments import (
    BEGINNING,
    FORMAT,
    Damage,
    Found,
    Header,
    Position,
    Record,
    Segments,
    Stretch,
    decode_or_none,
    position_of,
    reach_past,
    segment_and_offset,
)
from schemas.errors import RecordingError
from schemas.events import (
    CheckpointSaved,
    DropsCommitted,
    Evaluated,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    Rewound,
    RunFinished,
    StepCommitted,
    StepTrained,
    WeightsPublished,
)
from schemas.runtime.run_dir import RunDir

MAGIC = b"rollbus index 1\n"
DAMAGE = "(damage)"
"""The topic of a mark that stands where records cannot be read."""


class Mark(msgspec.Struct, frozen=True, array_like=True, gc=False):
    position: Position
    topic: str
    """The topic of its event. Among the decisions, only manifests are marked."""
    opened: int | None
    """No group from this one on was opened before the mark. None if damage hides that."""
    step: int = 0
    first_pending: int = 0
    """Of a manifest: every group before this one was trained or dropped by then."""
    name: str = ""
    """The label of weights, the path of a checkpoint, or the problem of damage."""


class Progress(msgspec.Struct, kw_only=True):
    """What the index knows at its end, from which it goes on without reading anything earlier."""

    end: Position = BEGINNING
    format: int = 0
    epoch: str = ""
    epoch_begins: Position = BEGINNING
    sequence: int = 0
    """Of the last entry of `epoch` that is recorded."""
    digest: int | None = None
    """Of that entry, if the last segment has it."""
    opened: int = 0
    manifests_until_sure: Literal[0, 1, 2] = 0
    """After damage, how many manifests must follow before `opened` can be trusted again.

    The damaged records may have opened groups. The packer of the second manifest had read them, so its totals count those.
    """


class SavedPart(msgspec.Struct, kw_only=True):
    """One frame of the index's file."""

    start: Position
    marks: list[Mark]
    abandoned: list[Stretch]
    progress: Progress


class Index:
    def __init__(self) -> None:
        self.progress = Progress()
        self.all_marks: list[Mark] = []
        """In order, those of abandoned records too."""
        self.abandoned: list[Stretch] = []
        """In order, and apart from each other."""
        self.saved_end = BEGINNING
        """The index's file reaches this far, so the recording and its payloads were synced this far."""
        self.saved_bytes = 0
        """The size of the good part of that file."""
        self.lost_tail: str | None = None
        """Why the history ends before the last record that was written, unless that one is merely torn."""
        self.lost_checkpoints: set[int] = set()
        """The steps of the checkpoints that the index's file has, beyond the end of the recording."""

    @classmethod
    def load(cls, run_dir: RunDir) -> "Index":
        """Index the whole recording. It ends at any damage that no sync is known to have followed, as after a power cut."""
        index, segments = cls(), Segments(run_dir)
        parts = list(_read_parts(run_dir))
        end = segments.end()  # After the parts, so that a live recorder cannot put them ahead of it.
        for part, size in parts:
            if part.progress.end > end:
                cut_short = segments.path(segment_and_offset(part.progress.end)[0])
                index.lost_tail = index.lost_tail or f"{cut_short} has lost its end"
                index.lost_checkpoints |= {
                    mark.step for mark in part.marks if mark.topic == CheckpointSaved.topic and mark.position >= end
                }
                continue
            index.all_marks += part.marks
            index.abandon(part.abandoned)
            index.progress, index.saved_end, index.saved_bytes = part.progress, part.progress.end, size
        index._catch_up(segments, end)
        return index

    def marks(self, *topics: str) -> list[Mark]:
        """The marks of these topics that count, in order."""
        return [mark for mark in self.all_marks if mark.topic in topics and self.counts(mark.position)]

    def counts(self, position: int) -> bool:
        following = bisect_right(self.abandoned, position, key=lambda stretch: stretch[0])
        return following == 0 or position >= self.abandoned[following - 1][1]

    def surviving(self, start: int, stop: int) -> Iterator[Stretch]:
        """Cut what was abandoned out of the stretch from `start` to `stop`."""
        first = bisect_right(self.abandoned, start, key=lambda stretch: stretch[1])
        for begins, ends in islice(self.abandoned, first, None):
            if begins >= stop:
                break
            if start < begins:
                yield start, begins
            start = ends
        if start < stop:
            yield start, stop

    def before_opening(self, group: int, *, latest: int) -> int:
        """A position up to `latest`, close before `group` was opened. All later groups were opened after it too."""
        for number in reversed(range(bisect_right(self.all_marks, latest, key=lambda mark: mark.position))):
            mark = self.all_marks[number]
            if mark.opened is not None and mark.opened <= group:
                return mark.position
        return BEGINNING

    def marks_from(self, position: int) -> list[Mark]:
        return self.all_marks[bisect_left(self.all_marks, position, key=lambda mark: mark.position) :]

    def abandon(self, stretches: Iterable[Stretch]) -> None:
        if not (added := [(start, stop) for start, stop in stretches if start < stop]):
            return
        merged: list[Stretch] = []
        for start, stop in sorted([*self.abandoned, *added]):
            if merged and start <= merged[-1][1]:
                merged[-1] = merged[-1][0], max(merged[-1][1], stop)
            else:
                merged.append((start, stop))
        self.abandoned = merged

    def add_header(self, segment: int, header: Header) -> None:
        progress = self.progress
        if header.epoch != progress.epoch:
            progress.epoch, progress.epoch_begins = header.epoch, position_of(segment)
        progress.format, progress.sequence, progress.digest = header.format, header.sequence, None

    def add(self, found: Found) -> None:
        """Index what follows the last thing that was added."""
        progress = self.progress
        progress.end = found.end
        if isinstance(found.content, Damage):
            if self.counts(found.start):
                self._mark(found.start, DAMAGE, name=found.content.problem)
                progress.manifests_until_sure = 2
            return
        progress.sequence, progress.digest = found.content.sequence, found.content.digest
        match event := found.content.event:
            case GroupFinished() | GroupDropped() | DropsCommitted():
                pass
            case GroupsOpened():
                progress.opened = max(progress.opened, max(event.groups, default=-1) + 1)
            case StepCommitted():
                progress.opened = max(progress.opened, event.totals.opened)
                self._mark(found.start, event.topic, event.step, first_pending=event.totals.first_pending)
                progress.manifests_until_sure = 1 if progress.manifests_until_sure == 2 else 0
            case WeightsPublished():
                self._mark(found.start, event.topic, event.step, name=event.label)
            case CheckpointSaved():
                self._mark(found.start, event.topic, event.step, name=event.path)
            case Rewound():
                # In a fork, the parent's later groups have no part in the history, and their ids are used again.
                progress.opened, progress.manifests_until_sure = event.first_group, 0
                self._mark(found.start, event.topic, event.step)
            case StepTrained() | Evaluated() | RunFinished():
                self._mark(found.start, event.topic, event.step)
            case _:
                self._mark(found.start, event.topic)

    def _mark(self, position: int, topic: str, step: int = 0, *, first_pending: int = 0, name: str = "") -> None:
        opened = None if self.progress.manifests_until_sure else self.progress.opened
        self.all_marks.append(Mark(position, topic, opened, step, first_pending, name))

    def _catch_up(self, segments: Segments, end: int) -> None:
        first, offset = segment_and_offset(self.progress.end)
        last = segment_and_offset(end)[0] if end > BEGINNING or segments.last() else 0
        headers = {number: segments.header(number) for number in range(first + 1 if offset else first, last + 1)}
        for header in headers.values():
            self.abandon([*header.abandoned_stretches, *_numbered_records(segments, header.abandoned, end)])
        for segment in range(first, last + 1):
            if segment in headers:
                self.add_header(segment, headers[segment])
                self.progress.end = position_of(segment)
            if segment < last:
                for found in segments.scan(self.progress.end, position_of(segment + 1)):
                    self.add(found)
            else:
                self._add_last_segment(segments, end)

    def _add_last_segment(self, segments: Segments, end: int) -> None:
        """Add the rest of the last segment, without the tail that begins at damage which may never have been synced."""
        before_damage: Progress | None = None
        damage: Damage | None = None
        is_empty = True
        for found in segments.scan(self.progress.end, end):
            is_empty = False
            if isinstance(found.content, Damage) and before_damage is None:
                before_damage = replace(self.progress, end=found.start)
                damage = found.content if found.end < end else None  # With no record after it, it is merely torn.
            elif isinstance(found.content, Record) and follows_a_sync(found.content):
                before_damage = None
            self.add(found)
        if before_damage:
            self.progress = before_damage
            del self.all_marks[len(self.all_marks) - len(self.marks_from(before_damage.end)) :]
            self.lost_tail = damage.problem if damage else self.lost_tail
        elif is_empty:
            self.progress.end = end

    def unsaved_part(self) -> SavedPart:
        """What the index's file lacks."""
        has_a_header = segment_and_offset(self.progress.end)[0] > segment_and_offset(self.saved_end - 1)[0]
        return SavedPart(
            start=self.saved_end,
            marks=self.marks_from(self.saved_end),
            abandoned=self.abandoned if has_a_header else [],
            progress=replace(self.progress),
        )


def follows_a_sync(record: Record) -> bool:
    """Whether the recorder syncs all earlier records before it writes this one."""
    return isinstance(record.event, CheckpointSaved | RunFinished)


def _read_parts(run_dir: RunDir) -> Iterator[tuple[SavedPart, int]]:
    """Yield the file's parts up to its first fault, each with the offset at which it ends."""
    with suppress(OSError), run_dir.recording_index.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            return
        end = BEGINNING
        while (part := decode_or_none(read_frame(file), SavedPart)) and part.start == end:
            if (
                part.progress.format > FORMAT
                or part.progress.end < end
                or reach_past(part.abandoned, part.progress.end)
            ):
                return
            end = part.progress.end
            yield part, file.tell()


def _numbered_records(segments: Segments, numbers: list[int], end: int) -> Iterator[Stretch]:
    """Find the records that a header of format 1 or 2 names by counting."""
    wanted = set(numbers)
    if not wanted:
        return
    for number, found in enumerate(islice(segments.scan(BEGINNING, end), max(0, *wanted)), start=1):
        if isinstance(found.content, Damage):
            raise RecordingError(found.content.problem)
        if number in wanted:
            yield found.start, found.end
