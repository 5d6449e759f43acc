"""A payload's extents as arrays of bytes: describing them for an event, and checking those that were read."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from schemas.errors import PayloadError
from schemas.payload import Extent, Payload

Bytes = NDArray[np.uint8]
Part = tuple[Payload, Bytes]
"""A payload of one extent, and where its bytes go."""


def describe_extents(pieces: list[list[Bytes]], offset: int) -> list[Extent]:
    """Give each list of arrays an extent with its checksum, one after another from `offset` on."""
    extents = []
    for arrays in pieces:
        checksum = xxh3_64()
        for array in arrays:
            checksum.update(array.data)
        extents.append(Extent(offset, sum(map(len, arrays)), checksum.intdigest()))
        offset += extents[-1].size
    return extents


def room_for(payload: Payload, extent: int) -> Bytes:
    """Return an empty array to read the extent into."""
    size = payload.extents[extent].size
    try:
        return np.empty(size, np.uint8)
    except MemoryError:
        raise PayloadError(f"the payload {payload.name} claims {size} bytes, more than fit in memory") from None


def verify_extent(payload: Payload, data: Bytes, path: Path | None = None) -> None:
    """Raise `PayloadError` unless `data` has the checksum of the payload's one extent. `path` is where it was read."""
    (extent,) = payload.extents
    if xxh3_64_intdigest(data.data) != extent.checksum:
        problem = f"the payload {payload.name} is damaged in the {extent.size} bytes from {extent.offset}"
        raise PayloadError(problem, path=path)
