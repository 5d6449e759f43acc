"""Payloads in the run directory's files.

Many payloads share a file, and each has a range of it that is written once. Three rules keep that safe:

- A file has a random name, and only the process that chose the name hands out its ranges. So a restarted process, or
  one in a copy of the run directory, begins new files and never writes through a hard link into another run's.
- One process writes a file. Spilled payloads are written by their sender. Payloads on the broker get ranges of
  another file, which only the recorder writes, so their events already say where the recorder's copy will be.
- Files are deleted whole, and never cut or moved.
"""

import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from cachetools import LRUCache
from msgspec.structs import replace

from bus.payload_extents import Bytes, Part, describe_extents, room_for, verify_extent
from schemas.errors import PayloadError, RunError
from schemas.payload import Payload
from schemas.runtime.files import sync, writing
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_contents, forget_misses

_BUCKETS_IN_USE = 64


class FileRanges:
    """Hands out ranges of new files, one file for each bucket. It touches no file, and is for one thread."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._next: LRUCache[str, tuple[str, int]] = LRUCache(_BUCKETS_IN_USE)
        """By bucket, its file's name and the offset of the next range."""

    def reserve(self, bucket: str, size: int) -> tuple[str, int]:
        """Return the file's name and the range's offset. A range that is never written stays a hole."""
        name, offset = self._next.get(bucket) or (f"{bucket}/{secrets.token_hex(16)}", 0)
        self._next[bucket] = name, offset + size + -size % self._alignment
        return name, offset


