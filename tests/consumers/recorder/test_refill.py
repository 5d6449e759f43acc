"""What a refill makes of a run whose files are damaged."""

import os
import shutil

import msgspec
import numpy as np
import pytest

from bus.payload_files import PayloadFiles
from bus.recording.audit import audit
from bus.recording.reader import Recording
from bus.recording.segments import Record, Segments, segment_and_offset
from bus.recording.writer import RecordingWriter
from consumers.recorder.refill import plan_refill
from consumers.recorder.trimming import Retention
from schemas.errors import RecordingError
from schemas.events import DamageFound, PauseSet, RunFinished, SettingChange, SettingsChanged
from schemas.events.roster import JoinedEngine, RosterChanged
from schemas.events.steering import SettingsRequest
from schemas.runtime.mode import ReplayPlan
from tests.bus import histories as h


@pytest.fixture
def writer(run_dir):
    """Of 14 synced steps of two groups, with checkpoints at steps 4, 8 and 12, of which the last two are kept."""
    history = h.History(h.MODEL, PauseSet(paused=True))
    for step in range(1, 15):
        history.step(h.finished(2 * step - 2), h.finished(2 * step - 1))
        if step % 4 == 0:
            history.add(h.checkpoint(step))
    for step in 8, 12:
        run_dir.checkpoint(step).mkdir(parents=True)
    writer = RecordingWriter(Recording(run_dir)).begin_segment("first", 0)
    writer.append(Record(0, event) for event in history.events)
    writer.sync()
    return writer


def refill(run_dir):
    """Refill as the recorder does. Returns the new log's ledger, and what the user is told."""
    recording = Recording(run_dir)
    planned = plan_refill(recording, PayloadFiles(run_dir))
    ledger = h.History(*planned.events()).ledger
    RecordingWriter(recording).begin_segment(f"epoch-{recording.segments.last()}", 0, planned.abandoned).sync()
    return ledger, [each.problem for each in planned.damage]


def flip(run_dir, event):
    position = next(position for position, record in Recording(run_dir).history() if record.event == event)
    segment, offset = segment_and_offset(position)
    data = bytearray(Segments(run_dir).path(segment).read_bytes())
    data[offset + 20] ^= 1
    Segments(run_dir).path(segment).write_bytes(data)


def report(writer, step):
    writer.append([Record(0, DamageFound(path=h.checkpoint(step).path, problem=f"{step} is damaged"))])


def assert_balanced(run_dir):
    assert audit(record.event for _, record in Recording(run_dir).history()).problems == []


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.usefixtures("writer")
def test_damage_far_behind_the_checkpoint_does_not_touch_a_resume(run_dir, has_index):
    flip(run_dir, h.finished(0))
    if not has_index:
        run_dir.recording_index.unlink()

    ledger, told = refill(run_dir)

    assert (ledger.checkpoint_step, list(ledger.steps), ledger.paused, ledger.model) == (12, [13, 14], True, h.MODEL)
    assert told == []


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.usefixtures("writer")
def test_damage_after_the_checkpoint_costs_only_what_follows_it(run_dir, has_index):
    flip(run_dir, h.finished(27))
    if not has_index:
        run_dir.recording_index.unlink()

    (ledger, [told]), (again, told_again) = refill(run_dir), refill(run_dir)

    assert (ledger.checkpoint_step, list(ledger.steps), ledger.wanted.step) == (12, [13], 13)
    assert (list(ledger.finished), ledger.running) == ([26], {27: ""})
    assert "000001.log is damaged in the record at byte" in told
    assert (h.summary(again), told_again) == (h.summary(ledger), [])
    assert_balanced(run_dir)


@pytest.mark.usefixtures("writer")
def test_damage_just_before_the_checkpoint_leads_back_to_the_one_before_if_that_is_there(run_dir):
    flip(run_dir, h.trained(12))
    aside = run_dir.checkpoint(8).rename(run_dir.path / "aside")
    with pytest.raises(RecordingError, match="The checkpoint of step 12 needs that record"):
        refill(run_dir)
    aside.rename(run_dir.checkpoint(8))

    ledger, _ = refill(run_dir)

    assert (ledger.checkpoint_step, list(ledger.steps)) == (8, [9, 10, 11, 12])
    assert_balanced(run_dir)


def test_a_reported_checkpoint_gives_way_to_the_one_before_until_it_is_saved_again(run_dir, writer):
    report(writer, 12)
    report(writer, 12)  # From another rank.

    ledger, told = refill(run_dir)
    assert (ledger.checkpoint_step, list(ledger.steps), told) == (8, list(range(9, 15)), ["12 is damaged"])

    RecordingWriter(Recording(run_dir)).append([Record(0, h.checkpoint(12))])
    ledger, told = refill(run_dir)
    assert (ledger.checkpoint_step, told) == (12, [])


def test_checkpoints_that_were_deleted_are_passed_over(run_dir, writer):
    shutil.rmtree(run_dir.checkpoint(8))
    run_dir.checkpoint(4).mkdir()
    report(writer, 12)

    assert refill(run_dir)[0].checkpoint_step == 4


