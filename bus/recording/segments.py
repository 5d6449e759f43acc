"""The recording: every event of a run, in append-only files.

`recording/000001.log` and so on, with a new segment for each filling of the broker or change of format.

A segment is `MAGIC`, a frame that holds its
`Header`, and a frame for each `Record`. A frame is the body's length (u32), that length's CRC-32 (u32), the body's
XXH3 (u64), all little-endian, and the body in MessagePack.
"""

import os
import struct
import zlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from xxhash import xxh3_64_intdigest

from bus.ledger import Ledger
from schemas.errors import RecordingError
from schemas.events import Event
from schemas.runtime.files import sync, write_atomically, writing
from schemas.runtime.run_dir import RunDir

MAGIC = b"rollbus recording\n"
FORMAT = 3
"""Format 2 adds named columns, the events `RunConfigured` and `CheckpointRequested`, prefix trees and `Batching`."""
_FRAME = struct.Struct("<IIQ")


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int
    epoch: str
    sequence: int
    """The last entry that the refill put on the broker."""
    abandoned: list[int] = []
    """Earlier records, numbered from 1 over all segments, that the refill left out because their input was lost."""


class Record(msgspec.Struct, frozen=True, array_like=True):
    time: float
    event: Event
    sequence: int = 0
    """Its place in its segment's epoch, which with `digest` tells the recorder where to go on."""
    digest: int = 0


class _Version(msgspec.Struct):
    format: int


_records = msgspec.msgpack.Decoder(Record)


class Recording:
    """Reads a run's recording, and begins its segments. It is safe to read while the recorder writes."""

    def __init__(self, run_dir: RunDir) -> None:
        self._directory = run_dir.recording

    def segments(self) -> list[Path]:
        paths = sorted(self._directory.glob("[0-9]*.log"))
        for number, path in enumerate(paths, start=1):
            if path != self._segment(number):
                raise RecordingError(f"{self._segment(number)} is missing")
        return paths

    def history(self) -> Iterator[tuple[int, Record]]:
        """Yield the surviving history, each record with its number."""
        paths = self.segments()
        abandoned = {number for path in paths for number in read_header(path).abandoned}
        number = 0
        for path in paths:
            for record, _ in read_records(path, may_be_torn=path == paths[-1]):
                number += 1
                if number not in abandoned:
                    yield number, record

    def ledger(self, without: Container[int] = ()) -> Ledger:
        """The state at the end of the history, less the records of these numbers."""
        ledger = Ledger()
        for number, record in self.history():
            if number not in without:
                ledger.apply(number, record.event.subject, record.event)
        return ledger

    def reopen(self) -> "tuple[SegmentWriter, Header, Record | None] | None":
        """Open the last segment for appending, with its header and last record. A torn tail is cut off."""
        if not (paths := self.segments()):
            return None
        with paths[-1].open("rb") as file:
            header, last, end = _header(file, paths[-1]), None, file.tell()
        for last, end in read_records(paths[-1], may_be_torn=True):  # noqa: B007
            pass
        with writing(paths[-1]):
            os.truncate(paths[-1], end)
            sync(paths[-1])
        return SegmentWriter(paths[-1]), header, last

    def begin_segment(self, epoch: str, sequence: int, abandoned: Iterable[int] = ()) -> "SegmentWriter":
        path = self._segment(len(self.segments()) + 1)
        header = Header(format=FORMAT, epoch=epoch, sequence=sequence, abandoned=sorted(abandoned))
        draft = path.with_suffix(".new")
        with writing(path):
            write_atomically(draft, MAGIC, _frame(header))
            sync(draft)
            draft.rename(path)
            sync(self._directory, self._directory.parent)
        return SegmentWriter(path)

    def _segment(self, number: int) -> Path:
        return self._directory / f"{number:06}.log"


class SegmentWriter:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, records: Iterable[Record], *, durably: bool = False) -> None:
        with writing(self.path):
            with self.path.open("ab") as file:
                file.write(b"".join(map(_frame, records)))
            if durably:
                sync(self.path)


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        return _header(file, path)


def read_records(path: Path, *, may_be_torn: bool) -> Iterator[tuple[Record, int]]:
    """Yield each record of a segment, and the offset at which it ends."""
    with path.open("rb") as file:
        _header(file, path)
        while True:
            start = file.tell()
            body = _body(file, path, may_be_torn=may_be_torn)
            if body is None:
                return
            try:
                yield _records.decode(body), file.tell()
            except msgspec.DecodeError as error:
                raise RecordingError(f"{path}: the record at byte {start} is of an unknown kind: {error}") from None


def _frame(value: Any) -> bytes:
    body = msgspec.msgpack.encode(value)
    return _FRAME.pack(len(body), zlib.crc32(len(body).to_bytes(4, "little")), xxh3_64_intdigest(body)) + body


def _header(file: BinaryIO, path: Path) -> Header:
    if file.read(len(MAGIC)) != MAGIC or (body := _body(file, path, may_be_torn=False)) is None:
        raise RecordingError(f"{path} is not a rollbus recording")
    if (found := msgspec.msgpack.decode(body, type=_Version).format) > FORMAT:
        raise RecordingError(f"{path} has format {found}, and this rollbus reads up to {FORMAT}; upgrade it")
    return msgspec.msgpack.decode(body, type=Header)


def _body(file: BinaryIO, path: Path, *, may_be_torn: bool) -> bytes | None:
    """The next frame's body, or None at the end."""
    start = file.tell()
    head = file.read(_FRAME.size)
    if not head:
        return None
    cut_short = len(head) < _FRAME.size
    if not cut_short:
        length, length_check, checksum = _FRAME.unpack(head)
        if zlib.crc32(head[:4]) == length_check:
            head = file.read(length)
            if xxh3_64_intdigest(head) == checksum:
                return head
            cut_short = len(head) < length
    # A kill leaves a frame short. A power cut may instead leave zeros from inside a frame to the end of the file.
    if may_be_torn and (cut_short or (head.endswith(b"\0") and not file.read().strip(b"\0"))):
        return None
    raise RecordingError(f"{path} is damaged in the record at byte {start}")
