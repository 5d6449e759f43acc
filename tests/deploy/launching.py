"""A launcher in a process of its own, and ways to look at what it started."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from click.testing import CliRunner

from bus.recording.reader import Recording
from deploy.cli.main import main
from schemas.config.run import demo_config_path
from schemas.runtime.files import write_atomically
from schemas.runtime.run_dir import RunDir
from tests.waiting import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
FREE_PORTS = ("inference.server.port=0", "inference.backend_port=0")
TWO_ENGINE_DEMO = ("run", demo_config_path(), *(f"--set={each}" for each in FREE_PORTS))


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def listening(url):
    with socket.socket() as client:
        return client.connect_ex((urlsplit(url).hostname, urlsplit(url).port)) == 0


def read_metrics(out):
    path = out / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def write_metrics(out, steps):
    """Leave `metrics.jsonl` as a trainer would after this many steps."""
    write_atomically(out / "metrics.jsonl", *(b'{"step": %d}\n' % step for step in range(1, steps + 1)))


def files_under(directory):
    """Every file's contents and modification time, and every directory."""
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*")}


def rollbus(*arguments, code=0):
    """The output of a command that starts nothing."""
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == code, result.output or repr(result.exception)
    return result.stdout if code == 0 else result.output


def assert_whole(run, steps, *, ahead=0):
    """The books balance, and each step was trained once. Up to `ahead` later steps may be committed and not trained."""
    books = json.loads(rollbus("audit", run.out, "--json"))
    assert [line["step"] for line in run.metrics] == list(range(1, steps + 1))
    assert steps <= books["steps"] <= steps + ahead, books
    assert books["trained_twice"] == 0, books
    assert books["opened"] == books["trained"] + sum(books["dropped"].values()) + books["pending"], books
    return books


def recorded(run, kind):
    return [record.event for _, record in Recording(RunDir(run.out)).history() if isinstance(record.event, kind)]


class Launch:
    def __init__(
        self,
        out,
        *overrides,
        command=TWO_ENGINE_DEMO,
        faults=None,
        stdout=None,
        stand_ins=False,
        under=(),
        program=None,
        held_before=None,
    ):
        """The step `held_before` waits for `release`, so that the run cannot end before the test has acted on it."""
        self.out = out
        self.tmp = out.with_name(f"{out.name} tmp")
        self.tmp.mkdir(exist_ok=True)
        for name, fault in (faults or {}).items():
            self.inject(name, fault)
        self._output = self.tmp.with_name(f"output-{time.monotonic_ns()}")
        self._held_step = out.with_name(f"{out.name} held step")
        if held_before:
            self._held_step.write_text(str(held_before))
            program = Path(__file__).with_name("with_held_trainer.py")
        script = Path(__file__).with_name("with_stand_ins.py") if stand_ins else program
        program = [script] if script else ["-m", "deploy"]
        # Importing transformers' models makes torch create this cache. `tmp` is to hold only what rollbus leaves.
        torch_cache = {"TORCHINDUCTOR_CACHE_DIR": str(out.with_name("torch-cache"))}
        variables = {"TMPDIR": str(self.tmp), "TERM": "xterm", "HELD_STEP_FILE": str(self._held_step)}
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                [*under, sys.executable, *program, *command, "--out", out, *(f"--set={each}" for each in overrides)],
                stdout=stdout or output,
                stderr=output,
                env=torch_cache | os.environ | variables,
            )

    @property
    def output(self):
        return self._output.read_text()

    @property
    def processes(self):
        return {entry["name"]: entry for entry in json.loads((self.out / "processes.json").read_text())}

    def inject(self, name, fault):
        (self.out / "faults").mkdir(parents=True, exist_ok=True)
        (self.out / "faults" / name).write_text(fault)

    @property
    def metrics(self):
        return read_metrics(self.out)

    def wait_until(self, condition, what):
        wait_until(lambda: self.process.poll() is not None or condition(), 300, what)
        assert self.process.poll() is None, self.output

    def wait_until_up(self):
        self.wait_until(lambda: "every process is up" in self.output, "the start")
        return self

    def release(self):
        self._held_step.unlink()

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait(self):
        return self.process.wait(500)

    def finish(self):
        (self.out / "finish").touch()
        assert self.wait() == 0, self.output
