"""A session that meets a damaged file, or a second trainer."""

import asyncio
import shutil
from contextlib import nullcontext

import pytest

from bus.log import Log
from bus.streams import LogReplaced, delete_streams
from consumers.trainer.client.fallback import plan_fallback
from consumers.trainer.client.fence import Fence
from consumers.trainer.client.session import TrainerSession
from schemas.errors import BusError, DamageError, RunError
from schemas.events import CheckpointSaved, DamageFound
from schemas.runtime.checksums import CHECKSUM_FILE, verify_directory
from schemas.runtime.mode import ReplayPlan, RunMode, replay_mode
from schemas.runtime.run_dir import RunDir
from tests.consumers.trainer.sessions import Crash, Disk, loop, metrics, writing
from tests.damaging import cut, flip

HARMS = {
    "model fails its checksum": lambda directory: flip(directory / "model", keep_time=True),
    "model has 6 bytes, and 12 were written": lambda directory: cut(directory / "model"),
    f"{CHECKSUM_FILE} is missing": lambda directory: (directory / CHECKSUM_FILE).unlink(),
    "step_000002 is missing": shutil.rmtree,
}


async def reported(streams, make_config, run_dir, work):
    """Run `work` in a session until it reports damage, answer as the recorder would, and return the report."""

    def in_session():
        with TrainerSession(config, run_dir) as session:
            work(session)

    config = make_config("max_steps=4", "checkpoint.every=1")
    training, log = asyncio.create_task(asyncio.to_thread(in_session)), Log(streams)
    while not (entry := await log.last(DamageFound.topic)):
        assert not training.done(), training.result()
        await asyncio.sleep(0.02)
    await delete_streams(streams.connection, run_dir.namespace)
    with pytest.raises(LogReplaced):
        await training
    return entry.event


@pytest.mark.parametrize("reason", HARMS)
async def test_a_damaged_checkpoint_is_named_and_never_loaded(running, streams, make_config, run_dir, reason):
    async with running("checkpoint.every=1") as (_, train):
        with pytest.raises(Crash):
            await train(lambda session: loop(session, crash_after=2))
    HARMS[reason](run_dir.checkpoint(2))

    report = await reported(streams, make_config, run_dir, lambda _: pytest.fail("it was handed over"))

    assert report.path == "checkpoints/step_000002"
    assert report.problem.endswith(f"{reason}; the run goes on from the checkpoint of step 1")


async def test_a_checkpoint_without_checksums_is_handed_over_and_given_up_if_it_fails_to_load(
    streams, make_config, run_dir
):
    def load(session):
        raise DamageError(f"{session.checkpoint_path.name} is cut")

    run_dir.checkpoint(1).mkdir(parents=True)
    await Log(streams).publish(CheckpointSaved(step=1, path="checkpoints/step_000001"))

    report = await reported(streams, make_config, run_dir, load)

    assert report.problem.endswith("step_000001 is cut; the run goes on from step 0")


async def test_damaged_micro_batches_are_reported(running, streams, make_config, run_dir):
    async with running("bus.spill_bytes=0") as (_, train):
        await train(lambda session: next(session.steps()))
    (batches,) = [path for path in run_dir.payloads.glob("batches/*/*") if int(path.parent.name) == 1]
    flip(batches)

    report = await reported(streams, make_config, run_dir, lambda session: next(session.steps()))

    assert run_dir.inside(report.path) == batches


async def test_a_late_checkpoint_with_none_before_it_stops_the_run_and_changes_nothing(running, run_dir):
    async with running("checkpoint.every=1") as (service, train):
        with pytest.raises(Crash):
            await train(lambda session: loop(session, crash_after=3))
        shutil.rmtree(run_dir.checkpoints)

        with pytest.raises(RunError, match=r"step_000003 is missing\. No earlier checkpoint") as raised:
            await train(loop)

        assert not raised.value.retryable
        assert DamageFound.topic not in service.ledger.last
        assert service.ledger.checkpoint_step == 3
    assert len(metrics(run_dir)) == 3


def test_a_replay_refuses_where_a_run_would_go_back(run_dir):
    run_dir.checkpoint(1).mkdir(parents=True)
    replay = replay_mode(ReplayPlan(first_step=3, last_step=4, recorded={}))

    assert plan_fallback(DamageError("cut"), 2, run_dir, RunMode("train", 4), 1).endswith("step 1")
    with pytest.raises(RunError, match=r"cut\. Replay from"):
        plan_fallback(DamageError("cut"), 2, run_dir, replay, 1)


async def test_whatever_a_loop_writes_can_be_verified_and_the_final_weights_are_synced(running, run_dir, monkeypatch):
    synced = []
    monkeypatch.setattr("consumers.trainer.client.session.sync", lambda *paths: synced.extend(paths))
    async with running("keep_models.every=4") as (service, train):
        finished_when = []
        service.observers.append(lambda _: service.run_finished() and finished_when.append(list(synced)))
        await train(Disk().loop)

    for event in service.ledger.wanted, service.ledger.checkpoint:
        assert event.checksum
        assert verify_directory(run_dir.inside(event.path), event.checksum)
    final = run_dir.inside(service.ledger.wanted.path)
    assert {*final.iterdir(), final, run_dir.weights} <= set(finished_when[0])
    (run_dir.kept_model(4) / "index").write_text("changed")  # `finish` wrote it.
    with pytest.raises(DamageError, match="index has 7 bytes"):
        verify_directory(run_dir.kept_model(4), "")


@pytest.mark.parametrize("action", ["report", "publish_weights", "save_checkpoint"])
async def test_a_trainer_that_another_has_replaced_changes_nothing(running, run_dir, monkeypatch, action):
    monkeypatch.setattr(RunDir, "exclusive", lambda *_: nullcontext())  # As if the two ran on different hosts.

    def work(old):
        step = next(old.steps())
        with TrainerSession(old.config, run_dir, name="newer"):
            if action == "report":
                old.report(step, {})
            else:
                getattr(old, action)(1, writing("old"))

    async with running() as (service, train):
        with pytest.raises(RunError, match=r"another trainer .* has taken over"):
            await train(work)

    assert (service.ledger.trained, service.ledger.wanted, service.ledger.checkpoint) == (None, None, None)
    assert not run_dir.metrics.exists()
    assert list(run_dir.path.rglob("model")) == []


async def test_an_event_cannot_follow_one_that_its_trainer_does_not_know_of(streams, run_dir):
    log, fence = Log(streams), Fence(run_dir)
    first, second, third = (CheckpointSaved(step=step, path=f"checkpoints/step_{step}") for step in (1, 2, 3))
    await fence.claim(log)
    await streams.connection.js.publish(f"{streams.prefix}.log.{CheckpointSaved.topic}", b"no event")
    await fence.publish(log, first)

    await log.publish(second)

    with pytest.raises(BusError, match="an earlier trainer"):
        await fence.publish(log, third)
    assert (await log.last(CheckpointSaved.topic)).event == second
