import shutil

import pytest

from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from deploy.startup.final_weights import final_weights, set_aside
from schemas.errors import RunError
from schemas.events import RunFinished, WeightsPublished
from schemas.runtime.checksums import CHECKSUM_FILE, hash_files, list_files, write_checksums
from schemas.runtime.mode import RunMode
from tests.damaging import flip
from tests.deploy.launching import rollbus

MODE = RunMode("train", 2)


def finish(run_dir, *, checksums=True):
    """Make `run_dir` a finished LoRA run's, and return its final weights."""
    weights = run_dir.published_weights("2-0000abcd")
    (weights / "adapter").mkdir(parents=True)
    run_dir.checkpoint(2).mkdir(parents=True)
    for name in "config.json", "model.safetensors", "adapter/adapter_model.safetensors":
        (weights / name).write_text(name)
    checksum = write_checksums(weights, hash_files(weights, list_files(weights))) if checksums else ""
    events = (
        WeightsPublished(label=weights.name, path=run_dir.relative(weights), checksum=checksum),
        RunFinished(step=2),
    )
    RecordingWriter(Recording(run_dir)).begin_segment("", 0).append([Record(0, event) for event in events])
    return weights


@pytest.mark.parametrize("name", ["model.safetensors", "adapter/adapter_model.safetensors", CHECKSUM_FILE])
def test_damaged_final_weights_are_named_and_moved_aside_but_kept(run_dir, name):
    weights = finish(run_dir)
    assert final_weights(run_dir, MODE).damage is None
    flip(weights / name)

    notice = set_aside(final_weights(run_dir, MODE))

    assert f"{weights / name} fails its checksum" in notice
    assert [path.name for path in run_dir.weights.iterdir()] == ["damaged-2-0000abcd"]
    assert set_aside(final_weights(run_dir, MODE)).endswith(f"{weights} is missing")


def test_older_final_weights_pass_unless_a_power_cut_has_emptied_a_file(run_dir):
    weights = finish(run_dir, checksums=False)
    assert final_weights(run_dir, MODE).damage is None

    (weights / "config.json").write_text("")

    assert final_weights(run_dir, MODE).damage.endswith("config.json is empty")


def test_without_a_checkpoint_damaged_final_weights_stay_where_they_are(run_dir):
    flip(finish(run_dir) / "config.json")
    shutil.rmtree(run_dir.checkpoints)

    with pytest.raises(RunError, match="no checkpoint to export them from"):
        final_weights(run_dir, MODE)


def test_verify_checks_a_run_or_a_copied_model(run_dir, tmp_path):
    copy = shutil.copytree(finish(run_dir), tmp_path / "copy")
    flip(copy / "model.safetensors")

    assert [line.rpartition(": ")[2] for line in rollbus("verify", run_dir.path).splitlines()] == [
        f"has no {CHECKSUM_FILE}",
        "whole",
    ]
    assert f"{copy / 'model.safetensors'} fails its checksum" in rollbus("verify", copy, code=1)
    assert "nothing in" in rollbus("verify", run_dir.checkpoint(2), code=2)
