"""The launcher as a user meets it, over the real broker and router, with stand-ins for what needs torch."""

import json
import os
import pty
import signal
import socket
import subprocess
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import httpx
import psutil
import pytest
from click.testing import CliRunner

from deploy.cli.main import main
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from tests.deploy.launching import FREE_PORTS, alive, listening
from tests.waiting import wait_until

ROLES = {"nats", "router", "engine", "rollouts", "packer", "trainer", "engine_admin", "recorder", "monitor"}
INFERENCE = ("inference", demo_config_path())


@pytest.fixture
def launch(launch):
    return partial(launch, stand_ins=True)


def status_of(run):
    return json.loads(CliRunner().invoke(main, ["status", str(run.out), "--json"]).output)


def test_two_runs_at_once_finish_apart_and_leave_nothing(launch):
    run, other = launch("max_steps=3", out="it's $a run"), launch(out="other")
    processes, others = run.wait_until_up().processes, other.wait_until_up().processes
    descendants = run.descendants()
    urls = {entry["url"] for entry in processes.values()} - {None}

    assert {entry["role"] for entry in processes.values()} == ROLES
    assert len(urls) == 4
    assert urls.isdisjoint(entry["url"] for entry in others.values())
    assert psutil.Process(processes["nats"]["pid"]).name() == "nats-server"
    assert load_config(run.out / "config.toml").max_steps == 3
    assert status_of(run)["url"] == processes["router"]["url"]
    assert status_of(run)["waiting"]["trainer"] == "the end"

    credential = (run.out / "credential").read_text()
    assert not any(credential in " ".join(process.cmdline()) for process in descendants)
    assert [path.stat().st_mode & 0o077 for path in run.tmp.glob("*/nats.conf")] == [0]
    with socket.create_connection(("127.0.0.1", urlsplit(processes["nats"]["url"]).port)) as stranger:
        stranger.sendall(b"CONNECT {}\r\nPING\r\n")
        assert b"Authorization Violation" in stranger.makefile("rb").read()

    second = launch(out=run.out.name)
    assert second.wait() != 0
    assert "another launcher is running" in second.output
    assert run.processes == processes

    run.finish()
    other.finish()
    assert f"final weights: {run.out}/weights/step-3" in run.output
    assert not any(map(alive, descendants))
    assert not any(map(listening, urls))
    assert not any(credential in log.read_text() for log in (run.out / "logs").iterdir())
    assert not (run.out / "processes.json").exists()
    assert not list(run.tmp.iterdir())
    assert status_of(run)["running"] is False
    assert status_of(run)["progress"]["step"] == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_descendant_port_or_file_outlives_the_launcher(launch, number):
    run = launch("supervisor.stop_timeout_s=3", faults={"engine-0": "daemon", "packer-0": "deaf"}).wait_until_up()
    daemon = run.out / "daemons" / "engine-0"
    run.wait_until(daemon.exists, "the daemon")
    descendants, urls = run.descendants(), [entry["url"] for entry in run.processes.values() if entry["url"]]
    assert int(daemon.read_text()) in [process.pid for process in descendants]
    bystander = subprocess.Popen(psutil.Process(run.processes["packer-0"]["pid"]).cmdline()[:1], stdin=subprocess.PIPE)

    run.process.send_signal(number)

    assert run.wait() == (143 if number == signal.SIGTERM else -9)
    if number == signal.SIGKILL:
        wait_until(lambda: not any(map(alive, descendants)), what="every descendant to die")
    else:
        stopped = (run.out / "stopped").read_text().split()
        assert stopped.index("trainer") < stopped.index("recorder") < stopped.index("engine-0")
    assert not any(map(alive, descendants))
    assert not any(map(listening, urls))
    assert not list(run.tmp.iterdir())
    assert not (run.out / "live" / "addresses.json").exists()
    assert status_of(run)["running"] is False
    assert bystander.poll() is None
    bystander.communicate()


def test_dead_frozen_and_failed_processes_are_replaced_and_a_busy_one_is_not(launch):
    run = launch("supervisor.silence_timeout_s=3").wait_until_up()
    before = {name: psutil.Process(entry["pid"]) for name, entry in run.processes.items()}
    (store,) = run.tmp.glob("*/jetstream")
    (store / "kept").touch()

    run.inject("trainer", "compute")
    run.inject("engine-0", "503")
    before["packer-0"].kill()
    before["monitor"].parent().kill()
    for name in ("nats", "router", "recorder"):
        before[name].suspend()

    def replaced(name):
        return run.processes.get(name, {}).get("pid") not in (None, before[name].pid)

    for name in ("engine-0", "packer-0", "monitor", "nats", "router", "recorder"):
        run.wait_until(lambda name=name: replaced(name), f"a new {name}")
        assert not alive(before[name])
    run.wait_until(lambda: listening(run.processes["router"]["url"]), "the new router")
    run.wait_until((run.out / "computed").exists, "the busy trainer")
    assert alive(before["trainer"])
    assert alive(before["engine-1"])
    assert (store / "kept").exists()
    assert "no heartbeat from recorder" in run.output
    run.finish()


