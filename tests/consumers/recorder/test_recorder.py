import asyncio
import re
from contextlib import asynccontextmanager

import numpy as np
import pytest

from bus.connection import connect
from bus.ledger import Ledger
from bus.log import Log
from bus.payload_files import PayloadFiles
from bus.payloads import PayloadStore
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import FORMAT, Record, Segments
from bus.recording.writer import RecordingWriter
from bus.streams import delete_streams, find_streams
from consumers.recorder.refill import plan_refill
from consumers.recorder.service import record
from consumers.recorder.trimming import Retention
from schemas.errors import RecordingError
from schemas.events import CheckpointRequested, DamageFound, PauseSet, RunConfigured, RunFinished, SetAside
from schemas.payload import GROUPS_PER_BUCKET, batch_bucket, group_bucket
from schemas.runtime.tasks import background
from tests.bus import histories as h
from tests.bus.histories import random_history
from tests.waiting import eventually


@pytest.fixture
async def connection(make_config):
    async with connect(make_config().bus) as connection:
        yield connection


@pytest.fixture
def recorder(make_config, run_dir, connection):
    """`async with recorder() as log`. It is cut off at the end of the block."""

    @asynccontextmanager
    async def recorder(*overrides):
        async with background(record(make_config(*overrides), run_dir, None)), asyncio.timeout(60):
            while not (streams := await find_streams(connection, run_dir.namespace)):
                await asyncio.sleep(0.01)
            yield Log(streams)

    return recorder


def recorded(run_dir):
    """Without the recorder's own events."""
    return [record.event for _, record in Recording(run_dir).history() if not isinstance(record.event, RunConfigured)]


async def settle(log, run_dir):
    """Wait until the recorder has dealt with all that was published, its trimming included."""

    def markers():  # Counted, since a refill gives out the sequences of earlier records again.
        return sum(isinstance(event, SetAside) and event.found_on == "marker" for event in recorded(run_dir))

    for _ in range(2):  # The first may share a batch with a checkpoint.
        before = markers()
        await h.publish_raw(log.streams, "marker", b"")
        await eventually(lambda before=before: markers() > before)


async def stored(log, run_dir, group):
    return h.finished(group, await PayloadStore(log.streams, run_dir).put(group_bucket(group), [[np.full(600, group)]]))


async def test_a_restarted_recorder_records_each_event_once(recorder, run_dir):
    events = h.random_history(0).events
    async with recorder() as log:
        await h.publish(log, events[:100])
        await eventually(lambda: len(recorded(run_dir)) == 100)
    await h.publish(log, events[100:])

    async with recorder():
        await eventually(lambda: len(recorded(run_dir)) >= len(events))

    assert recorded(run_dir) == events
    assert Segments(run_dir).last() == 1


async def test_the_recorder_ends_with_the_run(recorder, make_config, run_dir):
    async with recorder() as log:
        pass
    await log.publish(RunFinished(step=1))

    await record(make_config("max_steps=1"), run_dir, None)

    assert recorded(run_dir) == [RunFinished(step=1)]


@pytest.mark.parametrize("seed", range(10))
def test_a_refill_restores_the_ledger_and_releases_running_groups(run_dir, seed):
    history = h.random_history(seed)
    RecordingWriter(Recording(run_dir)).begin_segment("epoch", 0).append(Record(0, event) for event in history.events)

    refill = plan_refill(Recording(run_dir), PayloadFiles(run_dir))

    ledger = h.History(*refill.events()).ledger
    assert h.summary(ledger) == h.summary(history.ledger) | {"running": dict.fromkeys(history.ledger.running, "")}
    assert ledger.wanted.withdrawn
    assert len(list(refill.events())) < len(history.events)


async def test_an_empty_broker_is_refilled_with_payloads_readable(recorder, connection, run_dir):
    history = h.History(h.MODEL, PauseSet(paused=True))
    async with recorder() as log:
        history.step(await stored(log, run_dir, 0))
        await h.publish(log, history.events)
        await settle(log, run_dir)

    for _ in range(2):
        await delete_streams(connection, run_dir.namespace)
        async with recorder() as log:
            ledger = await h.read_ledger(log)
        data = await PayloadStore(log.streams, run_dir).read(ledger.steps[1].groups[0].payload, 0)

        assert (ledger.totals, ledger.paused, ledger.model) == (history.ledger.totals, True, h.MODEL)
        assert data.tobytes() == np.full(600, 0).tobytes()


