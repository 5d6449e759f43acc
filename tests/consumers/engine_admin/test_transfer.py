"""vLLM's transfer backends: the order of calls, and what a failure leads to."""

import asyncio
import json
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.joined_unit import JoinedUnit
from consumers.engine_admin.transfer import Transfer
from consumers.engine_admin.unit import Weights
from deploy.doctor.trial import transfer_problem
from schemas.config.inference import InferenceConfig
from schemas.errors import DamageError, RunError
from schemas.runtime.checksums import hash_files, write_checksums
from schemas.runtime.tasks import background
from tests.consumers.engine_admin.fleets import labels, running
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.damaging import flip
from tests.waiting import eventually

FROM_DISK = ["pause", "collective_rpc", "update_weight_version", "resume"]
SENT = ["pause", "start_weight_update", "update_weights", "finish_weight_update", "update_weight_version", "resume"]
INIT, SHUTDOWN = "init_weight_transfer_engine", "shutdown_weight_transfer_engine"


@pytest.fixture
async def start(tmp_path):
    """`engines, update = await start(backend)`. `await update(step)` gives the calls that each engine then got."""

    async def start(backend, count=2, sender="works", **settings):
        env = {"PYTHONPATH": str(Path(__file__).with_name("fake_vllm")), "SENDER": sender}
        env["BROADCAST"] = str(tmp_path / "broadcast.json")
        shape = {"deployment": {"engines_per_node": count}, "vllm": {"env": env}}
        config = InferenceConfig(engine="vllm", weight_transfer=backend, **shape, **settings)
        engines = [
            await stack.enter_async_context(MockEngine(f"engine-{rank}", backend=backend).serve())
            for rank in range(count)
        ]
        transfer = partial(Transfer, config, patches=tmp_path / "patches", packages=tmp_path / "packages")
        addresses = [each.address for each in engines]
        started = asyncio.Queue()

        async def run():
            async with running(addresses, "keep", transfer, group_size=config.parallel.data) as fleet:
                started.put_nowait(fleet)
                await asyncio.Future()

        admin = asyncio.create_task(run())
        stack.push_async_callback(asyncio.gather, admin, return_exceptions=True)
        stack.callback(admin.cancel)
        fleet = await started.get()

        async def update(step, dtype=np.float32, until=None, damaged=False):
            (tmp_path / str(step)).mkdir(exist_ok=True)
            save_file(
                {"w": np.array([[0, 7], [step, 7]], dtype), "b": np.ones(1)},
                tmp_path / str(step) / "a.safetensors",
            )
            checksum = write_checksums(tmp_path / str(step), hash_files(tmp_path / str(step), ["a.safetensors"]))
            weights = Weights(f"{step}-0000abcd", str(tmp_path / str(step)), is_base=False, checksum=checksum)
            if damaged:
                flip(
                    tmp_path / str(step) / "a.safetensors",
                    offset=(tmp_path / str(step) / "a.safetensors").stat().st_size - 1,
                )
            for engine in engines:
                engine.calls.clear()

            def all_serve():
                actual = {(each.label, each.paused) for each in engines}
                return actual == {(weights.label, False)} and set(labels(fleet)) == {weights.label}

            fleet.want(weights, paused=False)
            await eventually(lambda: admin.done() or (until or all_serve)(), 120)
            if admin.done():
                admin.result()
            return [engine.called() for engine in engines]

        update.admin, update.fleet = admin, fleet
        await update(1)
        return engines, update

    async with AsyncExitStack() as stack:
        yield start


def patch_of(step):
    return {"w": {"shape": [2, 2], "dtype": "float32", "indices": [2], "values": [step]}}


def last_body(engine, path):
    return next(body for asked, _, body, _ in reversed(engine.requests) if asked == path)


@pytest.mark.parametrize("backend", ["nccl", "sparse_disk"])
async def test_damaged_weights_are_not_sent(start, backend):
    engines, update = await start(backend)

    with pytest.raises(DamageError, match="fails its checksum"):
        await update(2, damaged=True)

    assert [engine.called() for engine in engines] == [[], []]


async def test_nccl_shakes_hands_once_and_a_restarted_engine_loads_from_disk_and_rejoins(start, tmp_path):
    engines, update = await start("nccl", count=4, parallel={"tensor": 2, "data": 2})

    assert await update(2) == [["pause", SHUTDOWN, INIT, *SENT]] * 4
    assert [last_body(each, INIT)["init_info"]["rank_offset"] for each in engines] == [1, 1, 5, 5]
    assert last_body(engines[0], INIT)["init_info"]["world_size"] == 9
    assert last_body(engines[0], INIT)["init_info"]["master_address"] == "127.0.0.1"
    assert last_body(engines[3], "update_weights")["update_info"] == {
        "names": ["b", "w"],
        "dtype_names": ["float64", "float32"],
        "shapes": [[1], [2, 2]],
    }
    assert await update(3) == [SENT] * 4
    assert json.loads((tmp_path / "broadcast.json").read_text()) == {"w": [[0, 7], [3, 7]], "b": [1]}

    async with update.fleet._units[0].lock:  # Or a poll could find only one of the group's two ranks restarted.
        for engine in engines[:2]:
            engine.restart()
    assert await update(3) == [FROM_DISK, FROM_DISK, [], []]
    assert await update(4) == [["pause", SHUTDOWN, INIT, *SENT]] * 4
    assert {(each.label, each.paused) for each in engines} == {("4-0000abcd", False)}


