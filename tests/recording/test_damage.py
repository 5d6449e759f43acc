"""The commands that read a recording, when it is damaged."""

import json

import pytest
from msgspec.structs import replace

from bus.payload_files import PayloadFiles
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import Record, Segments, segment_and_offset
from bus.recording.writer import RecordingWriter
from schemas.events import GroupFinished, StepTrained
from schemas.runtime.run_dir import RunDir
from tests.bus import histories as h
from tests.deploy.launching import rollbus


def zero(recording, kind):
    """Put a hole into the first record of `kind`."""
    run_dir = RunDir(recording)
    position = next(position for position, record in Recording(run_dir).history() if isinstance(record.event, kind))
    with Segments(run_dir).path(1).open("r+b") as file:
        file.seek(segment_and_offset(position)[1])
        file.write(bytes(40))


@pytest.mark.parametrize("has_index", [True, False])
def test_damage_to_the_first_step_blocks_only_what_needs_that_step(recording, has_index):
    last_step = rollbus("inspect", recording, "--step", 4)
    if has_index:
        RecordingWriter(Recording(RunDir(recording))).sync()
    zero(recording, GroupFinished)

    for command in ["audit"], ["inspect", "--step", 1], ["export", "--step", 1], ["export"]:
        assert "000001.log is damaged in the record at byte" in rollbus(command[0], recording, *command[1:], code=2)
    assert rollbus("inspect", recording, "--step", 4) == last_step
    assert "finished at step 4" in rollbus("inspect", recording)
    rollbus("report", recording)
    assert "Best rollouts" in (recording / "report.html").read_text()


def test_a_hole_in_the_unsynced_tail_leaves_the_steps_before_it_to_every_command(recording, tmp_path):
    path = Segments(RunDir(recording)).path(1)
    end = path.stat().st_size
    RecordingWriter(Recording(RunDir(recording))).append([Record(0, h.trained(step)) for step in (5, 6)])
    with path.open("r+b") as file:
        file.seek(end)
        file.write(bytes(20))

    timeline = json.loads(rollbus("inspect", recording, "--json"))["timeline"]

    assert [entry["step"] for entry in timeline if entry["kind"] == "step"] == [1, 2, 3, 4]
    assert "the books balance" in rollbus("audit", recording)
    assert "steps 3 to 4" in rollbus("export", recording, "--bundle", "--step", 4, "--out", tmp_path / "bundle")


def test_an_export_leaves_out_a_group_that_was_not_trained_on_and_has_a_hole_in_its_payload(recording):
    run_dir, before = RunDir(recording), rollbus("export", recording)
    (like, *_), group = History(run_dir).groups_of(1), Recording(run_dir).ledger().opened
    payload = replace(like.payload, name=f"groups/000000/{group:032x}", inline=None)
    path = PayloadFiles(run_dir).path(payload)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(payload.size))
    events = h.opened(group), replace(like, group=group, payload=payload)
    RecordingWriter(Recording(run_dir)).begin_segment("next", 0).append(Record(0, event) for event in events)

    assert rollbus("export", recording) == before


def test_the_timeline_goes_on_past_a_record_that_it_cannot_read(recording):
    zero(recording, StepTrained)

    timeline = json.loads(rollbus("inspect", recording, "--json"))["timeline"]

    assert [entry["step"] for entry in timeline if entry["kind"] == "step"] == [2, 3, 4]
