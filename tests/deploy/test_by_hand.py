"""The services started one by one against a plain `nats-server -js`, as docs/services.md describes."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from schemas.runtime.ports import PortClaims
from tests.broker import Broker
from tests.deploy.launching import read_metrics
from tests.waiting import wait_until

SERVICES = [
    "consumers.trainer",
    "consumers.packer",
    "producers.rollouts",
    "consumers.engine_admin",
    "consumers.monitor",
    "consumers.recorder",
]


@pytest.mark.runs
def test_services_started_before_what_they_need_say_what_they_wait_for_and_then_train(broker, tmp_path):
    out, processes = tmp_path / "run", {}
    with PortClaims() as ports:
        settings = {
            "max_steps": 2,
            "bus.url": broker.url,
            "inference.deployment.engines_per_node": 1,
            "inference.server.port": ports.claim("127.0.0.1", 0, key="router"),
            "inference.backend_port": ports.claim("127.0.0.1", 0, key="engine"),
        }
    options = ["--out", out, *(f"--set={key}={value}" for key, value in settings.items())]
    with ExitStack() as stack:

        def start(module):
            log = stack.enter_context((tmp_path / module).open("w"))
            command = [sys.executable, "-m", module, *options]
            processes[module] = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, cwd=tmp_path))
            stack.callback(processes[module].kill)

        def waits(module, text):
            wait_until(lambda: f"waiting for {text}" in (tmp_path / module).read_text(), what=f"{module} to wait")

        for module in [*SERVICES[:-1], "router"]:
            start(module)
        for module in SERVICES[:-1]:
            waits(module, "the recorder (python -m consumers.recorder)")
        waits("router", "engine-0")
        start("consumers.recorder")
        waits("consumers.engine_admin", "an engine")
        waits("producers.rollouts", "the engine admin")
        start("producers.engine")

        assert {module: processes[module].wait(300) for module in SERVICES} == dict.fromkeys(SERVICES, 0)
    assert [line["step"] for line in read_metrics(out)] == [1, 2]


@pytest.mark.parametrize("module", SERVICES)
def test_a_server_without_jetstream_or_no_server_is_one_line(module, tmp_path):
    def refusal():
        command = [sys.executable, "-m", module, "--out", tmp_path / "run", "--set", f"bus.url={broker.url}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert result.returncode != 0
        (line,) = (result.stdout + result.stderr).splitlines()
        return line

    with Broker(tmp_path / "broker", jetstream=False) as broker:
        assert "has no JetStream; start it with `nats-server -js`" in refusal()
    assert "connection refused; start one with `nats-server -js`" in refusal()