async def test_a_delta_holds_what_changed_and_after_a_restart_all_take_a_new_base_from_disk(start, tmp_path):
    engines, update = await start("sparse_disk")

    assert await update(2) == [[INIT, *SENT]] * 2
    assert last_body(engines[0], INIT)["init_info"] == {"patch_dir": str(tmp_path / "patches"), "base_version": 0}
    assert last_body(engines[0], "update_weights")["update_info"] == {"version": 2}
    assert engines[0].patches == {1: {}, 2: patch_of(2)}
    assert await update(4) == [SENT] * 2
    assert engines[0].patches == {3: {}, 4: patch_of(4)}

    engines[0].restart()
    assert await update(4) == [FROM_DISK, []]
    assert await update(5) == [FROM_DISK] * 2
    assert await update(6) == [[INIT, *SENT]] * 2
    for step in 3, 4:  # After a lost broker.
        assert await update(step) == [FROM_DISK] * 2


@pytest.mark.parametrize("backend", ["nccl", "sparse_disk"])
async def test_weights_whose_dtypes_have_changed_come_from_disk_and_the_transfer_goes_on(start, backend, caplog):
    caplog.set_level("INFO", "rollbus")
    _, update = await start(backend)
    await update(2)

    assert await update(3, np.float64) == [FROM_DISK] * 2
    assert [calls[-len(SENT) - 1 :] for calls in await update(4, np.float64)] == [[INIT, *SENT]] * 2
    assert "failed" not in caplog.text
    assert transfer_problem(caplog.messages) is None


async def test_an_engine_that_hangs_in_a_delta_holds_up_no_other(start):
    (hung, *others), update = await start("sparse_disk", count=4)
    await update(2)
    thaw = hung.hold("update_weights")

    def others_serve(step):
        serving = {(f"{step}-0000abcd", False)}
        return lambda: hung.hung_at and {(each.label, each.paused) for each in others} == serving

    assert (await update(3, until=others_serve(3)))[1:] == [SENT] * 3
    assert (await update(4, until=others_serve(4)))[1:] == [FROM_DISK] * 3
    thaw.set()
    await update(4)
    assert hung.patches == {3: patch_of(3)}
    assert await update(5) == [[INIT, *SENT]] * 4


async def test_weights_that_overtake_a_delta_come_from_disk(start):
    engines, update = await start("sparse_disk")
    thaw = engines[0].hold(INIT)
    await update(2, until=lambda: all(INIT in each.called() for each in engines))
    await update(3, until=lambda: True)
    thaw.set()

    await eventually(lambda: {(each.label, each.paused) for each in engines} == {("3-0000abcd", False)}, 120)

    assert [each.called() for each in engines] == [FROM_DISK] * 2


async def test_a_delta_that_one_engine_keeps_refusing_ends_the_run(start):
    engines, update = await start("sparse_disk")
    engines[1].replies["update_weights"] = (500, "cannot be patched")

    for step in 2, 4:
        assert await update(step) == [[INIT, *SENT], [INIT, *SENT[:3], *FROM_DISK]]
        assert await update(step + 1) == [FROM_DISK] * 2
    with pytest.raises(RunError, match=r"engine-1.*cannot be patched"):
        await update(6)


async def test_a_failed_broadcast_resumes_nobody_and_is_not_repeated(start, caplog):
    engines, update = await start("nccl")
    engines[1].replies["update_weights"] = (500, "NCCL error")

    calls = await update(2)

    assert calls[1] == [SHUTDOWN, INIT, *SENT[:3], "rollbus/abandon_transfer", *FROM_DISK]
    assert calls[0][-5:] == calls[1][-5:]
    assert calls[0].count("resume") == 1
    assert "engine-1" in transfer_problem(caplog.messages)


async def test_a_handshake_that_keeps_failing_names_its_engine_and_ends_the_run(start):
    engines, update = await start("nccl")
    engines[1].replies[INIT] = (500, "no such device")

    for step in 2, 3:
        assert (await update(step))[1] == [SHUTDOWN, INIT, "rollbus/abandon_transfer", *FROM_DISK]
    with pytest.raises(RunError, match=r"engine-1.*no such device"):
        await update(4)


async def test_the_end_of_a_run_does_not_wait_for_a_broadcast_that_hangs(start):
    engines, update = await start("nccl", sender="hangs")
    await update(2, until=lambda: "start_weight_update" in engines[1].called())

    update.admin.cancel()

    await asyncio.wait([update.admin], timeout=60)
    assert update.admin.cancelled()


@pytest.mark.parametrize(("backend", "lacked"), [("sparse_disk", "sparse_disk_engine"), ("nccl", "iter_full")])
async def test_a_backend_that_this_vllm_lacks_is_reported_with_the_version_that_has_it(start, backend, lacked):
    _, update = await start(backend, sender="is old")

    with pytest.raises(RunError, match=rf"{lacked}.*vLLM 0\.35"):
        await update(2)


async def test_an_engine_that_joins_reads_the_directory_and_the_others_keep_their_broadcast(start):
    _, update = await start("nccl")
    await update(2)

    async with (
        MockEngine("joined-1-0").serve() as joiner,
        AdminClient(joiner.address, "secret", 300) as client,
        background(update.fleet.keep_joined(JoinedUnit([client], "keep"))),
    ):
        await eventually(lambda: labels(update.fleet) == ["2-0000abcd"] * 3)
        assert await update(3) == [SENT, SENT]
        await eventually(lambda: joiner.label == "3-0000abcd" and not joiner.paused)

    assert joiner.called() == FROM_DISK * 2
