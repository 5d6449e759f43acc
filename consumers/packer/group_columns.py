"""Reading groups' columns, which a packer needs twice: to check a group, and to build micro-batches of it."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence

from cachetools import LRUCache

from bus.payloads import PayloadStore
from schemas.columns import Columns
from schemas.errors import PayloadError
from schemas.events import GroupFinished
from schemas.group_payload import decode_columns

READS_AT_ONCE = 16
"""On a cluster's file system most of a read is waiting, so several overlap."""


class GroupColumns:
    """Keeps what it has read, up to `memory_bytes`."""

    def __init__(self, payloads: PayloadStore, memory_bytes: int) -> None:
        self._payloads = payloads
        self._kept: LRUCache[int, Columns] = LRUCache(memory_bytes, getsizeof=_size)

    async def read(
        self, groups: Sequence[GroupFinished]
    ) -> AsyncIterator[tuple[GroupFinished, Columns | PayloadError]]:
        """Yield each group, in order, with its columns or with the reason that they cannot be had."""
        for start in range(0, len(groups), READS_AT_ONCE):
            some = groups[start : start + READS_AT_ONCE]
            for pair in zip(some, await asyncio.gather(*map(self._read_one, some)), strict=True):
                yield pair

    def forget(self, groups: Iterable[int]) -> None:
        for group in groups:
            self._kept.pop(group, None)

    async def _read_one(self, group: GroupFinished) -> Columns | PayloadError:
        if (columns := self._kept.get(group.group)) is not None:
            return columns
        payload, files = group.payload, self._payloads.files
        # Routes that are not inline are most of a run's bytes, so only the rank that trains on them reads them.
        if payload.inline is not None and not files.is_whole(payload):
            return PayloadError(f"the payload {payload.name} is damaged")
        try:
            columns = decode_columns(group, await self._payloads.read(payload, 0))
        except PayloadError as error:
            return error
        if _size(columns) <= self._kept.maxsize:
            self._kept[group.group] = columns
        return columns


def _size(columns: Columns) -> int:
    return sum(rows.nbytes for rows in columns.values())
