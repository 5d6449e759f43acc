"""The CPU time and the peak memory of real commands and services on a recorded run."""

import asyncio
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.meter import peak_bytes
from benchmarks.rig import wait_for_port
from bus.connection import connect
from bus.streams import find_streams
from deploy.planning.nats_server import find_nats_server
from schemas.config.bus import BusConfig
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir

_POLL_S = 0.05
_SAMPLE_S = 0.5
_LAUNCHER = """
import sys
from deploy.startup.prepare import LauncherLock, prepare_run
from schemas.config.loading import load_config
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir

run_dir = RunDir(sys.argv[1])
config = load_config(run_dir.config)
with LauncherLock(run_dir) as lock:
    assert prepare_run(config, run_dir, resolve_mode(run_dir, config.max_steps), lock)
"""
# What `wait4` reports of a child's memory is at least its parent's at the fork, so a child reports its own.
_REPORTING = """
import atexit, os, runpy, sys, time
def report():
    peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
    print(time.process_time(), peak, file=sys.stderr)
atexit.register(report)
"""


class Cost(NamedTuple):
    cpu_s: float
    peak_mb: float


def command(*arguments: object) -> Cost:
    """Run `rollbus` with these arguments."""
    return _python('runpy.run_module("deploy", run_name="__main__")', *arguments)


def command_with_children(*arguments: object) -> Cost:
    """`command`, with its child processes added in. Their memory is sampled, and a page that they share counts in each."""
    most_bytes = 0
    children_s: dict[int, float] = {}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(command, *arguments)
        while not wait([running], timeout=_SAMPLE_S).done:
            children = [child for each in psutil.Process().children() for child in each.children(recursive=True)]
            with suppress(psutil.NoSuchProcess):
                most_bytes = max(most_bytes, sum(map(peak_bytes, children)))
                children_s |= {child.pid: sum(child.cpu_times()[:2]) for child in children}
    own = running.result()
    return Cost(own.cpu_s + sum(children_s.values()), own.peak_mb + most_bytes / 1e6)


def resume(run_dir: RunDir) -> Cost:
    """All that a launcher does before its first process, and then the recorder's refill of an empty broker.

    The rest of a start reads only the refilled log. The CPU times are added, and the larger peak is taken.
    """
    launcher = _python(_LAUNCHER, run_dir.path)
    with _refilled(run_dir) as (_, recorder):
        return Cost(launcher.cpu_s + recorder.cpu_s, max(launcher.peak_mb, recorder.peak_mb))


def followers(run_dir: RunDir) -> dict[str, Cost]:
    """A worker and the monitor that join a refilled log, once they have read all of it and fallen idle."""
    with _refilled(run_dir) as (url, recorder):
        costs = {"recorder": recorder}
        for name, module in ("worker", "producers.rollouts"), ("monitor", "consumers.monitor"):
            with _service(module, run_dir, url) as process:
                costs[name] = _once_idle(process)
    return costs


def _python(code: str, *arguments: object) -> Cost:
    program = [sys.executable, "-c", _REPORTING + code, *map(str, arguments)]
    done = subprocess.run(program, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    cpu_s, peak_kib = done.stderr.split()[-2:]
    return Cost(float(cpu_s), int(peak_kib) * 1024 / 1e6)


@contextmanager
def _refilled(run_dir: RunDir) -> Iterator[tuple[str, Cost]]:
    """Start a broker and a recorder. Gives the broker's URL, and what the recorder took to open the log and read it."""
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbus-benchmark-"))
        port = stack.enter_context(PortClaims()).claim("127.0.0.1", 0, key="the benchmark")
        options = ["--jetstream", "--store_dir", store, "--addr", "127.0.0.1", "--port", str(port)]
        stack.enter_context(_running(find_nats_server(), *options))
        wait_for_port(port)
        url = f"nats://127.0.0.1:{port}"
        recorder = stack.enter_context(_service("consumers.recorder", run_dir, url))
        asyncio.run(_until_open(url, run_dir, recorder))
        yield url, _once_idle(recorder)


async def _until_open(url: str, run_dir: RunDir, recorder: psutil.Process) -> None:
    async with connect(BusConfig(url=url)) as connection:
        while not await find_streams(connection, run_dir.namespace):
            _require_alive(recorder)
            await asyncio.sleep(_POLL_S)


@contextmanager
def _service(module: str, run_dir: RunDir, url: str) -> Iterator[psutil.Process]:
    nowhere = "http://127.0.0.1:1"  # No engine is reported, so no request is sent.
    settings = [f"bus.url={url}", f"inference.external.url={nowhere}", f"inference.external.engines=['{nowhere}']"]
    with _running(sys.executable, "-m", module, "--out", run_dir.path, *(f"--set={each}" for each in settings)) as it:
        yield it


@contextmanager
def _running(*program: str | Path) -> Iterator[psutil.Process]:
    with subprocess.Popen(program, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.kill()


def _once_idle(process: psutil.Process) -> Cost:
    before = -1.0
    while (cpu_s := sum(process.cpu_times()[:2])) - before > 0.05:
        before = cpu_s
        time.sleep(1.5)
    _require_alive(process)
    return Cost(cpu_s, peak_bytes(process) / 1e6)


def _require_alive(process: psutil.Process) -> None:
    if process.status() == psutil.STATUS_ZOMBIE:
        raise RuntimeError(f"the process {process.pid} has ended")
