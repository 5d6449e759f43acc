"""What a refill makes of a run whose files are damaged."""

import shutil

import pytest

from bus.payloads import PayloadFiles
from bus.recording.audit import audit
from bus.recording.reader import Recording
from bus.recording.segments import Record, Segments, segment_and_offset
from bus.recording.writer import RecordingWriter
from consumers.recorder.refill import plan_refill
from consumers.recorder.trimming import Retention
from schemas.errors import RecordingError
from schemas.events import DamageFound, PauseSet, RunFinished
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
