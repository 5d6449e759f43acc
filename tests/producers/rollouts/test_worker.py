"""Whole workers, on a real broker."""

import asyncio
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
import transformers  # noqa: F401  Its first import is not safe from the threads of two workers at once.

from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING, Record, position_of
from bus.recording.writer import RecordingWriter
from producers.envs.mixture import load_mixture
from producers.rollouts.published_labels import PublishedLabels
from producers.rollouts.worker import work
from schemas.dropped_payload import decode_dropped
from schemas.events import (
    EnginesReported,
    EngineState,
    GroupDropped,
    GroupsOpened,
    ModelAnnounced,
    PauseSet,
    RankPlan,
    SettingChange,
    SettingsChanged,
    StepCommitted,
    Totals,
    WeightsPublished,
)
from schemas.runtime.live import Addresses, write_addresses
from schemas.runtime.tasks import background
from schemas.task_order import TaskOrder
from tests.bus.histories import decision
from tests.producers.rollouts.scripted_engine import LAYOUT, label
from tests.waiting import eventually

READY = {"tokens": [1]}


async def serve(run, step):
    await run.log.publish(WeightsPublished(label=label(step), path=None))
    await run.log.publish(EnginesReported(engines=[EngineState("engine-0", label(step))]))


@pytest.fixture
async def run(joined, engine, run_dir):
    """An onlooker of a run whose engine serves step 0."""
    write_addresses(run_dir, Addresses(url=engine.url, engines=[]))
    engine.default = READY
    async with joined() as run:
        await run.log.publish(ModelAnnounced(layout=LAYOUT, vocab_size=12, max_positions=64))
        await serve(run, 0)
        yield run


@pytest.fixture
def worker(joined):
    @asynccontextmanager
    async def worker(*overrides):
        small = ["packer.groups_per_step=4", "packer.max_policy_lag=0", "rollouts.group_size=2"]
        async with joined(*small, *overrides) as service, background(work(service, service.config)):
            yield service

    return worker


def manifest_of_other_groups(ledger, step):
    """Commit `step`, and leave this worker's groups pending."""
    totals = Totals(step=step, opened=ledger.opened, settled_before=0)
    return StepCommitted(taken=[], drops=[], plan=RankPlan(max_tokens=8, ranks=[]), totals=totals)


def hold(engine):
    """Let workers prove readiness, and hold their groups until the event is set."""
    release = asyncio.Event()
    engine.default = lambda body: READY if body["token_ids"] == [0, 1] else released()

    async def released():
        await release.wait()
        return READY

    return release


async def test_workers_play_each_task_once_in_the_seeded_order_at_the_pace_of_the_weights(run, worker, engine):
    async with worker(), worker():
        await eventually(lambda: len(run.ledger.finished) == 4)
        assert run.ledger.opened == 4
        await serve(run, 2)
        await eventually(lambda: len(run.ledger.finished) == 12)

    mixture = load_mixture(run.config.env, {}, run.config.rollouts, run.config.seed)
    tasks = [mixture.assign(group) for group in range(12)]
    groups = [run.ledger.finished[group] for group in range(12)]
    asked = [request["token_ids"] for request in engine.requests if request["token_ids"] != [0, 1]]
    assert [group.task for group in groups] == [task.index for task in tasks]
    assert sorted(asked) == sorted([*map(int, task.task.prompt), 10] for task in tasks)
    assert [group.rollouts[0].reward for group in groups] == [(task.task.answer[0] == "1") / 3 for task in tasks]


async def test_workers_change_the_mix_at_the_step_that_was_set_and_skip_no_task(run, worker):
    change = SettingChange(step=3, key="env.other.weight", value=3.0, configured=1.0)
    await run.log.publish(SettingsChanged(changes=[change]))
    await serve(run, 3)
    async with worker("env.other.type=reverse_digits") as service, worker("env.other.type=reverse_digits"):
        await eventually(lambda: len(run.ledger.finished) == 16)

    groups = [run.ledger.finished[group] for group in range(16)]
    assert [sum(group.env == "other" for group in groups[first : first + 4]) for first in (0, 4, 8, 12)] == [2, 2, 3, 3]
    mixture = load_mixture(service.config.env, {}, run.config.rollouts, run.config.seed)
    unchanged = [task.index for task in map(mixture.assign, range(20)) if task.env_name == "other"]
    assert [group.task for group in groups if group.env == "other"] == unchanged


