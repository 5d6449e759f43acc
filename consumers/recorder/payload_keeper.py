"""Getting the payloads of recorded events safely onto the disk."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from cachetools import LRUCache
from msgspec.structs import replace

from bus.payload_extents import Part
from bus.payload_files import PayloadFiles
from bus.payloads import PayloadStore
from schemas.errors import PayloadError
from schemas.events import Event, GroupDropped, GroupFinished
from schemas.payload import Payload
from schemas.runtime.run_dir import RunDir

_COPYING_BYTES = 64 << 20
_SYNCING_THREADS = 4
_FILES_IN_USE = 4096


class PayloadKeeper:
    """Copies payloads from the broker to their files, and syncs every payload's file in the background."""

    def __init__(self, store: PayloadStore, run_dir: RunDir) -> None:
        self._store = store
        self._files = PayloadFiles(run_dir)
        self._syncer = _Syncer(self._files)
        self._noted: set[str] = set()

    async def keep(self, events: list[Event]) -> list[Event]:
        """Put the payloads of `events` into the run directory, and return the events as they are to be recorded."""
        payloads = _stored_payloads(events)
        await self._copy([payload for payload in payloads if payload.on_bus])
        self._syncer.request({payload.name for payload in payloads})
        return [_without_the_broker(event) for event in events]

    def note_recorded(self, files: set[str]) -> None:
        """Note the `payload_files` of events that an earlier recorder kept, which it may not have synced.

        All of those were written before this recorder began, so one sync of a file covers every payload in it.
        """
        names = files - self._noted
        self._noted |= names
        self._syncer.request(names)

    def sync(self) -> None:
        """Block until the payloads of all events kept or noted before this call are on the disk. Any thread may call it."""
        self._syncer.wait()

    async def _copy(self, waiting: list[Payload]) -> None:
        """Write the payloads that are only on the broker to their files, a bounded number of bytes at a time."""
        while waiting:
            copying, size = [], 0
            while waiting and size < _COPYING_BYTES:
                copying.append(waiting.pop())
                size += copying[-1].size
            fetched = await asyncio.gather(*map(self._fetch, reversed(copying)))
            await asyncio.to_thread(self._files.write_parts, [part for parts in fetched for part in parts])

    async def _fetch(self, payload: Payload) -> list[Part]:
        with suppress(PayloadError):  # A packer finds the same, and drops the group with that reason.
            extents = await asyncio.gather(*(self._store.read(payload, index) for index in range(len(payload.extents))))
            return [(payload.part(index), data) for index, data in enumerate(extents)]
        return []


class _Syncer:
    """Syncs files in a pool of threads. Requests for a file share one sync for as long as that has not begun."""

    def __init__(self, files: PayloadFiles) -> None:
        self._files = files
        self._pool = ThreadPoolExecutor(_SYNCING_THREADS, thread_name_prefix="sync-payloads")
        self._lock = threading.Lock()
        self._queued: set[str] = set()
        self._unfinished: set[Future[None]] = set()
        """A sync that failed stays here. The kernel reports lost bytes only once, so a second try would prove nothing."""
        self._listed: LRUCache[str, bool] = LRUCache(_FILES_IN_USE)
        """Files whose directories have been synced since the file appeared."""

    def request(self, names: set[str]) -> None:
        with self._lock:
            started = [self._pool.submit(self._sync, name) for name in names - self._queued]
            self._queued |= names
            self._unfinished.update(started)
        for future in started:
            future.add_done_callback(self._forget)

    def wait(self) -> None:
        """Block until every earlier request is met. Raises `RunError` if one has ever failed."""
        with self._lock:
            unfinished = list(self._unfinished)
        for future in unfinished:
            future.result()

    def _sync(self, name: str) -> None:
        with self._lock:
            self._queued.remove(name)
            is_listed = self._listed.get(name, False)
        if self._files.sync(name, with_directories=not is_listed):
            with self._lock:
                self._listed[name] = True

    def _forget(self, future: Future[None]) -> None:
        if not future.exception():
            with self._lock:
                self._unfinished.remove(future)


def payload_files(events: list[Event]) -> set[str]:
    return {payload.name for payload in _stored_payloads(events)}


def _stored_payloads(events: list[Event]) -> list[Payload]:
    payloads = (event.payload for event in events if isinstance(event, GroupFinished | GroupDropped))
    return [payload for payload in payloads if payload and payload.inline is None]


def _without_the_broker(event: Event) -> Event:
    if isinstance(event, GroupFinished | GroupDropped) and event.payload:
        return replace(event, payload=replace(event.payload, on_bus=False))
    return event
