"""A real run through an operator's pause, the loss of everything but its directory, and a replay."""

import json
import shutil
import subprocess
import sys
import time

import psutil
import pytest

from schemas.events import GroupsOpened
from schemas.runtime.live import read_heartbeats
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import alive, assert_whole, recorded, rollbus
from tests.waiting import wait_until

SMALL = ["inference.deployment.engines_per_node=1", "packer.groups_per_step=8"]


@pytest.mark.runs
def test_a_pause_outlasts_restarts_and_every_time_out_and_a_worker_can_join(launch):
    run = launch("max_steps=40", "rollouts.timeout_s=30", "rollouts.worker_timeout_s=2", *SMALL, held_before=20)
    run.wait_until(lambda: run.metrics, "a step")

    assert rollbus("pause", run.out) == "paused\n"
    paused_at = time.monotonic()
    run.release()
    joiner = subprocess.Popen([sys.executable, "-m", "producers.rollouts", "--out", run.out, "--name", "joiner"])
    try:
        for name in "engine_admin", "nats":
            psutil.Process(run.processes[name]["pid"]).kill()
        run.wait_until(lambda: run.output.count("; restart") == 2, "the restarts")
        opened = recorded(run, GroupsOpened)
        time.sleep(max(0, paused_at + 31 - time.monotonic()))
        assert recorded(run, GroupsOpened) == opened
        assert json.loads(rollbus("status", run.out, "--json"))["progress"]["paused"]
        assert rollbus("resume", run.out) == "resumed\n"

        assert run.wait() == 0, run.output
    finally:
        joiner.kill()
        joiner.wait()
    assert assert_whole(run, 40)["dropped"].keys() <= {"stale"}
    assert any(event.worker.startswith("joiner") for event in recorded(run, GroupsOpened))
    assert "no training run is live" in rollbus("pause", run.out, code=2)


@pytest.mark.runs
def test_a_moved_copy_of_a_killed_run_goes_on_and_replays_to_the_same_losses(launch, tmp_path):
    settings = ["max_steps=20", "checkpoint.every=4", "checkpoint.keep=9", "bus.spill_bytes=0", *SMALL]
    killed = launch(*settings, held_before=16)
    killed.wait_until(lambda: len(killed.metrics) >= 6, "a step past the checkpoint")
    processes = killed.descendants()
    killed.process.kill()
    wait_until(lambda: not any(map(alive, processes)))
    # The broker's store has gone too. Importing transformers may make torch's cache directory.
    assert not [path for path in killed.tmp.iterdir() if not path.name.startswith("torchinductor_")]
    shutil.copytree(killed.out, tmp_path / "moved")
    shutil.rmtree(killed.out)

    run = launch(*settings, out="moved")

    assert run.wait() == 0, run.output
    books = assert_whole(run, 20)
    tasks = {line["group"]: line["task"] for line in map(json.loads, rollbus("export", run.out).splitlines())}
    assert len(set(tasks.values())) == len(tasks) >= books["trained"] == 160

    same = launch(command=("replay", run.out), out="same")
    what_if = launch("trainer.lr=0.02", command=("replay", run.out, "--from", "10", "--to", "12"), out="what-if")
    assert (same.wait(), what_if.wait()) == (0, 0), same.output + what_if.output
    assert not list((same.out / "logs").glob("engine*"))
    for name in "loss", "grad_norm", "tokens":
        assert [line[name] for line in same.metrics] == pytest.approx([line[name] for line in run.metrics], abs=1e-6)
    assert [line["step"] for line in what_if.metrics] == [9, 10, 11, 12]
    assert what_if.metrics[0]["loss"] == pytest.approx(run.metrics[8]["loss"], abs=1e-6)
    recorded_losses = [line["loss"] for line in run.metrics[9:12]]  # Any one of them may be met again by chance.
    assert [line["loss"] for line in what_if.metrics[1:]] != pytest.approx(recorded_losses, abs=1e-4)
    assert "loss of 4 steps differs from the recording" in what_if.output


@pytest.mark.runs
def test_a_killed_rank_restarts_its_group_and_one_rank_replays_the_same_gradients(launch):
    run = launch(
        "max_steps=10",
        "checkpoint.every=3",
        "trainer.ranks=2",
        "trainer.expert_parallel=2",
        "trainer.loss.entropy_bonus=0",  # So that samples without an advantage are skipped.
        "trainer.context_parallel=2",
        "trainer.offload_optimizer=true",
        "packer.max_tokens=48",
        *SMALL,
        held_before=10,
    )
    run.wait_until(lambda: len(run.metrics) >= 4, "a step past the checkpoint")

    psutil.Process(read_heartbeats(RunDir(run.out))["trainer-rank1"][0].pid).kill()
    run.release()

    assert run.wait() == 0, run.output
    assert "trainer was ended by signal 9" in run.output or "trainer exited" in run.output
    assert_whole(run, 10)
    one_rank = ["trainer.ranks=1", "trainer.expert_parallel=1", "trainer.context_parallel=1"]
    plain = ["trainer.share_prefixes=false", "trainer.skip_zero_advantages=false", "trainer.offload_optimizer=false"]
    same = launch(*one_rank, *plain, command=("replay", run.out), out="same")
    other = launch(
        *one_rank,
        "trainer.loss.type=cispo",
        "packer.advantage=mean",
        command=("replay", run.out, "--to", "2"),
        out="other",
    )
    assert (same.wait(), other.wait()) == (0, 0), same.output + other.output
    norms = [line["grad_norm"] for line in run.metrics]
    assert [line["grad_norm"] for line in same.metrics] == pytest.approx(norms, rel=1e-4)
    assert any(line["skipped_samples"] for line in run.metrics)
    assert all(
        ours["computed_tokens"] < its["computed_tokens"] for ours, its in zip(run.metrics, same.metrics, strict=True)
    )
    assert other.metrics[0]["grad_norm"] != pytest.approx(norms[0], rel=0.01)
