"""What the launcher and `rollbus status` say of a start, from the files that its services write."""

import os
import socket
import time

import pytest

from consumers.engine_admin.client import AdminClient
from deploy.console.display import PlainLines
from deploy.console.run_view import RunView
from deploy.planning.topology import Placement
from schemas.errors import EngineError
from schemas.runtime import live
from schemas.runtime.live import Addresses, EngineAddress, EngineProgress, HeartbeatRecord, ProcessEntry, Progress
from schemas.runtime.mode import RunMode
from tests.deploy.launching import rollbus, write_metrics

LOADING = {
    "engine-0": "not ready yet (no answer from http://e/health), see engine-0.log",
    "router": "waiting for engine-0",
}


@pytest.fixture
async def unanswered():
    """What the engine admin reports of an engine whose port is not open."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        client = AdminClient(EngineAddress("engine-0", f"http://127.0.0.1:{closed.getsockname()[1]}"), "secret", 5)
        with pytest.raises(EngineError) as raised:
            await client.check_in("out")
    return str(raised.value)


@pytest.fixture
def watch(run_dir, monkeypatch, capsys):
    """Make a launcher's view, and return a function that lets seconds pass and gives the lines printed in them."""
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    for module in "display", "run_view":
        monkeypatch.setattr(f"deploy.console.{module}.time", clock)

    def watch(mode="train"):
        placement = Placement(RunMode(mode, 5), (), None, None, Addresses(url="http://router", engines=[]))
        view = RunView(run_dir, placement, PlainLines(), 1800)

        async def during(seconds, starting):
            for _ in range(seconds):
                clock.now += 1
                await view.refresh(starting)
            return capsys.readouterr().out.splitlines()

        return during

    return watch


def write_waits(run_dir, waits):
    for number, (name, what) in enumerate(waits.items()):
        pid = 1 if name == "trainer" else 100 + number
        live.write_heartbeat(run_dir, name, HeartbeatRecord(role=name.split("-")[0], pid=pid, waiting_for=what))


def write_start(run_dir, problem):
    live.write_progress(run_dir, Progress(max_steps=5, engines=[EngineProgress("engine-0", None, problem, True)]))
    workers = {f"rollouts-{number}": "the trainer to load its model" for number in range(9)}
    write_waits(run_dir, {"engine_admin": f"an engine: {problem}", **workers})


async def test_a_healthy_start_says_its_stage_and_no_wait_or_failed_call(watch, run_dir, unanswered):
    during = watch()
    write_start(run_dir, unanswered)
    lines = await during(25, LOADING) + await during(15, {})
    live.write_progress(run_dir, Progress(max_steps=5, engines=[EngineProgress("engine-0", "0-00000000")]))
    lines += await during(15, {})

    assert lines == [
        "starting engine-0, router (0:00:10)",
        "every process is up; the URL for generation is http://router",
        "loading the model (0:00:10)",
        "working on step 1 (0:00:10)",
    ]


async def test_a_start_that_does_not_advance_says_what_it_waits_for_and_why(watch, run_dir, unanswered):
    during = watch()
    write_start(run_dir, unanswered)

    assert (await during(125, LOADING))[-4:] == [
        "starting engine-0, router (0:02:00)",
        f"  engine-0: {LOADING['engine-0']}",
        "  router: waiting for engine-0",
        "  rollouts-0, rollouts-1, rollouts-2, rollouts-3, rollouts-4 and 4 more: waiting for the trainer to load its model",
    ]


async def test_an_engine_that_only_the_admin_cannot_reach_is_shown_with_the_failed_call(watch, run_dir, unanswered):
    during = watch()
    write_start(run_dir, unanswered)

    assert f"  engine-0: not serving yet: {unanswered}" in await during(125, {})


async def test_a_resume_does_not_show_the_progress_of_the_launch_before(watch, run_dir):
    live.write_progress(run_dir, Progress(step=3, max_steps=5, warnings=["old"]))

    assert await watch()(15, {"trainer": "starting"}) == ["starting trainer (0:00:10)"]


async def test_a_long_evaluation_shows_its_count_and_is_no_stall(watch, run_dir):
    write_waits(run_dir, {"evaluator": "rollouts; 3 of 9 tasks are done"})

    lines = await watch("evaluate")(200, {})

    assert {line.partition(" (")[0] for line in lines[1:]} == {"evaluating: 3 of 9 tasks are done"}


def launch(run_dir, seconds_ago):
    live.write_processes(
        run_dir, [ProcessEntry("engine-0", "engine", 99, "http://e"), ProcessEntry("trainer", "trainer", 1, None)]
    )
    run_dir.live.mkdir(exist_ok=True)
    run_dir.launched_config.touch()
    backdate(run_dir.launched_config, seconds_ago)


def backdate(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_status_shows_the_waits_of_a_start_only_once_it_is_slow(run_dir, unanswered):
    write_start(run_dir, unanswered)
    launch(run_dir, 20)
    healthy = rollbus("status", run_dir.path)
    launch(run_dir, 200)
    slow = rollbus("status", run_dir.path)

    assert healthy.startswith("starting\nstep 0/5\n  engine-0 ")
    assert "waiting" not in healthy
    assert "answer" not in healthy
    assert "no new step for 0:03:2" in slow
    assert "no answer yet from http://e, see logs/engine-0.log" in slow
    assert slow.count("waiting for the trainer to load its model") == 9


@pytest.mark.parametrize(("seconds", "waits"), [(0, []), (100, ["rollouts"]), (130, ["rollouts", "workers"])])
def test_status_shows_no_stale_wait_then_the_trainers_and_in_a_stall_all(run_dir, seconds, waits):
    launch(run_dir, 1000)
    live.write_progress(run_dir, Progress(step=3, max_steps=5, metrics={"step_s": 60}))
    write_waits(run_dir, {"packer-0": "workers", "trainer": "rollouts"})
    write_metrics(run_dir.path, 3)
    backdate(run_dir.metrics, seconds)

    lines = rollbus("status", run_dir.path).splitlines()

    assert lines[0] == "running"
    assert [line.split("waiting for ")[1] for line in lines if "waiting for" in line] == waits
