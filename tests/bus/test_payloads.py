import asyncio
import os

import numpy as np
import pytest
from msgspec.structs import replace

from bus.connection import connect
from bus.payloads import PayloadStore
from bus.streams import create_streams
from schemas.errors import PayloadError, RunError
from schemas.payload import batch_bucket, group_bucket
from schemas.runtime.tasks import background

BUCKET = group_bucket(0)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def place(payload):
    return "inline" if payload.inline is not None else "bus" if payload.on_bus else "file"


@pytest.mark.parametrize(
    ("size", "spill_bytes", "expected"),
    [(100, 1 << 20, "inline"), (512 << 10, 4 << 20, "bus"), (20 << 20, 1 << 30, "bus"), (600_000, 1 << 20, "file")],
)
async def test_each_extent_comes_back_as_it_was_put(joined, size, spill_bytes, expected):
    strided = np.arange(12, dtype=np.int32).reshape(3, 4).T
    extents = [[strided, noise(size, 1)], [np.empty((0, 2), np.uint16)], [noise(size, 2)]]
    async with joined(f"bus.spill_bytes={spill_bytes}") as service:
        payload = await service.payloads.put(BUCKET, extents)

        assert place(payload) == expected
        for index, arrays in enumerate(extents):
            assert (await service.payloads.read(payload, index)).tobytes() == b"".join(a.tobytes() for a in arrays)


async def test_a_full_stream_spills_to_files_and_says_so_once(make_config, run_dir, caplog):
    async with connect(make_config(f"bus.max_bytes={1 << 20}", f"bus.spill_bytes={1 << 20}").bus) as connection:
        store = PayloadStore(await create_streams(connection, "run"), run_dir)
        payloads = [await store.put(BUCKET, [[noise(700_000, seed)]]) for seed in range(3)]

        assert [place(payload) for payload in payloads] == ["bus", "file", "file"]
        for seed, payload in enumerate(payloads):
            assert np.array_equal(await store.read(payload, 0), noise(700_000, seed))
    assert caplog.text.count("bus.max_bytes") == 1


async def test_a_payload_purged_from_the_broker_is_read_from_its_file(streams, run_dir):
    store = PayloadStore(streams, run_dir)
    old, kept = [await store.put(batch_bucket(step), [[noise(5000)]]) for step in (1, 2)]
    await store.purge_buckets("batches", below=2)

    with pytest.raises(PayloadError, match="is missing"):
        await store.read(old, 0)
    store.files.write_parts([(old, noise(5000))])
    for payload in old, kept:
        assert np.array_equal(await store.read(payload, 0), noise(5000))


async def test_damage_is_found_wherever_the_bytes_are(streams, run_dir):
    store = PayloadStore(streams, run_dir)
    inline, on_bus, spilled = [await store.put(BUCKET, [[noise(size)]]) for size in (10, 5000, 2 << 20)]
    await streams.connection.js.publish(f"{streams.prefix}.data.{on_bus.name.replace('/', '.')}.0", bytes(5000))
    store.files.write_parts([(spilled, noise(2 << 20, seed=1))])

    for payload in replace(inline, inline=bytes(10)), on_bus, spilled:
        with pytest.raises(PayloadError, match="is damaged") as damage:
            await store.read(payload, 0)
        assert damage.value.path == (store.files.path(spilled) if payload is spilled else None)
    os.truncate(store.files.path(spilled), 1 << 20)
    with pytest.raises(PayloadError, match="is cut short") as damage:
        await store.read(spilled, 0)
    assert damage.value.path == store.files.path(spilled)


async def test_a_failing_disk_is_not_taken_for_a_lost_payload(streams, run_dir):
    store = PayloadStore(streams, run_dir)
    payload = await store.put(BUCKET, [[noise(2 << 20)]])
    store.files.path(payload).unlink()
    store.files.path(payload).mkdir()

    with pytest.raises(RunError, match="cannot read"):
        store.files.is_whole(payload)
    with pytest.raises(RunError, match="cannot write"):
        await store.put(BUCKET, [[noise(2 << 20)]])


@pytest.mark.parametrize("spill_bytes", [1 << 20, 1 << 30], ids=["spilled", "on the bus"])
async def test_a_rollout_of_120_mb_crosses_a_stock_server_while_beats_flow(joined, spill_bytes):
    routes, beats = np.random.default_rng(0).integers(256, size=120_000_000, dtype=np.uint8), 0
    on_bus = spill_bytes > len(routes)

    async def beat(streams):
        nonlocal beats
        while True:
            # A file may be written or read sooner than the broker answers once.
            await (streams.last_sequence() if on_bus else asyncio.sleep(0))
            beats += 1

    async with (
        joined(f"bus.spill_bytes={spill_bytes}") as service,
        background(beat(service.log.streams)),
    ):
        payload = await service.payloads.put("groups/0", [[routes]])
        while_writing = beats
        arrived = await service.payloads.read(payload, 0)

        assert 0 < while_writing < beats  # Neither call held the event loop from its start to its end.
    assert payload.on_bus == on_bus
    assert np.array_equal(arrived, routes)
