"""Starts the engine that the contract is checked on. To check another, have `server` yield its `Server`."""

import re
import subprocess
import sys

import httpx
import pytest

from schemas.run_dir import RunDir
from tests.producers.checkpoints import save_checkpoint
from tests.producers.engine.client import Engine, Server
from tests.waiting import wait_until


@pytest.fixture(scope="session")
def a(tmp_path_factory):
    """The weights that the engine has at the start of every test."""
    return save_checkpoint(tmp_path_factory.mktemp("a"), seed=0)


@pytest.fixture(scope="session")
def b(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("b"), seed=1)


@pytest.fixture(scope="module")
def server(a, tmp_path_factory):
    out = tmp_path_factory.mktemp("engine")
    log, credential = out / "engine.log", RunDir(out).credential
    command = [sys.executable, "-m", "producers.engine", "--out", out, "--host", "127.0.0.1", "--port", "0"]
    with log.open("w") as sink, subprocess.Popen([*command, "--set", f"model.name={a.path}"], stderr=sink) as process:

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"serving .* on (\S+)\n", log.read_text())

        try:
            yield Server(f"http://{wait_until(address)[1]}", credential, str(a.path), tolerance=2e-4)
        finally:
            process.kill()


@pytest.fixture
async def engine(server, a):
    """Idle and running on the weights `a`, whatever the last test left behind."""
    async with httpx.AsyncClient(base_url=server.url, timeout=120, trust_env=False, verify=False) as http:
        engine = Engine(server, http)
        await engine.update(a, mode="abort")
        yield engine
