"""Storing and reading the bulk bytes that events name."""

import asyncio
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace
from nats.js.errors import APIError, NoStreamResponseError, NotFoundError
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_hexdigest

from bus.streams import Streams
from schemas.errors import PayloadError, RunError
from schemas.payload import Extent, Payload
from schemas.runtime.files import link_or_copy, write_atomically, writing
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses

Bytes = NDArray[np.uint8]
Part = tuple[Payload, Bytes]
"""A payload of one extent, and where its bytes go."""

INLINE_BYTES = 4096
_CHUNK_BYTES = 512 << 10
_CHUNKS_IN_FLIGHT = 16
"""A server disconnects a client with about 32 MB in flight."""
_NOT_WORTH_A_THREAD = 512 << 10
"""Handing a read to a thread and back costs more than reading this many bytes."""
_STREAM_FULL = 10077

logger = logging.getLogger("rollbus.bus")


class PayloadFiles:
    """The payloads that need no broker: those in the run directory, and inline ones. Its calls block."""

    def __init__(self, run_dir: RunDir) -> None:
        self._root = run_dir.payloads

    def path(self, payload: Payload) -> Path:
        return self._root / payload.name

    def write(self, payload: Payload, pieces: Sequence[Bytes]) -> None:
        with writing(self._root):
            write_atomically(self.path(payload), *(piece.data for piece in pieces))

    def read(self, payload: Payload, extent: int) -> Bytes:
        out = _room_for(payload, extent)
        self.read_into([(payload.part(extent), out)])
        return out

    def read_into(self, parts: Sequence[Part]) -> None:
        for payload, out in parts:
            (extent,) = payload.extents
            if payload.inline is None:
                self._read_file(payload, extent.offset, out)
            elif len(payload.inline) == len(out):
                out.data[:] = payload.inline
            _verify(payload, out, self.path(payload) if payload.inline is None else None)

    def check_size(self, payload: Payload) -> None:
        """Cheaply rule out a spilled file that is cut short, once some of it has been read."""
        if payload.inline is None and not payload.on_bus:
            with os.fdopen(self._open(payload), "rb", buffering=0) as file:
                if os.fstat(file.fileno()).st_size != payload.size:
                    raise PayloadError(f"the payload {self.path(payload)} is cut short", path=self.path(payload))

    def is_whole(self, payload: Payload) -> bool:
        try:
            for extent in range(len(payload.extents)):
                self.read(payload, extent)
        except PayloadError:
            return False
        return True

    def has(self, payload: Payload) -> bool:
        """Whether the payload is there at its full size. None of it is read."""
        try:
            self.check_size(payload)
        except (PayloadError, FileNotFoundError):
            return False
        return True

    def bring(self, payload: Payload, to: "PayloadFiles", *, portable: bool) -> Payload:
        """Give another run directory the payload, and return its name there. Unless `portable`, the two share the file."""
        if payload.inline is None and not (path := to.path(payload)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copyfile if portable else link_or_copy)(self.path(payload), path)
        return payload

    def delete_buckets(self, kind: str, *, below: int) -> None:
        for bucket in (self._root / kind).glob("[0-9]*"):
            if bucket.name.isdecimal() and int(bucket.name) < below:
                shutil.rmtree(bucket, ignore_errors=True)

    def _open(self, payload: Payload) -> int:
        path = f"{self._root}/{payload.name}"
        try:
            return os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            forget_misses(Path(path), below=self._root.parent)
            return os.open(path, os.O_RDONLY)

    def _read_file(self, payload: Payload, offset: int, out: Bytes) -> None:
        try:
            descriptor = self._open(payload)
            try:
                done = 0
                while done < len(out):
                    count = os.preadv(descriptor, [out[done:].data], offset + done)
                    if not count:
                        raise PayloadError(f"the payload {self.path(payload)} is cut short", path=self.path(payload))
                    done += count
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise PayloadError(f"the payload {self.path(payload)} is missing", path=self.path(payload)) from None
        except OSError as error:  # The bytes may well be there, so nothing may be dropped for this.
            raise RunError(f"cannot read {self.path(payload)}: {error.strerror}") from None