def test_services_that_restart_for_a_refill_get_one_line_which_is_no_failure(launch):
    run = launch(faults=dict.fromkeys(["packer-0", "monitor"], "lose the log")).wait_until_up()
    run.wait_until(lambda: not any((run.out / "faults").iterdir()) and "refilled" in run.output, "the restarts")
    run.wait_until(lambda: status_of(run)["waiting"].keys() >= {"packer-0", "monitor"}, "the new services")
    run.finish()

    assert run.output.count("the log is being refilled from the recording, and the services rejoin it") == 1
    assert "exited" not in run.output


def test_a_crash_loop_ends_with_the_culprits_words_and_code(launch):
    run = launch("supervisor.max_restarts=2", faults={"packer-0": "crash"})

    assert run.wait() == 7
    assert "error: packer-0 exited with code 7 after 2 restarts" in run.output
    assert "\\x1b[2J[bold]the culprit's last words" in run.output
    assert (run.out / "logs" / "packer-0.log").read_text().count("last words") == 3


@pytest.mark.parametrize(("ranks", "culprit"), [(1, "trainer"), (2, "trainer-rank1")])
def test_a_refusal_ends_the_run_at_once_with_its_one_line(launch, ranks, culprit):
    run = launch(f"trainer.ranks={ranks}", faults={culprit: "refuse"})

    assert run.wait() == 2
    assert run.output.endswith("\nerror: trainer: this cannot work\n")
    assert "restart" not in run.output


def test_a_broker_that_crashes_with_the_exit_code_of_a_refusal_is_restarted_until_it_fails_the_run(launch):
    run = launch("supervisor.max_restarts=1").wait_until_up()
    first = run.processes["nats"]

    psutil.Process(first["pid"]).send_signal(signal.SIGQUIT)  # Go then exits as it does after a panic.
    run.wait_until(lambda: run.processes.get("nats", first) != first and listening(first["url"]), "a new broker")
    assert "nats exited with code 2; restart 1 of 1" in run.output
    psutil.Process(run.processes["nats"]["pid"]).send_signal(signal.SIGQUIT)

    assert run.wait() == 1
    assert "error: nats exited with code 2 after 1 restarts" in run.output


def test_a_404_is_not_ready_and_the_wait_for_it_ends(launch):
    run = launch(*FREE_PORTS, "supervisor.startup_timeout_s=8", command=INFERENCE, faults={"engine-1": "404"})

    assert run.wait() != 0
    assert "supervisor.startup_timeout_s" in run.output
    assert "/health answers 404" in run.output
    assert not (run.out / "logs" / "router.log").exists()


def test_inference_serves_prefill_and_decode_at_one_url_until_sigterm(launch):
    run = launch(*FREE_PORTS, "inference.deployment.type=disaggregated", command=INFERENCE)
    processes = run.wait_until_up().processes

    assert set(processes) == {"prefill-0", "decode-1", "router"}
    assert processes["router"]["url"] in run.output
    assert httpx.get(processes["router"]["url"] + "/health", trust_env=False, timeout=60).status_code == 200
    run.process.terminate()
    assert run.wait() == 0


def test_a_terminal_gets_a_live_panel_and_its_cursor_back(launch):
    ours, theirs = pty.openpty()
    run = launch(stdout=theirs)
    os.close(theirs)
    screen = b""
    while b"engine-0: serving step-3" not in screen:
        screen += os.read(ours, 65536)

    run.process.send_signal(signal.SIGINT)
    with suppress(OSError):
        while text := os.read(ours, 65536):
            screen += text
    os.close(ours)

    assert run.wait() == 130
    assert b"step 3/3  reward 0.500" in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")


def test_the_engines_go_when_the_router_has_died_for_good(launch):
    run = launch(*FREE_PORTS, "supervisor.max_restarts=0", command=INFERENCE).wait_until_up()
    descendants = run.descendants()

    psutil.Process(run.processes["router"]["pid"]).kill()

    assert run.wait() == 137
    assert "error: router was ended by signal 9" in run.output
    assert not any(map(alive, descendants))


def test_a_data_parallel_group_is_replaced_whole_and_its_neighbour_is_not(launch):
    shape = ["engine=vllm", "vllm.python=python3", "parallel.data=2", "deployment.engines_per_node=4"]
    run = launch(*FREE_PORTS, *(f"inference.{each}" for each in shape), command=INFERENCE).wait_until_up()
    before = [psutil.Process(run.processes[f"engine-{rank}"]["pid"]) for rank in range(4)]

    before[1].kill()

    run.wait_until(lambda: run.output.count("; restart") == 2 and len(run.processes) == 5, "the new group")
    assert list(map(alive, before)) == [False, False, True, True]


def test_a_process_that_freezes_before_it_is_ready_is_replaced(launch):
    run = launch("supervisor.silence_timeout_s=2", faults={"packer-0": "freeze"}).wait_until_up()

    run.wait_until(lambda: "packer-0 was killed" in run.output, "its replacement")
    run.finish()
