"""Storing and reading the bulk bytes that events name: in the event itself, on the broker, or in the run directory."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from bus.payload_chunks import PayloadChunks
from bus.payload_extents import Bytes, Part, describe_extents, room_for, verify_extent
from bus.payload_files import FileRanges, PayloadFiles
from bus.streams import Streams
from schemas.payload import Payload
from schemas.runtime.run_dir import RunDir

INLINE_BYTES = 4096
_BLOCK_BYTES = 4096
"""Payloads share no block of a file, so a write that a power cut tears cannot reach an earlier payload."""

logger = logging.getLogger("rollbus.bus")


class PayloadStore:
    """Payloads wherever they are. Files are touched only in threads, so a stalled disk does not stop the event loop."""

    def __init__(self, streams: Streams, run_dir: RunDir) -> None:
        self.files = PayloadFiles(run_dir)
        self._chunks = PayloadChunks(streams)
        self._spill_bytes = streams.connection.config.spill_bytes
        self._spilled = FileRanges(_BLOCK_BYTES)
        self._on_bus = FileRanges(_BLOCK_BYTES)
        self._told_full = False

    async def put(self, bucket: str, extents: Sequence[Sequence[NDArray[Any]]]) -> Payload:
        """Store the arrays of each extent one after another. Once this returns, an event may name the payload."""
        pieces = [[array.ravel().view(np.uint8) for array in arrays] for arrays in extents]
        size = sum(len(piece) for extent in pieces for piece in extent)
        if size <= self._spill_bytes:
            if size <= INLINE_BYTES:
                return _inline(bucket, pieces)
            name, offset = self._on_bus.reserve(bucket, size)
            payload = Payload(name=name, extents=describe_extents(pieces, offset), on_bus=True)
            if await self._chunks.put(payload, pieces):
                return payload
            # Waiting for room could last for ever, since room is made only behind a checkpoint.
            if not self._told_full:
                logger.warning("the broker's payload stream is full (bus.max_bytes); payloads go to the run directory")
                self._told_full = True
        name, offset = self._spilled.reserve(bucket, size)
        return await asyncio.to_thread(self.files.write, name, offset, pieces)

    async def read(self, payload: Payload, extent: int) -> Bytes:
        """Read one extent. A spilled payload's file must be long enough for the other extents too."""
        if payload.inline is None and not payload.on_bus:
            return await asyncio.to_thread(self._read_spilled, payload, extent)
        out = room_for(payload, extent)
        await self.read_into([(payload.part(extent), out)])
        return out

    async def read_into(self, parts: Sequence[Part]) -> None:
        """Fill each destination and check it. Raises `PayloadError`."""
        self.files.read_into([part for part in parts if part[0].inline is not None])
        stored = [part for part in parts if part[0].inline is None]
        in_files = [part for part in stored if not part[0].on_bus]
        if on_bus := [part for part in stored if part[0].on_bus]:
            found = await asyncio.gather(*(self._chunks.get(*part) for part in on_bus))
            for part, there in zip(on_bus, found, strict=True):
                if there:
                    verify_extent(*part)
                else:  # The broker's copy is trimmed only after the recorder has written it to its file.
                    in_files.append(part)
        if in_files:
            await asyncio.to_thread(self.files.read_into, in_files)

    async def purge_buckets(self, kind: str, *, below: int) -> None:
        """Delete from the broker."""
        await self._chunks.purge_buckets(kind, below=below)

    def _read_spilled(self, payload: Payload, extent: int) -> Bytes:
        self.files.check_size(payload)
        return self.files.read(payload, extent)


def _inline(bucket: str, pieces: list[list[Bytes]]) -> Payload:
    """An inline payload has no file, and is named after its checksums."""
    extents = describe_extents(pieces, 0)
    name = xxh3_128_hexdigest(b"".join(b"%d:%d," % (extent.size, extent.checksum) for extent in extents))
    data = b"".join(piece.data for extent in pieces for piece in extent)
    return Payload(name=f"{bucket}/{name}", extents=extents, inline=data)
