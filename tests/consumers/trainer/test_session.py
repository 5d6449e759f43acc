import asyncio
import errno
import shutil
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from consumers.trainer.client.bus_thread import BusThread
from consumers.trainer.client.session import TrainerSession
from consumers.trainer.client.snapshot import Snapshot
from schemas.errors import BusError, RunError
from schemas.events import (
    CheckpointRequested,
    EnginesReported,
    EngineState,
    Evaluated,
    WeightsPublished,
)
from schemas.runtime.checksums import CHECKSUM_FILE
from schemas.runtime.live import read_heartbeats
from schemas.runtime.run_dir import AlreadyRunning
from schemas.runtime.tasks import background
from tests.consumers.trainer.sessions import GROUPS, Crash, Disk, loop, metrics, waits_for, watch, writing
from tests.groups import fake_group
from tests.waiting import eventually, wait_until


def tokens(step):
    return [token for batch in step.micro_batches for token in batch.tokens.tolist() if token]


def tokens_of(group):
    return [token for sample in group.samples for token in sample.tokens.tolist()]


async def test_a_session_yields_each_step_records_its_metrics_and_ends_the_run(running, run_dir):
    async with running() as (service, train):
        steps = await train(lambda session: loop(session, loss=float("nan")))

    assert [(step.number, step.loss_tokens, step.rollouts) for step in steps] == [(n, 8, 2) for n in range(1, 5)]
    assert list(map(tokens, steps)) == list(map(tokens_of, GROUPS))
    assert [
        (line["step"], line["reward_mean"], line["policy_lag"], line["tokens"], line["loss"])
        for line in metrics(run_dir)
    ] == [(n, n / 2, n - 1, 8, None) for n in range(1, 5)]
    assert service.ledger.trained.metrics == metrics(run_dir)[-1]
    assert (service.ledger.finished_step, service.ledger.checkpoint_step) == (4, 4)


async def test_a_restart_trains_again_what_follows_the_checkpoint_and_never_publishes_older_weights(running, run_dir):
    def resume(session):
        assert (session.checkpoint_path / "model").read_text() == "checkpoint 2"
        return loop(session, loss=2.0)

    async with running() as (service, train):
        published = []
        service.observers.append(lambda e: isinstance(e.event, WeightsPublished) and published.append(e.event))
        with pytest.raises(Crash):
            await train(lambda session: loop(session, crash_after=3))
        assert not service.run_finished()
        with run_dir.metrics.open("a") as file:
            file.write('{"step":4,"lo')

        steps = await train(resume)

    assert list(map(tokens, steps)) == list(map(tokens_of, GROUPS[2:]))
    assert [(line["step"], line["loss"]) for line in metrics(run_dir)] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert [weights.step for weights in published] == [0, 1, 2, 3, 3, 4]
    assert len({weights.label for weights in published}) == 6


async def test_kept_models_outlive_a_restart_and_the_published_weights(running, run_dir):
    async with running("keep_models.every=1", "checkpoint.every=4") as (_, train):
        with pytest.raises(Crash):
            await train(lambda session: loop(session, crash_after=2))
        await train(loop)
    shutil.rmtree(run_dir.weights)

    assert {path.name: (path / "model").read_text() for path in run_dir.kept_models.iterdir()} == {
        f"step_{step:06}": f"weights {step}" for step in (1, 2, 3, 4)
    }


async def test_weights_appear_whole_or_not_at_all(running, run_dir):
    def half_written(directory):
        (directory / "shard").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    def whole(directory):
        assert list(directory.iterdir()) == []
        (directory / "model").write_text("whole")
        assert list(run_dir.weights.glob("[!.]*")) == []

    async with running() as (service, train):
        with pytest.raises(RunError, match=r"cannot write .*No space left"):
            await train(lambda session: session.publish_weights(0, half_written))
        assert service.ledger.wanted is None

        await train(lambda session: session.publish_weights(0, whole))

    path = run_dir.inside(service.ledger.wanted.path)
    assert sorted(run_dir.weights.rglob("*")) == [path, path / CHECKSUM_FILE, path / "model"]


async def test_ranks_share_each_step_and_one_directory_of_weights(running, run_dir):
    barrier = threading.Barrier(2, timeout=60)

    def work(rank, session):
        def save(directory):
            (directory / f"shard{rank}").touch()
            barrier.wait()

        barrier.wait()
        steps = []
        for step in session.steps():
            steps.append(step)
            session.report(step, {"rank": rank})
            session.publish_weights(step.number, save)
        return steps

    async with running("trainer.ranks=2") as (service, train):
        first, second = await asyncio.gather(*(train(lambda s, rank=rank: work(rank, s), rank) for rank in range(2)))

    for group, one, other in zip(GROUPS, first, second, strict=True):
        assert sorted([tokens(one), tokens(other)]) == sorted(sample.tokens.tolist() for sample in group.samples)
    assert [line["rank"] for line in metrics(run_dir)] == [0] * 4
    assert {file.name for file in run_dir.inside(service.ledger.wanted.path).iterdir()} == {
        CHECKSUM_FILE,
        "shard0",
        "shard1",
    }


