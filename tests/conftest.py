import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from bus.connection import connect
from bus.ledger import Ledger
from bus.service import join
from bus.streams import create_streams
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.runtime.gc_tuning import importing_without_gc
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from tests.broker import Broker
from tests.deploy.launching import Launch

# Before torch is imported, here or in a child.
os.environ["OMP_NUM_THREADS"] = "1"

STARTUP_CODE = str(Path(__file__).with_name("startup"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP_CODE]))


def pytest_configure(config):
    """Keep every test on the CPU but those of `make test-gpu`."""
    if config.option.markexpr != "gpu" and shutil.which("nvidia-smi"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting tests imports torch and much else, which the garbage collector need walk neither now nor later."""
    with importing_without_gc():
        return (yield)


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path / "broker") as broker:
        yield broker


@pytest.fixture
def run_dir(tmp_path):
    run_dir = RunDir(tmp_path / "run")
    run_dir.create()
    return run_dir


@pytest.fixture
def make_config(broker):
    """The demo's config on `broker`, with `KEY=VALUE` overrides."""
    return lambda *overrides: load_config(demo_config_path(), [f"bus.url={broker.url}", *overrides])


@pytest.fixture
async def streams(make_config, run_dir):
    """The run's streams, empty and open, with no recorder behind them."""
    async with connect(make_config().bus) as connection:
        streams = await create_streams(connection, run_dir.namespace)
        await streams.open()
        yield streams


@pytest.fixture
def joined(streams, make_config, run_dir):
    """`async with joined(*overrides) as service`: a service in this process, on a connection of its own.

    It reads the whole log unless it is given another `ledger`. For the test's use, `service.config` is its config.
    """

    @asynccontextmanager
    async def joined(*overrides, ledger=None):
        config = make_config(*overrides)
        mode, heartbeat = resolve_mode(run_dir, config.max_steps), Heartbeat("test", None, run_dir)
        async with join(ledger or Ledger(), config.bus, run_dir, mode, heartbeat, startup_timeout_s=60) as service:
            service.config = config
            yield service

    return joined


@pytest.fixture
def launch(tmp_path):
    launches = []

    def start(*overrides, out="run", **options):
        launches.append(Launch(tmp_path / out, *overrides, **options))
        return launches[-1]

    yield start
    for each in launches:
        each.process.kill()
        each.process.wait()