class PayloadFiles:
    """The payloads that need no broker: those in the run directory, and inline ones. Its calls block."""

    def __init__(self, run_dir: RunDir) -> None:
        self._root = run_dir.payloads
        self._brought = FileRanges(alignment=1)
        self._write_lock = threading.Lock()
        """The kernel lets one thread at a time write to a file. Waiting there spins, and waiting here sleeps."""

    def path(self, payload: Payload) -> Path:
        """The payload's file, which may hold other payloads too."""
        return self._root / payload.name

    def write(self, name: str, offset: int, pieces: list[list[Bytes]]) -> Payload:
        """Write the arrays of each extent from `offset` on, and describe them."""
        payload = Payload(name=name, extents=describe_extents(pieces, offset))
        self._write_ranges(name, [(offset, [piece for extent in pieces for piece in extent])])
        return payload

    def write_parts(self, parts: Sequence[Part]) -> None:
        """Write each part's bytes where the part says that they are. Writing them again does no harm."""
        for name, of_file in _by_file(parts).items():
            self._write_ranges(name, [(payload.extents[0].offset, [data]) for payload, data in of_file])

    def sync(self, name: str, *, with_directories: bool) -> bool:
        """Flush the file of this name to the disk. False if there is no such file."""
        with writing(self._root):
            try:
                descriptor = self._open(name)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
                if with_directories:
                    sync(*(self._root / name).parents[:3])
            except FileNotFoundError:
                return False
        return True

    def read(self, payload: Payload, extent: int) -> Bytes:
        out = room_for(payload, extent)
        self.read_into([(payload.part(extent), out)])
        return out

    def read_into(self, parts: Sequence[Part]) -> None:
        """Fill each destination and check it. Raises `PayloadError`."""
        for payload, out in parts:
            if payload.inline is not None:
                if len(payload.inline) == len(out):
                    out.data[:] = payload.inline
                verify_extent(payload, out)
        for name, of_file in _by_file(part for part in parts if part[0].inline is None).items():
            try:
                self._read_file(name, of_file)
            except PayloadError:
                # This node may have cached the range while another node had yet to write it.
                forget_contents(self._root / name)
                self._read_file(name, of_file)

    def check_size(self, payload: Payload) -> None:
        """Cheaply rule out a spilled payload whose file is missing or ends before the payload does."""
        if payload.inline is None and not payload.on_bus:
            end = max((extent.offset + extent.size for extent in payload.extents), default=0)
            with self._reading(payload.name) as descriptor:
                if os.fstat(descriptor).st_size < end:
                    raise self._error(payload.name, "is cut short")

    def is_whole(self, payload: Payload) -> bool:
        try:
            self._read_whole(payload)
        except PayloadError:
            return False
        return True

    def has(self, payload: Payload) -> bool:
        """Whether the payload's file is there and long enough. None of it is read."""
        try:
            self.check_size(payload)
        except PayloadError:
            return False
        return True

    def bring(self, payload: Payload, to: "PayloadFiles", *, portable: bool) -> Payload:
        """Give another run directory a recorded payload, and return it as that directory's events must name it.

        The two directories share the payload's file. If `portable`, or if there can be no hard link, the payload's own
        bytes are copied instead, which raises `PayloadError` unless they are whole. Use one `to` for all payloads, so
        that the copies share files. Nothing is synced.
        """
        if payload.inline is not None:
            return payload
        payload = replace(payload, on_bus=False)
        if not portable and (to.has(payload) or self._link(payload, to)):
            return payload
        pieces = [[data] for data in self._read_whole(payload)]
        name, offset = to._brought.reserve(payload.name.rpartition("/")[0], payload.size)
        return to.write(name, offset, pieces)

    def delete_buckets(self, kind: str, *, below: int) -> None:
        for bucket in (self._root / kind).glob("[0-9]*"):
            if bucket.name.isdecimal() and int(bucket.name) < below:
                shutil.rmtree(bucket, ignore_errors=True)

    def _link(self, payload: Payload, to: "PayloadFiles") -> bool:
        with suppress(OSError):  # Another file system, one without links, or a missing file.
            to.path(payload).parent.mkdir(parents=True, exist_ok=True)
            os.link(self.path(payload), to.path(payload))
            return True
        return False

    def _write_ranges(self, name: str, ranges: Sequence[tuple[int, Sequence[Bytes]]]) -> None:
        """Write each range's pieces at its offset. The file is then closed, which makes NFS show them to other nodes."""
        path = self._root / name
        with writing(self._root):
            try:
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            except FileNotFoundError:
                forget_misses(path, below=self._root.parent)
                path.parent.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            with os.fdopen(descriptor, "wb", buffering=128 << 10) as file, self._write_lock:
                for offset, pieces in ranges:
                    if any(map(len, pieces)):
                        if offset != file.tell():  # A seek empties the buffer.
                            file.seek(offset)
                        file.writelines(piece.data for piece in pieces)

    def _read_whole(self, payload: Payload) -> list[Bytes]:
        parts = [(payload.part(extent), room_for(payload, extent)) for extent in range(len(payload.extents))]
        self.read_into(parts)
        return [data for _, data in parts]

    def _read_file(self, name: str, parts: Sequence[Part]) -> None:
        path = self._root / name
        with self._reading(name) as descriptor:
            for payload, out in parts:
                (extent,) = payload.extents
                done = 0
                while done < len(out):
                    count = os.preadv(descriptor, [out[done:].data], extent.offset + done)
                    if not count:
                        raise self._error(name, "is cut short")
                    done += count
                verify_extent(payload, out, path)

    @contextmanager
    def _reading(self, name: str) -> Iterator[int]:
        """Open a file afresh, which is when NFS looks for what other nodes have added."""
        try:
            descriptor = self._open(name)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self._error(name, "is missing") from None
        except OSError as error:  # The bytes may well be there, so nothing may be dropped for this.
            raise RunError(f"cannot read {self._root / name}: {error.strerror}") from None

    def _open(self, name: str) -> int:
        path = f"{self._root}/{name}"
        try:
            return os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            forget_misses(Path(path), below=self._root.parent)
            return os.open(path, os.O_RDONLY)

    def _error(self, name: str, problem: str) -> PayloadError:
        return PayloadError(f"the payload {self._root / name} {problem}", path=self._root / name)


def _by_file(parts: Iterable[Part]) -> dict[str, list[Part]]:
    files: dict[str, list[Part]] = {}
    for part in parts:
        files.setdefault(part[0].name, []).append(part)
    return files