async def test_the_run_ends_only_once_the_engines_serve_the_last_weights(running, run_dir):
    def waits_for_the_admin():
        return any("engine admin" in (beat.waiting_for or "") for beat, _ in read_heartbeats(run_dir).values())

    async with running() as (service, train):
        await service.log.publish(EnginesReported(engines=[EngineState("engine", "0-00000000")]))
        training = asyncio.create_task(train(loop))
        await eventually(lambda: waits_for_the_admin() and service.ledger.checkpoint_step == 4)
        assert not service.run_finished()

        await service.log.publish(EnginesReported(engines=[EngineState("engine", service.ledger.wanted.label)]))
        await training

    assert service.run_finished()


async def test_a_second_trainer_and_a_metric_named_step_are_refused(running, run_dir):
    async with running() as (_, train):
        with pytest.raises(AlreadyRunning, match="another trainer"):
            await train(lambda session: TrainerSession(session.config, run_dir).__enter__())
        with pytest.raises(RunError, match="named `step`"):
            await train(lambda session: session.report(next(session.steps()), {"step": 0.5}))


@pytest.mark.filterwarnings("error")
def test_a_failure_on_the_bus_thread_reaches_the_waiting_trainer_as_that_one_error():
    waiting, closed = asyncio.Event(), threading.Event()

    async def fail():
        await waiting.wait()
        raise BusError("the server has gone")

    async def read():
        waiting.set()
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.to_thread(wait_until, closed.is_set)

    link = BusThread(lambda: background(fail()))
    for call in read, fail:
        with pytest.raises(BusError, match="the server has gone"):
            link.call(call())
    closed.set()
    link.close()


async def test_a_trainer_that_restarts_on_the_base_model_keeps_its_label(running):
    async with running() as (service, train):
        await train(lambda session: session.publish_weights(0, None))
        first = service.ledger.wanted
        await train(lambda session: session.publish_weights(0, None))

    assert service.ledger.wanted == first


async def test_a_request_makes_a_checkpoint_due_on_every_rank_until_one_is_saved(running):
    def is_due(session):
        return session.checkpoint_due(3)

    async with running("trainer.ranks=2") as (service, train):
        assert not await train(is_due)
        await service.log.publish(CheckpointRequested())
        assert [await train(is_due, rank) for rank in range(2)] == [True, True]
        await train(lambda session: session.save_checkpoint(1, writing("state")))
        assert [await train(is_due, rank) for rank in range(2)] == [False, False]


@pytest.mark.parametrize(
    ("bad_step", "label_of_step_1", "stops"),
    [(1, "1-00000000", True), (2, "1-00000000", True), (2, "1-ffffffff", False), (3, "1-00000000", False)],
    ids=["step 1", "lag 0", "weights of an earlier attempt", "lag 1"],
)
async def test_a_wide_mismatch_stops_the_run_before_its_weights_only_where_there_is_no_lag(
    running, run_dir, monkeypatch, bad_step, label_of_step_1, stops
):
    """Step 1 is sampled from `0-00000000`, and the later ones from `1-00000000`."""
    groups = [fake_group(number, step=min(number, 1)) for number in range(4)]
    monkeypatch.setattr("consumers.trainer.client.session.new_label", lambda step: f"{step}{label_of_step_1[1:]}")

    def work(session):
        session.publish_weights(0, writing("start"))
        for step in session.steps():
            session.report(step, {"mismatch_kl": 2.0 if step.number == bad_step else 0.0})
            session.publish_weights(step.number, writing("weights"))

    async with running(groups=groups) as (service, train):
        with pytest.raises(RunError, match="different models") if stops else nullcontext():
            await train(work)

        assert service.ledger.wanted.step == (bad_step - 1 if stops else 4)
    assert metrics(run_dir)[bad_step - 1]["mismatch_kl"] == 2


async def test_training_goes_on_during_writes_with_two_snapshots_at_most_and_events_keep_their_order(running, run_dir):
    disk = Disk("weights 1", "weights 2")
    async with running("keep_models.every=1") as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(disk.loop))
        await eventually(lambda: "step 3" in seen and "checkpoint 2" in disk.begun and waits_for(run_dir, "written"))
        assert disk.taken == ["weights 0", "weights 1", "weights 2", "checkpoint 2"]
        assert [path.name[:2] for path in run_dir.weights.glob("[!.]*")] == ["0-"]

        disk.release("weights 1")
        await eventually(lambda: "step 4" in seen and "weights 1" in seen)
        assert run_dir.saved_checkpoints() == {}
        disk.release("weights 2")
        await training

    assert [each for each in seen if "weights" in each] == [f"weights {step}" for step in range(5)]
    assert seen.index("weights 2") < seen.index("checkpoint 2") < seen.index("checkpoint 4") == len(seen) - 1
    assert service.run_finished()
    for step in range(1, 5):
        assert (run_dir.kept_model(step) / "model").read_text() == f"weights {step}"
        assert (run_dir.kept_model(step) / "index").exists()