class PayloadStore:
    def __init__(self, streams: Streams, run_dir: RunDir) -> None:
        self.files = PayloadFiles(run_dir)
        self._streams = streams
        self._connection = streams.connection
        self._window = asyncio.Semaphore(_CHUNKS_IN_FLIGHT)
        self._told_full = False

    async def put(self, bucket: str, extents: Sequence[Sequence[NDArray[Any]]]) -> Payload:
        """Store the arrays of each extent one after another. Once this returns, an event may name the payload."""
        pieces = [[array.ravel().view(np.uint8) for array in arrays] for arrays in extents]
        flat = [piece for extent in pieces for piece in extent]
        size = sum(map(len, flat))
        if size > self._connection.config.spill_bytes:
            return await asyncio.to_thread(self._spill, bucket, pieces)
        payload = _describe(bucket, pieces)
        if size <= INLINE_BYTES:
            return replace(payload, inline=b"".join(piece.data for piece in flat))
        if await self._put_chunks(payload, pieces):
            return replace(payload, on_bus=True)
        # Waiting for room could last for ever, since room is made only behind a checkpoint.
        if not self._told_full:
            logger.warning("the broker's payload stream is full (bus.max_bytes); payloads go to the run directory")
            self._told_full = True
        return await asyncio.to_thread(self._spill, bucket, pieces)

    async def read(self, payload: Payload, extent: int) -> Bytes:
        out = _room_for(payload, extent)
        await self.read_into([(payload.part(extent), out)])
        return out

    async def read_into(self, parts: Sequence[Part]) -> None:
        """Fill each destination and check it. Raises `PayloadError`."""
        self.files.read_into([part for part in parts if part[0].inline is not None])
        stored = [part for part in parts if part[0].inline is None]
        in_files = [part for part in stored if not part[0].on_bus]
        if on_bus := [part for part in stored if part[0].on_bus]:
            found = await asyncio.gather(*(self._get_chunks(*part) for part in on_bus))
            # The broker's copy is trimmed only after the recorder has made a file of it.
            in_files += [part for part, there in zip(on_bus, found, strict=True) if not there]
        if len(in_files) == 1 and len(in_files[0][1]) <= _NOT_WORTH_A_THREAD:
            self.files.read_into(in_files)
        elif in_files:
            await asyncio.to_thread(self.files.read_into, in_files)

    async def purge_buckets(self, kind: str, *, below: int) -> None:
        """Delete from the broker, oldest first. A bucket stored later than one that stays goes in a later call."""
        while (bucket := await self._oldest_bucket(kind)).isdecimal() and int(bucket) < below:
            await self._streams.purge(self._streams.data, f"data.{kind}.{bucket}.>")

    async def _oldest_bucket(self, kind: str) -> str:
        js, stream, prefix = self._connection.js, self._streams.data, f"{self._streams.prefix}.data.{kind}."
        try:
            chunk = await self._connection.call(
                "trim the broker's store", lambda: js.get_msg(stream, seq=1, subject=f"{prefix}*.>", next=True)
            )
        except NotFoundError:
            return ""
        return (chunk.subject or "").removeprefix(prefix).partition(".")[0]

    def _spill(self, bucket: str, pieces: list[list[Bytes]]) -> Payload:
        payload = _describe(bucket, pieces)
        self.files.write(payload, [piece for extent in pieces for piece in extent])
        return payload

    def _subject(self, payload: Payload, offset: int) -> str:
        return f"{self._streams.prefix}.data.{payload.name.replace('/', '.')}.{offset}"

    async def _put_chunks(self, payload: Payload, pieces: list[list[Bytes]]) -> bool:
        async def put(offset: int, slices: list[memoryview]) -> bool:
            async def send() -> bool:
                try:
                    await self._connection.js.publish(self._subject(payload, offset), b"".join(slices))
                except NoStreamResponseError:
                    await self._streams.last_sequence()
                    raise TimeoutError("the payload stream has no leader") from None
                except APIError as error:
                    if error.err_code != _STREAM_FULL:
                        raise
                    return False
                return True

            async with self._window:
                return await self._connection.call("store a payload", send)

        chunks = [
            put(extent.offset + index * _CHUNK_BYTES, slices)
            for extent, arrays in zip(payload.extents, pieces, strict=True)
            for index, slices in enumerate(_chunks(arrays))
        ]
        return all(await asyncio.gather(*chunks))

    async def _get_chunks(self, payload: Payload, out: Bytes) -> bool:
        js, stream = self._connection.js, self._streams.data

        async def get(start: int) -> bool:
            subject = self._subject(payload, payload.extents[0].offset + start)

            async def fetch() -> bytes | None:
                # A direct get is far cheaper, but a replica that is behind may answer it. The leader has the last word.
                for direct in True, False:
                    try:
                        return (await js.get_msg(stream, subject=subject, direct=direct)).data
                    except NotFoundError:
                        continue
                return None

            async with self._window:
                data = await self._connection.call("read a payload", fetch)
            if data is None or len(data) != min(_CHUNK_BYTES, len(out) - start):
                return False
            out.data[start : start + len(data)] = data
            return True

        if not all(await asyncio.gather(*map(get, range(0, len(out), _CHUNK_BYTES)))):
            return False
        _verify(payload, out)
        return True


def _room_for(payload: Payload, extent: int) -> Bytes:
    size = payload.extents[extent].size
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise PayloadError(f"the payload {payload.name} claims {size} bytes, more than fit in memory") from None


def _describe(bucket: str, pieces: list[list[Bytes]]) -> Payload:
    extents, offset = [], 0
    for arrays in pieces:
        checksum = xxh3_64()
        for array in arrays:
            checksum.update(array.data)
        extents.append(Extent(offset, sum(map(len, arrays)), checksum.intdigest()))
        offset += extents[-1].size
    name = xxh3_128_hexdigest(b"".join(b"%d:%d," % (extent.size, extent.checksum) for extent in extents))
    return Payload(name=f"{bucket}/{name}", extents=extents)


def _chunks(arrays: list[Bytes]) -> Iterator[list[memoryview]]:
    """The slices that make up each chunk of the arrays' concatenation."""
    slices: list[memoryview] = []
    room = _CHUNK_BYTES
    for array in arrays:
        rest = array.data
        while len(rest) >= room:
            yield [*slices, rest[:room]]
            rest, slices, room = rest[room:], [], _CHUNK_BYTES
        if rest:
            slices.append(rest)
            room -= len(rest)
    if slices:
        yield slices


def _verify(payload: Payload, data: Bytes, path: Path | None = None) -> None:
    (extent,) = payload.extents
    if xxh3_64_intdigest(data.data) != extent.checksum:
        problem = f"the payload {payload.name} is damaged in the {extent.size} bytes from {extent.offset}"
        raise PayloadError(problem, path=path)
