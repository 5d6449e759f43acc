"""A job on a real SLURM whose nodes are hosts of their own, in network namespaces, with no way to the hub."""

import fcntl
import json
import resource
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from schemas.runtime.lock_holder import LockHolder
from schemas.runtime.run_dir import RunDir
from tests.cluster.conftest import Job, output_of, sandbox
from tests.consumers.trainer.training import write_model
from tests.deploy.held_rollouts import Hold
from tests.deploy.launching import EXAMPLES, assert_whole
from tests.deploy.test_limits import soft_limit
from tests.hub import put_in_cache

pytestmark = pytest.mark.cluster
LOGIN = "198.18.0.1"


@pytest.fixture
def hosts():
    if subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("separate hosts need root and `unshare --net --mount`")
    with sandbox(3, SLURM_SANDBOX_NETWORK=1) as directory:
        yield directory


@pytest.fixture
def hub_requests(hosts, tmp_path, monkeypatch):
    """Run a hub on the login node that refuses everything, and return a function that lists who has asked it."""
    for name in "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN", "http_proxy", "HTTP_PROXY":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_ENDPOINT", f"http://{LOGIN}:8080")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    command = [hosts / "login.enter", sys.executable, "-m", "tests.hub", LOGIN, "8080"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as hub:

        def stop_and_list():
            hub.kill()
            return hub.stdout.read().splitlines()

        try:
            assert hub.stdout.readline() == "listening\n"
            yield stop_and_list
        finally:
            hub.kill()


def test_a_job_trains_across_hosts_whose_names_are_loopback_with_the_hub_refused(hosts, hub_requests, tmp_path):
    write_model(tmp_path / "model", "granitemoe")
    put_in_cache(tmp_path / "hf" / "hub", "acme/tiny", tmp_path / "model")
    settings = ["model.name=acme/tiny", "max_steps=2", "trainer.ranks=2", "slurm.trainer_nodes=2"]
    settings += ["inference.deployment.engines_per_node=1", "supervisor.max_restarts=0", "bus.spill_bytes=4096"]
    rollouts = Hold(tmp_path / "run", after_step=0)
    settings += ["slurm.options.hold=true", *rollouts.settings]
    for node in "node2", "node3":
        assert output_of(hosts / f"{node}.enter", "sh", "-c", 'getent hosts "$(hostname)"').split()[0] == "127.0.1.1"

    with soft_limit(resource.RLIMIT_NOFILE, 1024):
        config = EXAMPLES / "slurm" / "tiny_single_node.toml"
        job = Job(tmp_path / "run", config, *(f"--set={each}" for each in settings), login=[hosts / "login.enter"])
    with RunDir(job.out).lock("recorder").open("w") as lock:  # As a node of an earlier attempt would have left it.
        fcntl.flock(lock, fcntl.LOCK_EX)
        print(LockHolder(pid=1, host="dead-node", job=job.id), end="", file=lock, flush=True)
        output_of(hosts / "login.enter", "scontrol", "release", job.id)
        job.wait_until(lambda: "every process is up" in job.log, "the start")

    processes = {entry["name"]: entry for entry in json.loads((job.out / "processes.json").read_text())}
    nodes = [processes[name]["node"] for name in ("engine-0", "rollouts-0", "trainer", "trainer-node1")]
    assert nodes == ["node1", "node1", "node2", "node3"]
    assert processes["router"]["url"] == "http://198.18.0.11:8000"
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    assert psutil.Process(processes["router"]["pid"]).rlimit(psutil.RLIMIT_NOFILE)[0] >= min(hard, 4500)
    rollouts.release()
    assert job.wait() == "0:0", job.log
    assert_whole(job, 2)
    assert "removed recorder.lock, which dead-node left behind" in job.log
    assert not job.survivors()
    assert [line for line in hub_requests() if "acme" in line or not line.startswith(f"{LOGIN} ")] == [
        f"{LOGIN} GET /api/models/acme/tiny"
    ]