async def test_a_crash_in_the_middle_of_a_checkpoint_resumes_from_the_one_before(running, run_dir):
    disk = Disk("checkpoint 2")

    def crash(session):
        for step in session.steps():
            session.report(step, {})
            session.publish_snapshot(step.number, disk.snapshot(f"weights {step.number}"))
            if step.number < 3:
                session.save_checkpoint_snapshot(step.number, disk.snapshot(f"checkpoint {step.number}"))
        wait_until(lambda: "weights 4" in seen)  # The checkpoint holds up no weights.
        session.publish_snapshot(4, lambda: Snapshot(full_disk))
        session.await_writes()

    def resume(session):
        assert (session.start_step, (session.checkpoint_path / "model").read_text()) == (1, "checkpoint 1")
        assert run_dir.drafts() == []
        Disk().loop(session)

    async with running() as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(crash))
        await eventually(lambda: "weights 4" in seen and not read_heartbeats(run_dir).get("trainer"))
        disk.release("checkpoint 2")
        with pytest.raises(RunError, match="No space left"):
            await training
        assert (run_dir.inside(service.ledger.wanted.path) / "model").read_text() == "weights 4"

        await train(resume)

    assert [line["step"] for line in metrics(run_dir)] == [1, 2, 3, 4]
    assert service.ledger.checkpoint_step == 4


def full_disk(directory):
    (directory / "model").write_text("half")
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("method", ["publish_snapshot", "save_checkpoint_snapshot"])
async def test_a_failed_write_ends_a_trainer_that_waits_for_data(running, run_dir, method):
    waiting = threading.Event()

    def work(session):
        getattr(session, method)(0, lambda: Snapshot(lambda directory: waiting.wait(60) and full_disk(directory)))
        for _ in session.steps():
            waiting.set()

    async with running(groups=GROUPS[:1]) as (service, train):
        with pytest.raises(RunError, match=r"cannot write to .*draft-0: No space left on device"):
            await train(work)

    assert (service.ledger.wanted, service.ledger.checkpoint) == (None, None)
    assert list(run_dir.path.glob("*/[!.]*/model")) == []


async def test_written_weights_wait_for_the_evaluation_of_those_before(running, run_dir):
    disk = Disk()
    async with running("env.reverse.holdout=2", "eval.every=2") as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(disk.loop))
        for step in 0, 2, 4:
            await eventually(lambda step=step: f"weights {step}" in seen and f"step {min(step + 3, 4)}" in seen)
            assert service.ledger.wanted.step == step
            assert not service.run_finished()
            await service.log.publish(Evaluated(label=service.ledger.wanted.label, metrics={}))
        await training

    assert service.run_finished()


async def test_a_checkpoint_that_is_being_written_answers_a_request(running, run_dir):
    disk = Disk("checkpoint 2")

    def work(session):
        session.save_checkpoint_snapshot(2, disk.snapshot("checkpoint 2"))
        return session.checkpoint_due(3)

    async with running() as (service, train):
        await service.log.publish(CheckpointRequested())
        training = asyncio.create_task(train(work))
        await eventually(lambda: waits_for(run_dir, "the checkpoint to be written"))
        disk.release("checkpoint 2")

        assert await training is False
        assert service.ledger.checkpoint_step == 2


async def test_step_s_and_its_parts_add_up_to_the_wall_clock(running, run_dir, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("consumers.trainer.client.step_clock.time", SimpleNamespace(monotonic=lambda: clock.now))

    def taking(seconds):
        clock.now += seconds
        return Snapshot(writing("state"))

    def work(session):
        session.publish_weights(0, lambda _: taking(7))
        for step in session.steps():
            clock.now += 10
            session.report(step, {})
            session.publish_snapshot(step.number, lambda: taking(1))
            if step.number == 2:
                session.save_checkpoint_snapshot(2, lambda: taking(3))

    async with running() as (_, train):
        await train(work)

    names = "step_s", "train_s", "export_s", "checkpoint_s", "data_wait_s", "eval_wait_s"
    parts = [tuple(line[name] for name in names) for line in metrics(run_dir)]
    assert parts == [(17, 10, 7, 0, 0, 0), (11, 10, 1, 0, 0, 0), (14, 10, 1, 3, 0, 0), (11, 10, 1, 0, 0, 0)]
