"""Tasks that block or kill their worker, under a real supervisor."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from bus.payload_files import PayloadFiles
from bus.recording.evaluations import read_summaries
from deploy.inspection.dropped import dropped_view
from deploy.planning.probes import HeartbeatProbe
from deploy.planning.process_spec import Lifetime, ProcessSpec
from deploy.supervision.failures import ProcessFailed
from deploy.supervision.supervisor import Supervisor
from producers.envs.mixture import load_mixture
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.config.supervisor import SupervisorConfig
from schemas.events import GroupDropped
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import assert_whole, recorded
from tests.waiting import eventually

HERE = Path(__file__).parent


@pytest.fixture
def worker(run_dir):
    """`await worker.run(*hows)`: supervise `task_runner.py` to its end, and return its drops by task."""

    async def run(*hows, max_restarts=1, silence_timeout_s=600):
        command = [sys.executable, str(HERE / "task_runner.py"), str(run_dir.path), *hows]
        spec = ProcessSpec(
            name="worker",
            role="rollouts",
            node="here",
            command=command,
            lifetime=Lifetime.REQUIRED,
            probe=HeartbeatProbe(("worker",)),
            env={"PYTHONPATH": str(HERE.parents[1])},
        )
        config = SupervisorConfig(max_restarts=max_restarts, silence_timeout_s=silence_timeout_s)
        with Path(os.devnull).open() as lifeline:
            await Supervisor(
                [spec], config, run_dir, lifeline=lifeline.fileno(), say=worker.said.append, on_change=note
            ).run(asyncio.Event())
        outcomes = json.loads((run_dir.path / "outcomes.json").read_text())
        return {task: outcome for task, outcome in enumerate(outcomes) if outcome}

    def note(entries):
        worker.pids += [entry.pid for entry in entries]

    worker = SimpleNamespace(run=run, said=[], pids=[])
    return worker


async def test_a_task_that_crashes_its_worker_is_dropped_and_named_and_stays_dropped(worker, run_dir):
    drops = await worker.run("-", "segfaults in a task", "-")

    assert drops.keys() == {1}
    assert drops[1].startswith("worker_killed: worker was ended by signal 11")
    assert "task 1 of the environment env, which will run again" in worker.said[0]
    assert worker.said[1].startswith("dropping task 1 of the environment env, which kills its worker")
    assert "in segfaults" in worker.said[1]
    assert [path.name for path in run_dir.bad_tasks.iterdir()] == ["env.1.json"]

    assert await worker.run("-", "segfaults in a task", "-") == drops
    assert len(worker.said) == 2


@pytest.mark.runs
@pytest.mark.parametrize(
    ("how", "reason"),
    [("holds_the_gil", "worker_blocked"), ("is_killed", "worker_killed"), ("exits in a thread", "worker_killed")],
)
async def test_only_the_culprit_is_dropped_however_it_ends_its_worker(worker, how, reason):
    hows = ["-", "-", "-", how, "-", "-"]

    drops = await worker.run(*hows, silence_timeout_s=3 if reason == "worker_blocked" else 600)

    assert {task: drop.partition(":")[0] for task, drop in drops.items()} == {3: reason}
    assert how == "is_killed" or f"in {how.split()[0]}" in worker.said[-1]


@pytest.mark.runs
async def test_a_worker_that_is_frozen_or_killed_from_outside_blames_no_task(worker, run_dir):
    waiting = run_dir.path / "waiting"
    running = asyncio.create_task(worker.run("waits", max_restarts=100, silence_timeout_s=2))
    for number in signal.SIGSTOP, signal.SIGKILL, signal.SIGSTOP:
        await eventually(waiting.exists)
        waiting.unlink()
        os.kill(worker.pids[-1], number)
    await eventually(waiting.exists)
    (run_dir.path / "go").touch()

    assert await running == {}
    assert not any("dropping" in line for line in worker.said)


@pytest.mark.runs
async def test_a_worker_that_tasks_keep_killing_ends_the_run_at_last(worker, monkeypatch):
    monkeypatch.setattr("deploy.supervision.task_watch._FREE_RESTARTS_FACTOR", 1)

    with pytest.raises(ProcessFailed, match=r"supervisor\.max_restarts"):
        await worker.run("exits", "exits")


async def test_with_no_restart_allowed_a_task_that_kills_its_worker_is_named_and_ends_the_run(worker):
    with pytest.raises(ProcessFailed, match=r"after 0 restarts \(supervisor\.max_restarts\)"):
        await worker.run("-", "exits", max_restarts=0)

    assert "task 1 of the environment env" in worker.said[0]


@pytest.mark.runs
def test_a_run_and_its_resume_outlive_bad_tasks_in_training_and_in_evaluation(launch):
    def poisoned(count, task, how):
        return f'{{type="{HERE}/bad_tasks_env.py:Poisoned",args={{count={count},bad={{{task}="{how}"}}}}}}'

    settings = [
        f"env.reverse={poisoned(10, 7, 'exits')}",
        f"eval.env.held={poisoned(3, 1, 'segfaults')}",
        *("packer.groups_per_step=8", "rollouts.worker_timeout_s=1", "supervisor.max_restarts=1"),
        "inference.deployment.engines_per_node=1",
    ]
    run = launch(*settings, "max_steps=3")
    assert run.wait() == 0, run.output
    assert run.output.count("dropping task 7 of the environment reverse") == 1
    assert run.output.count("dropping held-out task 1 of the environment held") == 1

    resumed = launch(*settings, "max_steps=5")
    assert resumed.wait() == 0, resumed.output
    assert "while it ran" not in resumed.output

    books, run_dir = assert_whole(resumed, 5), RunDir(run.out)
    assert books["dropped"].keys() - {"stale"} == {"worker_killed"}
    drops = [drop for drop in recorded(run, GroupDropped) if drop.reason != "stale"]
    assert {drop.task for drop in drops} == {7}
    assert len(drops) >= 4
    config = load_config(demo_config_path(), settings)
    view = dropped_view(PayloadFiles(run_dir), drops[-1])
    assert view["prompt"] == load_mixture(config.env, {}, config.rollouts, 0).envs["reverse"].tasks[7].prompt
    assert "in exits" in view["stack"]
    for summary in read_summaries(run_dir):
        assert (summary.metrics["eval/held/tasks"], summary.metrics["eval/held/failed/worker_killed"]) == (2, 1)