async def test_a_refill_stops_before_a_step_whose_payload_is_lost(recorder, connection, run_dir):
    history = h.History(h.MODEL)
    async with recorder() as log:
        groups = [await stored(log, run_dir, group) for group in range(6)]
        for step in range(3):
            history.step(*groups[2 * step : 2 * step + 2])
        await h.publish(log, history.events)
        await settle(log, run_dir)
    PayloadFiles(run_dir).path(groups[3].payload).write_bytes(b"")

    for _ in range(2):
        await delete_streams(connection, run_dir.namespace)
        async with recorder() as log:
            ledger = await h.read_ledger(log)

        assert (ledger.totals.step, ledger.trained.step, ledger.wanted.step) == (1, 1, 1)
        assert (ledger.running, list(ledger.finished)) == ({3: ""}, [2, 4, 5])
        assert h.History(*recorded(run_dir)).ledger.totals == ledger.totals


async def test_a_damaged_recording_leaves_the_broker_as_it_is(streams, make_config, run_dir):
    await Log(streams).publish(h.MODEL)
    RecordingWriter(Recording(run_dir)).begin_segment("first", 0).begin_segment("second", 0)
    Segments(run_dir).path(1).write_bytes(b"damaged")

    with pytest.raises(RecordingError):
        await record(make_config(), run_dir, None)
    assert await streams.last_sequence() == 1


async def train(log, run_dir, history, steps):
    """Steps of one bucket of groups each, with a checkpoint after every one."""
    for _ in range(steps):
        step, first, published = history.ledger.totals.step + 1, history.ledger.opened, len(history.events)
        history.step(await stored(log, run_dir, first), *map(h.finished, range(first + 1, first + GROUPS_PER_BUCKET)))
        await PayloadStore(log.streams, run_dir).put(batch_bucket(step), [[np.full(600, step)]])
        (run_dir.path / h.checkpoint(step).path).mkdir(parents=True)
        history.add(h.checkpoint(step))
        await h.publish(log, history.events[published:])


async def test_the_store_stays_bounded_also_after_the_recorder_was_away(recorder, connection, run_dir):
    async def held():
        return [(await connection.js.stream_info(name)).state.messages for name in (log.streams.log, log.streams.data)]

    history, options = h.History(), ("checkpoint.every=1", "checkpoint.keep=2")
    (run_dir.checkpoints / "step_000001.mine").mkdir(parents=True)
    async with recorder(*options) as log:
        await train(log, run_dir, history, 2)
        await settle(log, run_dir)
        early = await held()
    await train(log, run_dir, history, 5)
    async with recorder(*options):
        await settle(log, run_dir)

    events, chunks = await held()
    assert events <= early[0] + 2 < 13
    assert chunks == early[1] == 0
    assert h.summary(await h.read_ledger(log)) == h.summary(history.ledger)
    assert len(list(run_dir.payloads.glob("groups/*/*"))) == 7
    assert {path.name for path in run_dir.checkpoints.iterdir()} == {"step_000001.mine", "step_000006", "step_000007"}


async def test_trimming_keeps_what_is_pending_and_the_state_behind_stray_messages(recorder, run_dir):
    history = h.History(h.MODEL, PauseSet(paused=True))
    async with recorder() as log:
        await h.publish(log, history.events)
        for subject in "model", "control.pause", "control.*":
            await h.publish_raw(log.streams, subject, b"junk")
        await train(log, run_dir, history, 1)
        published, waiting = len(history.events), await stored(log, run_dir, history.ledger.opened)
        history.add(h.opened(waiting.group), waiting)
        await h.publish(log, history.events[published:])
        await train(log, run_dir, history, 2)
        await settle(log, run_dir)
    PayloadFiles(run_dir).path(waiting.payload).unlink()

    assert h.summary(await h.read_ledger(log)) == h.summary(history.ledger)
    assert len(await PayloadStore(log.streams, run_dir).read(waiting.payload, 0)) == waiting.payload.size
    assert [event.found_on for event in recorded(run_dir) if isinstance(event, SetAside)][:2] == [
        "model",
        "control.pause",
    ]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("keep_steps", [None, 0, 2])
