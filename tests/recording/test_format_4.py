"""The committed run of format 4, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from bus.recording.index import Index
from bus.recording.reader import Recording
from schemas.config.loading import load_config
from schemas.events import Rewound, RosterChanged
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, read_metrics, rollbus

FORMAT_4 = Path(__file__).parents[1] / "data" / "format-4"


@pytest.fixture
def recording(tmp_path):
    """A copy of the committed run: 6 steps of 4 groups of 4, with checkpoints at steps 5 and 6."""
    return shutil.copytree(FORMAT_4, tmp_path / "recorded")


def events_of(recording, kind):
    return [record.event for _, record in Recording(RunDir(recording)).history() if isinstance(record.event, kind)]


def test_its_books_balance_and_its_lineage_and_changes_are_shown(recording):
    books = json.loads(rollbus("audit", recording, "--json"))
    resumed, forked = events_of(recording, Rewound)
    timeline = rollbus("inspect", recording)

    assert (books["opened"], books["trained"], books["dropped"]) == (28, 24, {"superseded": 4})
    assert (resumed.step, resumed.changed_envs, resumed.parent) == (4, ["b"], None)
    assert (forked.step, Path(forked.parent.path).name) == (5, "parent")
    assert [engine.name for engine in events_of(recording, RosterChanged)[0].engines] == ["joined-1-0"]
    assert "trainer.lr = 0.002 from step 3" in timeline
    assert "trainer.eps: 1e-08 -> 1e-06" in timeline
    assert [line["lr"] for line in read_metrics(recording)] == [0.001] * 2 + [0.002] * 4
    assert "step_000006" in rollbus("verify", recording)


def test_its_index_is_made_again_with_the_same_history(recording):
    saved = Index.load(RunDir(recording))
    RunDir(recording).recording_index.unlink()
    made_again = Index.load(RunDir(recording))

    for topic in {mark.topic for mark in saved.all_marks}:
        assert [mark.position for mark in saved.marks(topic)] == [mark.position for mark in made_again.marks(topic)]
    assert json.loads(rollbus("inspect", recording, "--step", 6, "--json"))["groups"]


def test_its_rollouts_name_their_engines_and_their_tasks(recording, tmp_path):
    rollbus("export", recording, "--out", tmp_path / "rollouts.parquet")

    rows = [row for row in pyarrow.parquet.read_table(tmp_path / "rollouts.parquet").to_pylist() if not row["dropped"]]
    assert len(rows) == 24 * 4
    assert {name for row in rows for name in row["engines"]} == {"engine-0", "joined-1-0"}
    assert all(row["answer"] == str(row["task"] % 10) for row in rows)


def test_rescoring_finds_the_steps_from_before_its_reward_was_changed(recording):
    assert json.loads(rollbus("rescore", recording, "--json"))["first_step"] == 1
    assert json.loads(rollbus("rescore", recording, "--json", "--from", 5))["first_step"] is None


def test_a_fork_from_before_its_reward_was_changed_finds_the_old_function_where_the_file_is_now(recording, tmp_path):
    rollbus("fork", recording, "--step=4", "--out", tmp_path / "fork", "--no-run")

    assert load_config(tmp_path / "fork" / "config.toml").env["b"].reward == f"{recording}/reward.py:below"


@pytest.mark.runs
def test_a_fork_of_it_trains_its_steered_steps_again_and_goes_on(recording, launch):
    run = launch("max_steps=5", command=("fork", recording, "--step", "4"))

    assert run.wait() == 0, run.output
    assert assert_whole(run, 5)["trained"] == 20
    assert run.metrics[4]["mismatch_kl"] < 1e-6


@pytest.mark.runs
def test_it_resumes(recording, launch):
    run = launch("max_steps=7", command=("run", recording / "config.toml"), out=recording.name)

    assert run.wait() == 0, run.output
    assert "changes the run" not in run.output
    assert assert_whole(run, 7)["trained"] == 28
