"""The committed run of format 3, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import pytest

from bus.recording.index import Index
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, read_metrics, rollbus

FORMAT_3 = Path(__file__).parents[1] / "data" / "format-3"


@pytest.fixture
def recording(tmp_path):
    """A copy of the committed run: 4 steps of 4 groups of 4, with checkpoints at steps 2 and 4."""
    return shutil.copytree(FORMAT_3, tmp_path / "recorded")


def test_its_books_balance_and_its_damaged_checkpoint_has_left_the_history(recording):
    books = json.loads(rollbus("audit", recording, "--json"))
    timeline = json.loads(rollbus("inspect", recording, "--json"))["timeline"]
    by_step = {entry["step"]: entry["metrics"] for entry in timeline if entry["kind"] == "step"}

    assert (books["opened"], books["trained"], books["dropped"]) == (18, 16, {"env_failed": 2})
    assert list(by_step.values()) == read_metrics(recording)
    assert [entry["step"] for entry in timeline if entry["kind"] == "checkpoint"] == [2, 4]
    assert [entry["path"] for entry in timeline if entry["kind"] == "damage"] == ["checkpoints/step_000003"]
    assert "step_000004" in rollbus("verify", recording)


def test_its_index_is_what_its_recording_gives(recording):
    saved = Index.load(RunDir(recording))
    RunDir(recording).recording_index.unlink()
    made_again = Index.load(RunDir(recording))

    assert (saved.all_marks, saved.abandoned) == (made_again.all_marks, made_again.abandoned)


def test_a_dropped_group_shows_its_task_and_transcripts(recording):
    dropped = [json.loads(line) for line in rollbus("export", recording, "--dropped").splitlines()]
    steps = [json.loads(rollbus("inspect", recording, "--step", step, "--json")) for step in range(1, 5)]
    listed = {drop["group"]: (step["step"], drop["task"]) for step in steps for drop in step["drops"]}
    shown = rollbus("inspect", recording, "--group", 4)

    assert [(each["group"], each["prompt"], each["answer"]) for each in dropped] == [(4, "000", "0"), (10, "000", "0")]
    assert [passage["text"] for passage in dropped[0]["transcripts"][0]] == ["000=", "302"]
    assert json.loads(rollbus("inspect", recording, "--group", 4, "--json")) == dropped[0]
    assert "this task always fails" in shown
    assert "'302'" in shown
    assert [task for _, task in listed.values()] == [0, 0]
    assert json.loads(rollbus("export", recording, "--dropped", "--step", listed[10][0])) == dropped[1]
    assert len(rollbus("export", recording).splitlines()) == 16 * 4


@pytest.mark.runs
def test_it_replays_from_its_checkpoint_to_the_same_losses(recording, launch):
    expected = read_metrics(recording)[2:]

    run = launch(command=("replay", recording, "--from", "3"))

    assert run.wait() == 0, run.output
    for name in "step", "loss", "grad_norm":
        assert [line[name] for line in run.metrics] == pytest.approx([line[name] for line in expected], abs=1e-4)


@pytest.mark.runs
def test_it_resumes(recording, launch):
    run = launch("max_steps=5", command=("run", recording / "config.toml"), out=recording.name)

    assert run.wait() == 0, run.output
    assert assert_whole(run, 5)["trained"] == 20