def test_a_damaged_checkpoint_displaces_no_good_one(run_dir, writer):
    report(writer, 12)
    refill(run_dir)
    run_dir.checkpoint(13).mkdir()
    RecordingWriter(Recording(run_dir)).append([Record(0, h.checkpoint(13))])

    assert Retention(Recording(run_dir), None, 2).needless_checkpoints(13) == [run_dir.checkpoint(12)]


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_run_without_its_last_weights_is_not_finished(run_dir, writer, has_weights):
    writer.append([Record(0, RunFinished(step=14))])
    if has_weights:
        run_dir.inside(h.weights(14).path).mkdir(parents=True)

    assert refill(run_dir)[0].finished_step == (14 if has_weights else 0)


@pytest.mark.usefixtures("writer")
def test_a_damaged_manifest_of_the_checkpoint_does_not_lead_to_damage_far_behind(run_dir):
    recording = Recording(run_dir)
    manifest = recording.record(recording.manifests()[12]).event
    flip(run_dir, manifest)
    flip(run_dir, h.finished(0))
    run_dir.recording_index.unlink()

    ledger, _ = refill(run_dir)

    assert (ledger.checkpoint_step, list(ledger.steps)) == (8, [9, 10, 11])


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("first_lost", [h.finished(4), h.finished(27)], ids=["far behind", "after the checkpoint"])
def test_an_earlier_segment_that_ends_too_soon_is_not_taken_as_whole(run_dir, writer, first_lost, has_index):
    position = next(position for position, record in Recording(run_dir).history() if record.event == first_lost)
    writer.begin_segment("second", 0).append([Record(0, h.trained(14))])
    writer.sync()
    os.truncate(Segments(run_dir).path(1), segment_and_offset(position)[1])
    if not has_index:
        run_dir.recording_index.unlink()

    if first_lost.group == 4 and has_index:
        with pytest.raises(RecordingError, match=r"000001\.log has lost its end"):
            refill(run_dir)
    else:
        ledger, [told] = refill(run_dir)
        assert "000001.log has lost its end" in told
        assert ledger.running == dict.fromkeys(range(first_lost.group, first_lost.group // 2 * 2 + 2), "")
        assert_balanced(run_dir)


@pytest.mark.parametrize("last_kept", [2, 6, 10])
def test_a_recording_that_is_cut_short_of_every_checkpoint_on_the_disk_is_refused(run_dir, writer, last_kept):
    end = writer.recording.manifests()[last_kept + 1].position
    os.truncate(writer.path, segment_and_offset(end)[1])

    if last_kept < 8:
        with pytest.raises(RecordingError, match=r"000001\.log has lost its end\. The checkpoint of step 12 needs"):
            refill(run_dir)
    else:
        assert refill(run_dir)[0].checkpoint_step == 8


def add_a_step_with_a_file(run_dir, writer):
    """Record step 15, of one group whose payload is synced. Returns that payload's file."""
    files = PayloadFiles(run_dir)
    payload = files.write(f"groups/000000/{28:032x}", 0, [[np.arange(200, dtype=np.uint8)]])
    history = h.History(*(record.event for _, record in Recording(run_dir).history()))
    recorded = len(history.events)
    history.step(h.finished(28, payload))
    writer.append(Record(0, event) for event in history.events[recorded:])
    writer.sync()
    return files.path(payload)


@pytest.mark.parametrize("about_a_payload", [True, False])
def test_synced_payloads_are_read_only_after_a_report_about_one(run_dir, writer, about_a_payload):
    path = add_a_step_with_a_file(run_dir, writer)
    path.write_bytes(bytes(200))
    reported = run_dir.relative(path) if about_a_payload else h.weights(15).path
    writer.append([Record(0, DamageFound(path=reported, problem="it is damaged"))])

    assert refill(run_dir)[0].running == ({28: ""} if about_a_payload else {})


@pytest.mark.parametrize("lost", ["a payload", "a record", "the tail"])
def test_a_replay_that_has_lost_a_step_stops_since_nobody_would_commit_it_again(run_dir, writer, lost):
    path = add_a_step_with_a_file(run_dir, writer)
    run_dir.replay_plan.write_bytes(msgspec.json.encode(ReplayPlan(first_step=1, last_step=15, recorded={})))
    flip(run_dir, h.trained(15))  # A replay can make that record again.
    assert list(refill(run_dir)[0].steps) == [13, 14, 15]
    if lost == "a payload":
        path.unlink()
    elif lost == "a record":
        flip(run_dir, h.finished(27))
    else:
        Segments(run_dir).path(2).unlink()
        os.truncate(Segments(run_dir).path(1), segment_and_offset(writer.recording.manifests()[15].position)[1])

    with pytest.raises(RecordingError, match="replay into another --out"):
        refill(run_dir)


def test_a_refill_trusts_no_address_of_an_engine_that_had_joined(run_dir, writer):
    writer.append([Record(0, RosterChanged(engines=[JoinedEngine(name="joined-1-0", url="http://node:8100")]))])
    assert Recording(run_dir).ledger().roster

    ledger, _ = refill(run_dir)

    assert (ledger.roster, ledger.paused) == (None, True)


def test_a_refill_keeps_the_changed_settings_and_forgets_a_request_that_had_no_answer(run_dir, writer):
    changes = [SettingChange(step=3, key="trainer.lr", value=0.5, configured=0.002)]
    request = SettingsRequest(id="a", values={"trainer.lr": 9.0})
    writer.append([Record(0, SettingsChanged(changes=changes, request=request))])

    ledger, _ = refill(run_dir)

    assert ledger.settings == SettingsChanged(changes=changes)
