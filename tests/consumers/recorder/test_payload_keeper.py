import asyncio
import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from bus.payload_files import PayloadFiles
from bus.payloads import PayloadStore
from consumers.recorder.payload_keeper import PayloadKeeper, payload_files
from schemas.errors import RunError
from schemas.payload import group_bucket
from tests.bus import histories as h
from tests.waiting import eventually

ON_BUS, SPILLED = 5000, 70_000


class Disk:
    """Watches `fsync`. A power cut would leave of each file what it held when its last sync began."""

    def __init__(self, run_dir, patch):
        self.run_dir = run_dir
        self.synced: list[Path] = []
        self.contents: dict[Path, bytes] = {}
        self.began, self.may_end = threading.Event(), threading.Event()
        self.may_end.set()
        patch.setattr(os, "fsync", self._fsync)

    def _fsync(self, descriptor):
        inode, root = os.fstat(descriptor).st_ino, self.run_dir.payloads
        (path,) = [path for path in [root, *root.rglob("*")] if path.stat().st_ino == inode]
        data = path.read_bytes() if path.is_file() else b""
        self.began.set()
        assert self.may_end.wait(20)
        self.contents[path] = max(data, self.contents.get(path, b""), key=len)
        self.synced.append(path)

    def has(self, event):
        path, (extent,) = self.run_dir.payloads / event.payload.name, event.payload.extents
        stored = self.contents.get(path, b"")[extent.offset : extent.offset + extent.size]
        return stored == bytes([event.group + 1]) * extent.size and set(path.parents[:3]) <= set(self.synced)


@pytest.fixture
def disk(streams, run_dir, monkeypatch):
    return Disk(run_dir, monkeypatch)


@pytest.fixture
def worker(streams, run_dir):
    return PayloadStore(streams, run_dir)


@pytest.fixture
def keeper(streams, run_dir):
    return PayloadKeeper(PayloadStore(streams, run_dir), run_dir)


async def finished(worker, group, size):
    return h.finished(group, await worker.put(group_bucket(group), [[np.full(size, group + 1, np.uint8)]]))


async def test_payloads_reach_the_disk_though_nobody_asks(worker, keeper, disk):
    events = await keeper.keep([await finished(worker, group, size) for group, size in enumerate([ON_BUS, SPILLED])])

    await eventually(lambda: all(map(disk.has, events)))


@pytest.mark.parametrize("size", [ON_BUS, SPILLED])
async def test_sync_covers_payloads_that_came_while_their_file_was_being_synced(worker, keeper, disk, size):
    disk.may_end.clear()
    events = await keeper.keep([await finished(worker, 0, size)])
    await asyncio.to_thread(disk.began.wait, 20)
    for group in range(1, 40):
        events += await keeper.keep([await finished(worker, group, size)])

    def sync_and_look():
        keeper.sync()
        return all(map(disk.has, events))

    syncing = asyncio.create_task(asyncio.to_thread(sync_and_look))
    await keeper.keep([await finished(worker, 40, size)])
    disk.may_end.set()

    assert await syncing
    await asyncio.to_thread(keeper.sync)
    assert len([path for path in disk.synced if path.is_file()]) <= 6  # One in each thread, and those that waited.


async def test_a_restarted_recorder_syncs_each_file_once(worker, keeper, disk):
    events = [await finished(worker, group, SPILLED) for group in range(20)]

    for event in events:
        keeper.note_recorded(payload_files([event]))
        await asyncio.to_thread(keeper.sync)

    assert all(map(disk.has, events))
    assert len([path for path in disk.synced if path.is_file()]) == 1


async def test_a_failed_sync_is_never_forgotten(worker, keeper, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as failing:
        failing.setattr(os, "fsync", fail)
        await keeper.keep([await finished(worker, 0, SPILLED)])
        with pytest.raises(RunError, match=r"cannot write to .*payloads: Input/output error"):
            keeper.sync()
    await keeper.keep([await finished(worker, 1, SPILLED)])

    with pytest.raises(RunError, match="Input/output error"):
        keeper.sync()


async def test_an_event_from_the_bus_finds_the_copy_once_its_chunks_are_trimmed(worker, keeper, streams, run_dir):
    events = [await finished(worker, group, ON_BUS + group) for group in range(6)]
    await keeper.keep([events[4], events[1]])
    # The next recorder has some events again, as their records were lost.
    recorded = await PayloadKeeper(PayloadStore(streams, run_dir), run_dir).keep(events[:4] + events[5:])
    await worker.purge_buckets("groups", below=1)

    for event in events:
        assert event.payload.on_bus
        assert (await worker.read(event.payload.part(0), 0) == event.group + 1).all()
    assert all(not event.payload.on_bus and PayloadFiles(run_dir).is_whole(event.payload) for event in recorded)
    assert len(list(run_dir.payloads.glob("groups/*/*"))) == 1