def test_retention_lets_go_only_of_groups_that_were_settled_far_enough_behind_a_checkpoint(run_dir, seed, keep_steps):
    writer = RecordingWriter(Recording(run_dir)).begin_segment("epoch", 0)
    retention, ledger, taken_at, let_go = Retention(writer.recording, keep_steps, 2), Ledger(), {}, 0
    for sequence, event in enumerate(random_history(seed).events, start=1):
        ledger.apply(sequence, event.subject, event)
        writer.append([Record(0, event)])
        taken_at |= {taken.group: event.step for taken in getattr(event, "taken", ())}
        let_go = max(let_go, retention.first_kept_group(ledger.checkpoint_step))

        needed = [group for group, step in taken_at.items() if step > ledger.checkpoint_step - (keep_steps or 0)]
        assert all(group >= let_go for group in [*needed, *ledger.running, *ledger.finished])
    assert (let_go > 0) == (keep_steps is not None)


async def test_the_config_is_recorded_when_it_changes_and_each_step_finds_its_own(recorder, connection, run_dir):
    for step, lr in enumerate([0.1, 0.1, 0.2, 0.3], start=1):
        if step == 4:
            await delete_streams(connection, run_dir.namespace)
        async with recorder(f"trainer.lr={lr}", "inference.engine=vllm", "inference.vllm.env.TOKEN=hush") as log:
            while f"lr = {lr}" not in (await log.last("config")).event.toml:
                await asyncio.sleep(0.01)
            await log.publish(h.trained(step))
            await settle(log, run_dir)

    history = History(run_dir)
    configs = [
        record.event.toml for _, record in history.recording.history() if isinstance(record.event, RunConfigured)
    ]
    assert len(configs) == 3
    assert not any("hush" in toml or "nats://" in toml for toml in configs)
    warnings, rates = [], []
    # The file has a later config than step 4 does, as when a resume is still in the queue.
    run_dir.config.write_text(re.sub(r"\nlr = .*", "\nlr = 0.5", run_dir.config.read_text()))
    for last in 2, 3, 4:
        history.use_config_of(range(1, last + 1), warnings.append)
        rates.append(history.config.trainer.lr)
    assert (rates, len(warnings)) == ([0.1, 0.2, 0.3], 2)


async def test_a_live_log_of_format_1_goes_on_in_a_segment_of_the_new_format(recorder, streams, run_dir, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("bus.recording.segments.FORMAT", 1)
        RecordingWriter(Recording(run_dir)).begin_segment(streams.epoch, 0)
    await Log(streams).publish(h.MODEL)

    async with recorder():
        await eventually(lambda: recorded(run_dir) == [h.MODEL])

    assert [Segments(run_dir).header(number).format for number in (1, 2)] == [1, FORMAT]


def test_a_refill_forgets_a_request_for_a_checkpoint(run_dir):
    RecordingWriter(Recording(run_dir)).begin_segment("epoch", 0).append(
        [Record(0, h.MODEL), Record(0, CheckpointRequested())]
    )

    assert list(plan_refill(Recording(run_dir), PayloadFiles(run_dir)).events()) == [h.MODEL]


async def test_a_report_of_damage_makes_the_recorder_refill_the_log_without_that_file(recorder, connection, run_dir):
    history = h.History(h.MODEL)
    async with recorder() as log:
        await train(log, run_dir, history, 2)
        await log.publish(DamageFound(path=h.checkpoint(2).path, problem="it is cut short"))
        while (streams := await find_streams(connection, run_dir.namespace)) in (None, log.streams):
            await asyncio.sleep(0.01)

        ledger, told = await h.read_ledger(Log(streams)), await Log(streams).last(DamageFound.topic)

    assert (ledger.checkpoint_step, list(ledger.steps)) == (1, [2])
    assert (told.event.problem, told.event.mended) == ("it is cut short", True)
