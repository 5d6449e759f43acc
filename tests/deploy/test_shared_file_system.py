"""What NFS and Lustre do that a local disk does not. The faults are injected, as no such file system is mounted here."""

import asyncio
import errno
import fcntl
import os
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from bus.payload_files import PayloadFiles
from deploy.console.status import read_status
from deploy.slurm import stale_locks
from deploy.slurm.stale_locks import clear_stale_locks
from deploy.supervision import cleanup, scratch
from schemas.config.run import demo_config_path
from schemas.errors import RunError
from schemas.runtime import heartbeat
from schemas.runtime.entrypoint import open_run
from schemas.runtime.live import HeartbeatRecord, write_heartbeat
from schemas.runtime.run_dir import AlreadyRunning
from tests.deploy.launching import EXAMPLES, rollbus

BEAT = HeartbeatRecord(role="recorder", pid=1)


class CachedMisses:
    """As on an NFS client, a name that was once missing stays missing until its directory is opened."""

    def __init__(self, patch):
        self.missing = set()
        for name in "open", "stat":
            patch.setattr(os, name, self._wrap(getattr(os, name), opens=name == "open"))

    def _wrap(self, call, opens):
        def wrapped(path, *arguments, **options):
            names = [Path(path), *Path(path).parents]
            if self.missing.intersection(names):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            try:
                result = call(path, *arguments, **options)
            except FileNotFoundError:
                self.missing.add([name for name in names if not os.access(name, os.F_OK)][-1])
                raise
            if opens:
                self.missing -= {name for name in self.missing if name.parent == Path(path)}
            return result

        return wrapped


def test_a_starting_service_does_not_look_for_what_other_nodes_will_create(run_dir):
    run_dir.config.touch()
    with pytest.MonkeyPatch.context() as patch:
        client = CachedMisses(patch)
        open_run(demo_config_path(), run_dir.path)

    assert not [path for path in client.missing if path.is_relative_to(run_dir.path)]


@pytest.mark.parametrize("missing", ["payloads", "payloads/groups", "payloads/groups/0", "the file"])
@pytest.mark.parametrize("reader", ["read", "check_size", "sync"])
def test_a_payload_is_found_though_its_node_remembers_a_miss(run_dir, missing, reader):
    files, data = PayloadFiles(run_dir), np.arange(100, dtype=np.uint8)
    payload = files.write(f"groups/0/{'0' * 32}", 0, [[data]])

    with pytest.MonkeyPatch.context() as patch:
        CachedMisses(patch).missing.add(files.path(payload) if missing == "the file" else run_dir.path / missing)
        with pytest.raises(FileNotFoundError):
            os.stat(files.path(payload))  # noqa: PTH116
        if reader == "check_size":
            files.check_size(payload)
        if reader == "sync":
            assert files.sync(payload.name, with_directories=True)
        assert (files.read(payload, 0) == data).all()


def test_a_payload_is_read_though_its_node_cached_the_range_before_it_was_written(run_dir, monkeypatch):
    files, data = PayloadFiles(run_dir), np.arange(100, dtype=np.uint8)
    payload = files.write(f"groups/0/{'0' * 32}", 4096, [[data]])
    real_preadv, stale = os.preadv, {files.path(payload).stat().st_ino}

    def preadv(descriptor, buffers, offset):
        if os.fstat(descriptor).st_ino not in stale:
            return real_preadv(descriptor, buffers, offset)
        buffers[0][:] = bytes(len(buffers[0]))
        return len(buffers[0])

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: stale.remove(os.fstat(file).st_ino), raising=False)

    assert (files.read(payload, 0) == data).all()
    assert not stale


@pytest.mark.parametrize("call", ["open", "preadv"])
async def test_a_service_goes_on_while_a_small_payload_waits_for_the_disk(joined, monkeypatch, call):
    began, released, waits = threading.Event(), threading.Event(), []
    real = getattr(os, call)

    def stalled(target, *arguments, **options):
        if call == "preadv" or str(target).endswith(payload.name):
            began.set()
            waits.append(released.wait(20))
        return real(target, *arguments, **options)

    async with joined("bus.spill_bytes=0") as service:
        payload = await service.payloads.put("groups/0", [[np.arange(10)]])
        monkeypatch.setattr(os, call, stalled)
        reading = asyncio.create_task(service.payloads.read(payload, 0))
        await asyncio.to_thread(began.wait, 20)
        released.set()

        assert (await reading).tobytes() == np.arange(10).tobytes()
    assert set(waits) == {True}


@pytest.fixture
def hold(run_dir, monkeypatch):
    """Hold a lock as a file server does for a process on another node. Only job 8 is in the queue."""
    monkeypatch.setattr(stale_locks, "jobs_in_queue", lambda: {"8"})
    monkeypatch.setattr(stale_locks, "_QUIET_S", 0.01)
    monkeypatch.setattr(stale_locks, "_TIMEOUT_S", 0.1)
    with ExitStack() as stack:

        def hold(name, job, host="dead-node"):
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("SLURM_JOB_ID", job)
                patch.setattr(os, "uname", lambda: SimpleNamespace(nodename=host))
                stack.enter_context(run_dir.exclusive(name))

        yield hold


