"""The committed run of format 2, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import pytest

from bus.recording.reader import Recording
from schemas.events import CheckpointRequested
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, read_metrics, rollbus

FORMAT_2 = Path(__file__).parents[1] / "data" / "format-2"


@pytest.fixture
def recording(tmp_path):
    """A copy of the committed run: 4 steps of 4 groups of 4, with checkpoints at steps 2 and 4."""
    return shutil.copytree(FORMAT_2, tmp_path / "recorded")


def test_its_books_balance_and_its_events_decode(recording):
    books = json.loads(rollbus("audit", recording, "--json"))
    timeline = json.loads(rollbus("inspect", recording, "--json"))["timeline"]
    events = [record.event for _, record in Recording(RunDir(recording)).history()]

    assert (books["steps"], books["opened"], books["trained"], books["trained_twice"]) == (4, 16, 16, 0)
    assert [entry["metrics"] for entry in timeline if entry["kind"] == "step"] == read_metrics(recording)
    assert CheckpointRequested() in events


def test_it_exports_each_rollouts_parts_and_returns(recording):
    rollouts = [json.loads(line) for line in rollbus("export", recording, "--step", 1).splitlines()]

    assert len(rollouts) == 16
    assert sum(rollout["reward"] for rollout in rollouts) / 16 == pytest.approx(
        read_metrics(recording)[0]["reward_mean"]
    )
    for rollout in rollouts:
        assert rollout["turn_returns"] == pytest.approx([rollout["reward"], rollout["metrics"]["odd"]])


@pytest.mark.runs
def test_it_replays_from_its_checkpoint_to_the_same_losses_without_its_teacher(recording, launch):
    expected = read_metrics(recording)[2:]
    shutil.rmtree(recording / "teacher")

    run = launch(command=("replay", recording, "--from", "3"))

    assert run.wait() == 0, run.output
    for name in "step", "loss", "grad_norm", "teacher_kl", "ref_kl":
        assert [line[name] for line in run.metrics] == pytest.approx([line[name] for line in expected], abs=1e-4)


@pytest.mark.runs
def test_it_resumes(recording, launch):
    run = launch("max_steps=5", command=("run", recording / "config.toml"), out=recording.name)

    assert run.wait() == 0, run.output
    assert assert_whole(run, 5)["trained"] == 20
