"""Getting the payloads of recorded events safely onto the disk."""

import asyncio
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from bus.payloads import PayloadStore
from schemas.errors import PayloadError
from schemas.events import Event, GroupDropped, GroupFinished
from schemas.payload import Payload
from schemas.runtime.files import sync, writing
from schemas.runtime.run_dir import RunDir

_COPYING_BYTES = 64 << 20


class PayloadKeeper:
    def __init__(self, store: PayloadStore, run_dir: RunDir) -> None:
        self._store = store
        self._run_dir = run_dir
        self._unsynced: set[Path] = set()

    async def keep(self, events: list[Event]) -> list[Event]:
        """Put the payloads of `events` into the run directory, and return the events as they are to be recorded."""
        self.note_recorded(events)
        await self._copy([payload for event in events if (payload := _payload_of(event)) and payload.on_bus])
        return [_without_the_broker(event) for event in events]

    def note_recorded(self, events: list[Event]) -> None:
        """Note events that an earlier recorder kept, and whose payloads it may not have synced."""
        payloads = [payload for event in events if (payload := _payload_of(event)) and payload.inline is None]
        self._unsynced.update(map(self._store.files.path, payloads))

    def sync(self) -> None:
        """Block until the payload of every event so far is on the disk."""
        files = [path for path in self._unsynced if path.exists()]
        with writing(self._run_dir.payloads):
            sync(*files, *{directory for path in files for directory in path.parents[:3]})
        self._unsynced.clear()

    async def _copy(self, waiting: list[Payload]) -> None:
        """Make files of the payloads that are only on the broker, a bounded number of bytes at a time."""
        store = self._store

        async def copy(payload: Payload) -> None:
            with suppress(PayloadError):  # A packer finds the same, and drops the group with that reason.
                extents = await asyncio.gather(*(store.read(payload, index) for index in range(len(payload.extents))))
                await asyncio.to_thread(store.files.write, payload, extents)

        while waiting:
            copying, size = [], 0
            while waiting and size < _COPYING_BYTES:
                copying.append(waiting.pop())
                size += copying[-1].size
            await asyncio.gather(*map(copy, copying))


def _payload_of(event: Event) -> Payload | None:
    return event.payload if isinstance(event, GroupFinished | GroupDropped) else None


def _without_the_broker(event: Event) -> Event:
    if isinstance(event, GroupFinished | GroupDropped) and event.payload:
        return replace(event, payload=replace(event.payload, on_bus=False))
    return event
