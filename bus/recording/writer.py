"""Appending to the recording, and saving its index. A run has one writer at a time."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from bus.recording import index as index_file
from bus.recording import segments
from bus.recording.frames import frame
from bus.recording.index import follows_a_sync
from bus.recording.reader import Recording
from bus.recording.segments import Found, Header, Record, Stretch, position_of, segment_and_offset
from schemas.events import StepCommitted
from schemas.runtime.files import sync, write_atomically, writing

_UNSYNCED_BYTES = 8 << 20


class RecordingWriter:
    """Appends to `recording`, and keeps its index up to date."""

    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._index = recording.index
        # Cut off any rejected end of the index's file now, since it describes positions that new records will take.
        self._save(b"")

    @property
    def path(self) -> Path:
        """Of the segment that is appended to."""
        return self.recording.segments.path(segment_and_offset(self._index.progress.end)[0])

    @property
    def can_append(self) -> bool:
        """Whether there is a segment of this format, with a whole tail. Otherwise `begin_segment` comes first."""
        progress = self._index.progress
        return progress.format == segments.FORMAT and progress.end == self.recording.segments.end()

    @property
    def sync_is_due(self) -> bool:
        """Whether a step, or many bytes, have been appended since the last sync."""
        index = self._index
        if index.progress.end - index.saved_end > _UNSYNCED_BYTES:
            return True
        return any(mark.topic == StepCommitted.topic for mark in index.marks_from(index.saved_end))

    def begin_segment(
        self, epoch: str, sequence: int, abandoned: Iterable[Stretch] = (), records: Sequence[Record] = ()
    ) -> "RecordingWriter":
        """Begin a segment, whose header abandons these stretches and any torn tail. It appears with `records` in it."""
        files, index = self.recording.segments, self._index
        last, end = files.last(), files.end()
        stretches = list(abandoned)
        if last and index.progress.end < end:
            stretches.append((index.progress.end, position_of(last + 1)))
        header = Header(
            format=segments.FORMAT,
            epoch=epoch,
            sequence=sequence,
            abandoned_stretches=stretches,
            previous_bytes=segment_and_offset(end)[1],
        )
        path, content = files.path(last + 1), segments.MAGIC + frame(header)
        draft, frames = path.with_suffix(".new"), [frame(record) for record in records]
        with writing(path):
            if last:
                sync(files.path(last))
            write_atomically(draft, content, *frames)
            sync(draft)
            draft.rename(path)
            sync(path.parent, path.parent.parent)
        index.abandon(stretches)
        index.add_header(last + 1, header)
        index.progress.end, index.lost_tail = position_of(last + 1, len(content)), None
        for record, data in zip(records, frames, strict=True):
            index.add(Found(index.progress.end, index.progress.end + len(data), record))
        return self

    def append(self, records: Iterable[Record]) -> None:
        """Append `records`. The payloads of the earlier ones must be synced if one of them `follows_a_sync`."""
        with writing(self.path), self.path.open("ab", buffering=1 << 20) as file:
            for record in records:
                if follows_a_sync(record):
                    file.flush()
                    sync(self.path)
                start = self._index.progress.end
                self._index.add(Found(start, start + file.write(frame(record)), record))

    def sync(self) -> None:
        """Flush the records to the disk, and then save their index. Their payloads must be synced already."""
        with writing(self.path):
            sync(self.path)
        if self._index.progress.end > self._index.saved_end:
            self._save(frame(self._index.unsaved_part()))
            self._index.saved_end = self._index.progress.end

    def _save(self, part: bytes) -> None:
        """Append `part` to the good part of the index's file. It is not synced, since it can be made again."""
        path, index = self.recording.run_dir.recording_index, self._index
        if not part and not path.exists():
            return
        with writing(path), path.open("ab") as file:
            if file.tell() < index.saved_bytes:  # Somebody has deleted it.
                index.saved_bytes, index.saved_end = 0, segments.BEGINNING
                part = frame(index.unsaved_part())
            if file.tell() != index.saved_bytes:
                file.truncate(index.saved_bytes)
                sync(path)  # Or a power cut could bring back parts that describe records which are gone.
            index.saved_bytes += file.write(part if index.saved_bytes else index_file.MAGIC + part)
