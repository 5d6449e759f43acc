"""The recording's files: every event of a run, append-only.

They are `recording/000001.log` and so on, with a new segment for each filling of the broker, change of format or torn
tail. A segment is `MAGIC`, a frame that holds its `Header`, and a frame for each `Record`. Nothing is ever cut off or
written over: a later header says which records no longer count.

A record's *position* is its segment's number and its offset there, as one integer that grows along the recording.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

import msgspec

from bus.recording.frames import find_frame, read_frame
from schemas.errors import RecordingError
from schemas.events import Event
from schemas.runtime.run_dir import RunDir

MAGIC = b"rollbus recording\n"
FORMAT = 4
"""docs/reliability.md lists what each format adds."""

_OFFSET_BITS = 40
_RECORD_BEGINS = b"\x94"
"""MessagePack's array of four."""
_T = TypeVar("_T")

Position = Annotated[int, msgspec.Meta(ge=1 << _OFFSET_BITS, lt=1_000_000 << _OFFSET_BITS)]
Stretch = tuple[Position, Position]
"""The records from one position up to another, half-open."""


def position_of(segment: int, offset: int = 0) -> int:
    return segment << _OFFSET_BITS | offset


def segment_and_offset(position: int) -> tuple[int, int]:
    return divmod(position, 1 << _OFFSET_BITS)


def reach_past(stretches: list[Stretch], position: int) -> bool:
    """Whether any stretch ends after `position`. Abandoning such a one would hide records that are yet to be written."""
    return any(stop > position for _, stop in stretches)


BEGINNING = position_of(1)


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    epoch: str
    sequence: int
    """The last entry of the epoch that earlier segments have, or that the refill put on the broker."""
    abandoned: list[int] = []
    """Formats 1 and 2: the earlier records that no longer count, numbered from 1 over all segments."""
    abandoned_stretches: list[Stretch] = []
    """The earlier records that no longer count, because they or their input were lost."""
    previous_bytes: int = 0
    """The size of the segment before, which shows if that one has since lost its end. 0 in formats 1 and 2."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    time: float
    event: Event
    sequence: int = 0
    """Its place in its segment's epoch, which with `digest` tells the recorder where to go on."""
    digest: int = 0


class Damage(NamedTuple):
    """Bytes that are no record. They reach to the next record, or to the end of their segment."""

    problem: str


class Found(NamedTuple):
    start: int
    end: int
    content: Record | Damage


class Damaged(RecordingError):
    """A record that is needed cannot be read."""

    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


class _Version(msgspec.Struct):
    format: int


_records = msgspec.msgpack.Decoder(Record)


class Segments:
    """Reads the files as they are, abandoned records and all. It is safe while the recorder writes."""

    def __init__(self, run_dir: RunDir) -> None:
        self._directory = run_dir.recording

    def path(self, segment: int) -> Path:
        return self._directory / f"{segment:06}.log"

    def last(self) -> int:
        """The number of the last segment, or 0."""
        return max((int(path.stem) for path in self._directory.glob(f"{'[0-9]' * 6}.log")), default=0)

    def end(self) -> int:
        """The position after the last byte."""
        if not (last := self.last()):
            return BEGINNING
        with _reading(self.path(last)):
            return position_of(last, self.path(last).stat().st_size)

    def header(self, segment: int) -> Header:
        path = self.path(segment)
        with _reading(path), path.open("rb") as file:
            if file.read(len(MAGIC)) != MAGIC:
                raise RecordingError(f"{path} is not a rollbus recording")
            body = read_frame(file)
        version = decode_or_none(body, _Version)
        if version and version.format > FORMAT:
            raise RecordingError(
                f"{path} has format {version.format}, and this rollbus reads up to {FORMAT}; upgrade it"
            )
        header = decode_or_none(body, Header)
        if header is None or reach_past(header.abandoned_stretches, position_of(segment)):
            raise RecordingError(f"{path} is damaged in its header")
        return header

    def stretch_at(self, position: int) -> Stretch:
        """The stretch that the one record at `position` takes."""
        return position, next((found.end for found in self.scan(position, position + 1)), position)

    def scan(self, start: int, stop: int) -> Iterator[Found]:
        """Yield the records, and the damage between them, that begin from `start` and before `stop`."""
        first, offset = segment_and_offset(start)
        for segment in range(first, segment_and_offset(stop - 1)[0] + 1):
            path, begins = self.path(segment), position_of(segment, offset)
            if path.exists():
                yield from self._scan_segment(begins, stop)
            else:
                yield Found(begins, position_of(segment + 1), Damage(f"{path} is missing"))
            offset = 0

    def _scan_segment(self, start: int, stop: int) -> Iterator[Found]:
        segment = segment_and_offset(start)[0]
        path, following, reached = self.path(segment), position_of(segment + 1), start
        with _reading(path), path.open("rb") as file:
            for found in _scan_file(file, path, start, stop):
                reached = found.end
                yield found
            size = os.fstat(file.fileno()).st_size
        if reached < min(stop, following) and size < max(self._written_bytes(segment), segment_and_offset(start)[1]):
            yield Found(reached, following, Damage(f"{path} has lost its end"))

    def _written_bytes(self, segment: int) -> int:
        """How long a segment is known to have been."""
        with suppress(RecordingError):  # The last segment has none after it.
            return max(self.header(segment + 1).previous_bytes, len(MAGIC))
        return 0


def decode_or_none(body: bytes | None, kind: type[_T]) -> _T | None:
    try:
        return None if body is None else msgspec.msgpack.decode(body, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError, MemoryError):
        return None


def _scan_file(file: BinaryIO, path: Path, start: int, stop: int) -> Iterator[Found]:
    segment, offset = segment_and_offset(start)
    base = position_of(segment)
    if offset == 0:  # Whoever needs the header reads it, so damage to it hides no record.
        file.seek(len(MAGIC))
        if read_frame(file) is None:
            file.seek(find_frame(file, len(MAGIC), _RECORD_BEGINS) or len(MAGIC))
        offset = file.tell()
    file.seek(offset)
    while base + offset < stop:
        if (body := read_frame(file)) is not None:
            end = file.tell()
            yield Found(base + offset, base + end, _decode_record(body, path, offset))
        elif file.tell() == offset:
            return
        else:
            damage = Damage(f"{path} is damaged in the record at byte {offset}")
            if (following := find_frame(file, offset, _RECORD_BEGINS)) is None:
                yield Found(base + offset, position_of(segment + 1), damage)
                return
            yield Found(base + offset, base + following, damage)
            end = file.seek(following)
        offset = end


def _decode_record(body: bytes, path: Path, offset: int) -> Record | Damage:
    try:
        return _records.decode(body)
    except Exception as error:  # Also what a field's own checks raise, and a length that no memory holds.
        return Damage(f"{path}: the record at byte {offset} is of an unknown kind: {error}")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Report a file that cannot be read. That is no `Damage`: its bytes may well be there, so nothing is given up."""
    try:
        yield
    except FileNotFoundError:
        raise RecordingError(f"{path} is missing") from None
    except OSError as error:
        raise RecordingError(f"cannot read {path}: {error.strerror}") from None