async def test_a_group_that_was_opened_just_before_the_order_changed_gets_its_new_task(run, worker, engine):
    release = hold(engine)
    async with worker("env.other.type=reverse_digits") as service:
        await eventually(lambda: len(engine.requests) == 5)
        order = TaskOrder.of(None, {"reverse": 1, "other": 1}).with_weights({"reverse": 1, "other": 99}, 0)
        await service.reach(await run.log.publish(order))
        release.set()
        await eventually(lambda: len(run.ledger.finished) == 4)

    assert {group.env for group in run.ledger.finished.values()} == {"other"}


async def test_a_dead_workers_groups_are_issued_again(run, worker, engine):
    release = hold(engine)
    async with worker():
        await eventually(lambda: len(engine.requests) == 5)
    release.set()

    async with worker("rollouts.worker_timeout_s=0.2"):
        await eventually(lambda: len(run.ledger.finished) == 4)

    assert (run.ledger.opened, run.ledger.dropped.total()) == (4, 0)


async def test_groups_released_while_their_worker_plays_them_still_end_once(run, worker, engine):
    release = hold(engine)
    async with worker() as service:
        await eventually(lambda: len(engine.requests) == 5)
        await service.reach(await run.log.publish(GroupsOpened(worker="", groups=[0, 1, 2, 3])))
        release.set()
        await eventually(lambda: len(run.ledger.finished) == 4)

    assert len(engine.requests) == 5


async def test_groups_whose_results_were_trimmed_unread_free_their_workers_slots(run, worker, engine):
    hold(engine)
    async with worker():
        await eventually(lambda: len(engine.requests) == 5 and run.ledger.opened == 4)
        await run.log.publish(decision(run.ledger, take=[0, 1, 2, 3]))
        await serve(run, 1)
        await eventually(lambda: run.ledger.opened > 4)

    assert sorted(run.ledger.running) == [4, 5, 6, 7]


async def test_dropped_groups_are_replaced_even_at_lag_zero(run, worker, engine):
    engine.script = [READY, 400, READY, 400, {**READY, "routed_experts": None}]
    async with worker():
        await eventually(lambda: len(run.ledger.finished) == 4)

    assert (run.ledger.opened, run.ledger.dropped) == (7, {"request_refused": 2, "bad_routes": 1})


async def test_a_group_too_large_for_an_event_is_dropped(run, worker, monkeypatch):
    monkeypatch.setattr("bus.log.MAX_EVENT_BYTES", 1000)
    monkeypatch.setattr("bus.payloads.INLINE_BYTES", 0)
    async with worker("rollouts.group_size=64"):
        await eventually(lambda: run.ledger.dropped)

    assert set(run.ledger.dropped) == {"too_large"}
    drop = await anext(entry.event async for entry in run.log.read(GroupDropped.topic))
    kept = decode_dropped((await run.payloads.read(drop.payload, 0)).tobytes())
    assert [[passage.text for passage in each] for each in kept.transcripts] == [[f"{kept.prompt}=", "1"]] * 64


async def test_a_group_with_a_reply_that_is_past_the_lag_stops_sampling_and_keeps_its_transcript(run, worker, engine):
    release = hold(engine)
    engine.script = [READY, READY]  # The test of readiness, and the first turn of one group.
    two_turns = f"env.reverse.type={Path(__file__).with_name('twice.py')}:Twice"
    async with worker(two_turns, "packer.max_policy_lag=1", "rollouts.max_groups_in_flight=2") as service:
        await eventually(lambda: len(engine.requests) == 5)
        for step in 1, 2:
            assert not run.ledger.dropped
            await service.reach(await run.log.publish(manifest_of_other_groups(run.ledger, step)))
        await eventually(lambda: run.ledger.dropped)
        (drop,) = run.ledger.failed.values()
        release.set()
        await eventually(lambda: 1 - drop.group in run.ledger.finished)

    assert (drop.reason, drop.detail) == ("stale", "2 steps behind at step 3, and not finished")
    kept = decode_dropped((await run.payloads.read(drop.payload, 0)).tobytes())
    assert [[passage.weights for passage in each] for each in kept.transcripts] == [[None, label(0), None]] * 2