def can_lock(run_dir, name):
    try:
        with run_dir.exclusive(name):
            return True
    except AlreadyRunning:
        return False


@pytest.mark.parametrize(
    ("job", "own_job", "cleared"),
    [("8", "8", True), ("7", "8", True), ("7", None, True), ("8", None, False), ("8", "9", False), ("", "8", False)],
)
def test_a_dead_nodes_locks_are_removed_only_if_their_job_is_over(run_dir, hold, job, own_job, cleared):
    names = ["launcher", "recorder", "trainer-rank9"]
    for name in names:
        hold(name, job)
    write_heartbeat(run_dir, "recorder", BEAT)

    clear_stale_locks(run_dir, own_job=own_job)

    assert [can_lock(run_dir, name) for name in names] == [cleared] * 3


@pytest.mark.parametrize("sign", ["a heartbeat", "this host"])
def test_the_lock_of_a_process_that_outlives_its_job_stays(run_dir, hold, monkeypatch, sign):
    hold("recorder", "7", host=os.uname().nodename if sign == "this host" else "cut-off-node")
    if sign == "a heartbeat":

        def beat(_):
            write_heartbeat(run_dir, "recorder", HeartbeatRecord(role="recorder", pid=time.monotonic_ns()))

        monkeypatch.setattr(stale_locks, "time", SimpleNamespace(monotonic=time.monotonic, sleep=beat))

    with pytest.raises(RunError, match=r"job 7 has ended, but .* recorder\.lock is held by pid"):
        clear_stale_locks(run_dir, own_job="8")
    assert not can_lock(run_dir, "recorder")


def test_another_hosts_lock_is_refused_with_the_way_to_remove_it(run_dir, hold):
    hold("launcher", "")

    output = rollbus("demo", "--out", run_dir.path, code=1)

    assert f"if dead-node has crashed, its lock may be left over: delete {run_dir.lock('launcher')}" in output


def test_submit_finds_a_missing_program_and_a_file_system_without_locks_before_it_queues(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr("deploy.slurm.submit.queued_job", lambda _: None)
    monkeypatch.setattr("deploy.slurm.submit.slurm", pytest.fail)
    monkeypatch.setattr("deploy.planning.nats_server.find_program", lambda _: None)

    output = rollbus("submit", EXAMPLES / "slurm" / "tiny_single_node.toml", "--out", tmp_path / "run", code=2)

    assert "what this one lacks: nats-server is not installed" in output
    assert "needs a file system with working `flock`" in output


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_status_judges_heartbeats_by_the_file_systems_clock(run_dir, monkeypatch, skew_s):
    for name in "fresh", "old":
        write_heartbeat(run_dir, name, BEAT)
    now = time.time
    os.utime(run_dir.heartbeat("old"), (now() - 600, now() - 600))
    monkeypatch.setattr(time, "time", lambda: now() + skew_s)

    assert [entry.name for entry in read_status(run_dir).processes] == ["fresh"]


async def test_a_service_goes_on_while_its_heartbeat_waits_for_the_disk(run_dir, monkeypatch):
    began, released, waits = threading.Event(), threading.Event(), []

    def slow_write(*arguments):
        began.set()
        waits.append(released.wait(20))
        write_heartbeat(*arguments)

    monkeypatch.setattr(heartbeat, "write_heartbeat", slow_write)
    beating = asyncio.create_task(heartbeat.Heartbeat("packer", "packer", run_dir).beat())
    await asyncio.to_thread(began.wait, 20)

    released.set()
    beating.cancel()
    await asyncio.wait([beating])

    assert waits == [True]
    assert not run_dir.heartbeat("packer").exists()


@pytest.mark.parametrize(
    ("kind", "needed_bytes", "chosen"), [("xfs", 1, "site"), ("lustre", 1, "local"), ("nfs4", 1 << 62, "site")]
)
def test_the_brokers_store_leaves_a_network_file_system_if_a_local_disk_has_room(
    tmp_path, monkeypatch, kind, needed_bytes, chosen
):
    (tmp_path / "local").mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=tmp_path / "site", fstype=kind),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "site"))
    monkeypatch.setattr(scratch, "_USUALLY_LOCAL", [tmp_path / "absent", tmp_path / "local"])

    assert scratch.scratch_parent(needed_bytes) == tmp_path / chosen


def test_a_node_that_returns_from_a_crash_to_its_own_old_lock_names_the_file(run_dir, monkeypatch):
    monkeypatch.setattr(cleanup, "_TIMEOUT_S", 0.1)
    with run_dir.exclusive("janitor-node1"):
        with pytest.raises(RunError, match="delete ") as refusal:
            cleanup.wait_for_earlier_processes(run_dir, node="node1")
        Path(str(refusal.value).rpartition("delete ")[2]).unlink()

        cleanup.wait_for_earlier_processes(run_dir, node="node1")
