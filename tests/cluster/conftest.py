"""A real SLURM of four nodes on loopback. `make test-cluster` installs it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.deploy.launching import read_metrics
from tests.waiting import wait_until

SANDBOX = Path(__file__).with_name("slurm-sandbox")


def output_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def sandbox(nodes, **variables):
    """Run a cluster, and yield its directory."""
    if os.geteuid() != 0:
        pytest.skip("the SLURM sandbox needs root")
    if subprocess.run(["unshare", "--uts", "true"]).returncode:
        pytest.skip("the SLURM sandbox needs `unshare --uts`, which this container forbids")
    assert shutil.which("slurmctld"), "SLURM is not installed; run `make test-cluster`"
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, pytest.MonkeyPatch.context() as patch:  # A short path.
        settings = [f"{name}={value}" for name, value in variables.items()]
        exported = output_of("env", *settings, SANDBOX, "up", directory, str(nodes))
        patch.setenv("SLURM_CONF", shlex.split(exported)[1].partition("=")[2])
        try:
            yield Path(directory)
        finally:
            output_of(SANDBOX, "down", directory)


@pytest.fixture(scope="session")
def cluster():
    with sandbox(4):
        yield


class Job:
    def __init__(self, out, config, *arguments, login=()):
        """`login` is a command that runs another on the login node, if that is not this machine."""
        self.out, self._login = out, login
        self.command = [*login, sys.executable, "-m", "deploy", "submit", config, "--out", out, *arguments]
        self.id = output_of(*self.command, "--set=slurm.partition=sandbox").split()[-1]

    @property
    def log(self):
        path = self.out / "logs" / "slurm.log"
        return path.read_text() if path.exists() else ""

    @property
    def metrics(self):
        return read_metrics(self.out)

    def field(self, name):
        description = output_of(*self._login, "scontrol", "--oneliner", "show", "job", self.id)
        return re.search(rf"\b{name}=(\S+)", description)[1]

    def has_ended(self):
        return self.id not in output_of(*self._login, "squeue", "--noheader", "--format=%i").split()

    def wait_until(self, condition, what):
        wait_until(lambda: condition() or self.has_ended(), 300, what)
        assert not self.has_ended(), self.log

    def wait(self):
        wait_until(self.has_ended, 400, "the job to end")
        return self.field("ExitCode")

    def survivors(self):
        """Every process that the job started has its id in its environment."""
        return [
            process.info["cmdline"]
            for process in psutil.process_iter(["environ", "cmdline"])
            if (environ := process.info["environ"] or {}).get("SLURM_JOB_ID") == self.id
            and environ.get("SLURM_CONF") == os.environ["SLURM_CONF"]
        ]


@pytest.fixture
def submit(cluster, tmp_path):
    jobs = []

    def submit(config, *overrides, flags=(), out="run"):
        settings = ["slurm.setup=['export OMP_NUM_THREADS=1']", *overrides]
        jobs.append(Job(tmp_path / out, config, *flags, *(f"--set={each}" for each in settings)))
        return jobs[-1]

    yield submit
    for job in jobs:
        subprocess.run(["scancel", "--quiet", job.id])
        job.wait()


@pytest.fixture(scope="session")
def servers():
    """The directory of an environment with Envoy, a current nats-server, and what the test picker needs."""
    directory = Path(__file__).parents[2] / ".venv-servers" / "bin"
    assert (directory / "envoy").exists(), "Envoy is not installed; run `make test-cluster`"
    return directory