async def test_a_worker_keeps_only_the_latest_labels_and_finds_older_ones_again(run, monkeypatch):
    monkeypatch.setattr("producers.rollouts.published_labels._LABELS_KEPT", 2)
    labels = PublishedLabels(run)
    for step in range(1, 6):
        await run.reach(await run.log.publish(WeightsPublished(label=label(step), path=None)))

    assert await labels.foreign({label(step) for step in range(7)}) == {label(6)}
    assert len(labels._is_ours) == 2


async def test_a_pause_stops_the_clock_of_groups_in_flight(run, worker, engine, monkeypatch):
    timeouts, timeout = [], asyncio.timeout

    def noting(seconds):
        made = timeout(seconds)
        timeouts.extend([made] if seconds == 1234 else [])
        return made

    monkeypatch.setattr(asyncio, "timeout", noting)
    release = hold(engine)
    async with worker("rollouts.timeout_s=1234") as service:
        await eventually(lambda: len(timeouts) == 4)
        await service.reach(await run.log.publish(PauseSet(paused=True)))
        assert [each.when() for each in timeouts] == [None] * 4
        await service.reach(await run.log.publish(PauseSet(paused=False)))
        assert all(each.when() for each in timeouts)
        release.set()
        await eventually(lambda: len(run.ledger.finished) == 4)


async def test_no_task_is_spent_before_a_request_has_passed(run, worker, engine):
    engine.default = 503
    async with worker():
        await eventually(lambda: len(engine.requests) >= 3)
        assert await run.log.last(GroupsOpened.topic) is None
        engine.default = READY
        await eventually(lambda: len(run.ledger.finished) == 4)


@pytest.mark.parametrize("foreign", ["0-deadbeef", "999999-deadbeef"])
async def test_tokens_from_weights_that_the_run_never_published_drop_their_group(run, worker, engine, foreign):
    spans = [{"version": label(0), "start": 0, "end": 1}, {"version": foreign, "start": 1, "end": 2}]
    engine.script = [READY, *[{"tokens": [1, 2], "weight_versions": spans}] * 2]
    async with worker():
        await eventually(lambda: len(run.ledger.finished) == 4)

    assert run.ledger.dropped == {"bad_reply": 2}
    assert all(foreign in drop.detail for drop in run.ledger.failed.values())


async def test_a_label_is_accepted_before_the_workers_ledger_has_seen_it(run, worker, engine, monkeypatch):
    release = hold(engine)
    async with worker() as service:
        await eventually(lambda: len(engine.requests) == 5)
        monkeypatch.setattr(service.ledger, "apply", lambda *_: None)
        service.observers.clear()
        await run.log.publish(WeightsPublished(label=label(1), path=None))
        monkeypatch.setitem(READY, "step", 1)
        release.set()
        await eventually(lambda: run.ledger.opened and not run.ledger.running)

    assert [group.oldest_step for group in run.ledger.finished.values()] == [1] * 4


@pytest.mark.parametrize("abandoned", [[], [1]], ids=["trimmed", "abandoned by a refill"])
async def test_a_label_that_has_left_the_log_is_accepted(run, worker, engine, run_dir, abandoned):
    old = WeightsPublished(label=label(3), path=None)
    run_dir.recording.mkdir(exist_ok=True)
    RecordingWriter(Recording(run_dir)).begin_segment("first", 0).append([Record(0, old)])
    RecordingWriter(Recording(run_dir)).begin_segment("second", 0, [(BEGINNING, position_of(2))] if abandoned else [])
    engine.default = {**READY, "step": 3}
    async with worker():
        await eventually(lambda: len(run.ledger.finished) == 4 or run.ledger.dropped)

    assert not run.ledger.dropped


async def test_a_groups_wait_for_the_teacher_is_not_hidden_by_the_workers_own_wait(run, worker, engine):
    hold(engine)
    async with worker() as service:
        with service.heartbeat.waiting_for("the teacher"):
            await eventually(lambda: len(engine.requests) == 5)
            assert service.heartbeat.shown_wait == "the teacher"

        assert service.heartbeat.shown_wait == "the engines to finish groups"
