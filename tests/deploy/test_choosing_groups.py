"""Whole runs in which groups are slow, have no signal, or are skipped."""

import json
import os
import signal
from pathlib import Path

import pytest

from schemas.events import GroupFinished
from tests.deploy.launching import assert_whole, recorded, rollbus

pytestmark = pytest.mark.runs

ENVIRONMENTS = Path(__file__).with_name("flaky_env.py")
ONE_ENGINE = "inference.deployment.engines_per_node=1"


def test_slow_groups_are_all_trained_within_the_lag_also_when_a_worker_is_killed(launch):
    settings = ["max_steps=12", "packer.groups_per_step=8", "rollouts.processes=2", "rollouts.worker_timeout_s=2"]
    run = launch(f"env.reverse.type={ENVIRONMENTS}:QuarterSlow", ONE_ENGINE, *settings, held_before=10)
    run.wait_until(lambda: len(run.metrics) >= 3, "three steps")

    os.kill(run.processes["rollouts-0"]["pid"], signal.SIGKILL)
    run.release()

    assert run.wait() == 0, run.output
    totals = assert_whole(run, 12)
    assert (totals["opened"], totals["trained"], totals["dropped"]) == (96, 96, {})
    assert len({event.group for event in recorded(run, GroupFinished) if event.task % 4 == 0}) > 15
    assert max(line["policy_lag_max"] for line in run.metrics) == 1
    assert sum(line["straggler_wait_s"] for line in run.metrics) > 0


def test_a_run_with_no_signal_left_checkpoints_and_ends_saying_so_and_can_be_resumed(launch):
    settings = [f"env.reverse.type={ENVIRONMENTS}:SoonSolved", ONE_ENGINE, "env.reverse.holdout=4", "max_steps=3"]
    settings += ["packer.groups_per_step=4", "rollouts.group_size=8", "rollouts.drop_window=20", "trainer.ranks=2"]

    run = launch(*settings, "packer.drop_no_signal=true")

    assert run.wait() == 0, run.output
    assert "no signal is left, so the run ends at step 2" in run.output
    assert f"checkpoint: {run.out}/checkpoints/step_000002" in run.output
    assert "final weights:" in run.output
    assert [json.loads(line)["step"] for line in (run.out / "eval.jsonl").read_text().splitlines()] == [0, 2]
    assert json.loads(rollbus("audit", run.out, "--json"))["trained"] == 8

    resumed = launch(*settings, "trainer.ranks=1")
    assert resumed.wait() == 0, resumed.output
    assert_whole(resumed, 3)


def test_tasks_found_easy_stay_skipped_after_a_resume_and_a_kill_and_the_run_replays(launch):
    settings = [f"env.reverse.type={ENVIRONMENTS}:HalfTrivial", "env.reverse.args.digits=1", ONE_ENGINE]
    settings += ["env.reverse.difficulty.easy_weight=0.01", "packer.groups_per_step=2", "packer.max_policy_lag=0"]
    settings += ["checkpoint.every=2", "rollouts.drop_window=10", "rollouts.max_drop_fraction=0.2"]
    settings += ["rollouts.worker_timeout_s=2"]
    first = launch(*settings, "max_steps=10")
    assert first.wait() == 0, first.output

    # The broker has gone with the first launch, and the results of the easy tasks are behind the checkpoint.
    run = launch(*settings, "max_steps=40", held_before=25)
    run.wait_until(lambda: len(run.metrics) >= 12, "twelve steps")
    os.kill(run.processes["rollouts-0"]["pid"], signal.SIGKILL)
    run.release()

    assert run.wait() == 0, run.output
    assert assert_whole(run, 40)["dropped"].keys() == {"skipped_easy"}
    easy = {event.group: event.task for event in recorded(run, GroupFinished) if event.task % 2 == 0}
    # Each is sampled on its first turn, and on about one in a hundred of its 15 later ones.
    assert set(easy.values()) == {0, 2, 4, 6, 8}
    assert len(easy) <= 7

    replay = launch(command=("replay", run.out), out="replay")
    assert replay.wait() == 0, replay.output
    assert [line["loss"] for line in replay.metrics] == pytest.approx([line["loss"] for line in run.metrics], abs=1e-6)
