"""Payloads that share files."""

import asyncio
import errno
import os
import shutil

import numpy as np
import pytest

from bus.payload_files import PayloadFiles
from bus.payloads import PayloadStore
from schemas.errors import PayloadError
from schemas.payload import GROUPS_PER_BUCKET, STEPS_PER_BUCKET, bucket_groups, group_bucket
from schemas.runtime.run_dir import RunDir

BUCKET = group_bucket(0)
SPILLED = 70_001


def extents(seed, size=SPILLED):
    data = np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)
    return [[data[:100]], [], [data[100:]]]


def holds(files, payload, seed):
    stored = b"".join(files.read(payload, index).tobytes() for index in range(3))
    return stored == b"".join(array.tobytes() for arrays in extents(seed, payload.size) for array in arrays)


def files_in(run_dir):
    return [path for path in run_dir.payloads.rglob("*") if path.is_file()]


async def test_each_writer_has_one_file_in_a_bucket_however_many_payloads_it_stores_at_once(streams, run_dir):
    writers = [PayloadStore(streams, run_dir) for _ in range(3)]

    payloads = await asyncio.gather(
        *(writers[seed % 3].put(BUCKET, extents(seed, SPILLED + 997 * seed)) for seed in range(60))
    )

    assert [len({payload.name for payload in payloads[writer::3]}) for writer in range(3)] == [1, 1, 1]
    assert len(files_in(run_dir)) == 3
    assert all(holds(PayloadFiles(run_dir), payload, seed) for seed, payload in enumerate(payloads))


async def test_a_torn_write_harms_no_earlier_payload(streams, run_dir):
    store = PayloadStore(streams, run_dir)
    earlier, torn = [await store.put(BUCKET, extents(seed)) for seed in range(2)]
    first_block = torn.extents[0].offset // 4096 * 4096

    with store.files.path(torn).open("r+b") as file:
        file.seek(first_block)
        file.write(b"\xff" * 8192)
        file.truncate()

    assert [store.files.has(payload) for payload in (earlier, torn)] == [True, False]
    assert [store.files.is_whole(payload) for payload in (earlier, torn)] == [True, False]


@pytest.mark.parametrize("seed", range(10))
def test_a_bucket_is_deleted_only_after_its_groups_and_soon_after_whatever_the_step_size(seed):
    rng = np.random.default_rng(seed)
    for groups_per_step, group in zip(rng.integers(1, 3000, 200), rng.integers(0, 10**7, 200), strict=True):
        number = int(group_bucket(int(group), int(groups_per_step)).removeprefix("groups/"))
        deleted_with_first_kept_group = (number + 1) * GROUPS_PER_BUCKET

        slack = max(GROUPS_PER_BUCKET, STEPS_PER_BUCKET * groups_per_step)
        assert group < deleted_with_first_kept_group <= group + slack


def test_a_run_of_10000_large_steps_has_2500_buckets():
    buckets = {group_bucket(group, 2048) for group in range(0, 10_000 * 2048, 1024)}

    assert len(buckets) == 10_000 * 2048 // bucket_groups(2048) == 2500


async def test_runs_that_share_files_stay_right_when_both_go_on_and_when_the_parent_is_gone(streams, run_dir, tmp_path):
    fork_dir, parent = RunDir(tmp_path / "fork"), PayloadStore(streams, run_dir)
    fork = PayloadStore(streams, fork_dir)
    shared = [await parent.put(BUCKET, extents(seed)) for seed in range(2)]
    brought = [parent.files.bring(payload, fork.files, portable=False) for payload in shared]
    assert fork.files.path(brought[0]).samefile(parent.files.path(shared[0]))

    of_parent, of_fork = await parent.put(BUCKET, extents(2)), await fork.put(BUCKET, extents(3))

    assert all(holds(parent.files, payload, seed) for seed, payload in enumerate([*shared, of_parent]))
    parent.files.delete_buckets("groups", below=1)
    assert not files_in(run_dir)
    assert all(holds(fork.files, payload, seed) for seed, payload in [*enumerate(brought), (3, of_fork)])


@pytest.mark.parametrize("why", ["portable", "no links"])
async def test_a_copy_holds_only_the_bytes_that_it_needs(streams, run_dir, tmp_path, monkeypatch, why):
    def refuse(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    store, bundle_dir = PayloadStore(streams, run_dir), RunDir(tmp_path / "bundle")
    payloads, bundle = [await store.put(BUCKET, extents(seed)) for seed in range(6)], PayloadFiles(bundle_dir)
    if why == "no links":
        monkeypatch.setattr(os, "link", refuse)

    brought = {seed: store.files.bring(payloads[seed], bundle, portable=why == "portable") for seed in (4, 1)}
    shutil.rmtree(run_dir.payloads)

    assert [path.stat().st_size for path in files_in(bundle_dir)] == [2 * SPILLED]
    assert all(holds(bundle, payload, seed) for seed, payload in brought.items())
    with pytest.raises(PayloadError, match="is missing"):
        store.files.bring(payloads[0], bundle, portable=why == "portable")
