"""What the recorder and `submit` make of a fork that has not caught up, and the recorder of `checkpoint.keep_every`."""

import asyncio
import shutil
from pathlib import Path

import pytest

from benchmarks.history.building import Shape, build
from bus.connection import connect
from bus.recording.catch_up import steps_to_catch_up
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.streams import find_streams
from consumers.recorder.service import record
from deploy.forking.catching_up import next_replay
from deploy.forking.making import make_fork
from deploy.startup.prepare import LauncherLock
from deploy.startup.rewinding import configured_event, plan_changed_resume
from schemas.config.loading import load_config
from schemas.errors import RunError, first_error
from schemas.events import DamageFound
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.waiting import eventually


@pytest.fixture
def parent(tmp_path):
    seed = RunDir(Path(__file__).parents[2] / "data" / "format-3")
    return build(seed, tmp_path / "parent", Shape(8, 4, drops=False, checkpoints={2, 4, 6, 8}))


@pytest.mark.parametrize(("step", "lacking"), [(5, range(5, 6)), (6, range(5, 7))], ids=["new", "damaged"])
async def test_the_log_stays_closed_while_a_fork_lacks_the_checkpoint_of_its_step(parent, broker, step, lacking):
    fork = RunDir(parent.path.with_name("fork"))
    config = make_fork(parent, step, fork, [f"bus.url={broker.url}", "trainer.lr=0.5"])
    if step in fork.saved_checkpoints():
        report = DamageFound(path=fork.relative(fork.checkpoint(step)), problem="a bit is flipped")
        RecordingWriter(Recording(fork)).append([Record(0, report)])

    with pytest.raises((RunError, ExceptionGroup)) as raised:
        await asyncio.wait_for(record(config, fork, None), 60)

    assert "has no checkpoint of that step" in str(first_error(raised.value))
    assert steps_to_catch_up(Recording(fork)) == lacking
    async with connect(config.bus) as connection:
        assert await find_streams(connection, fork.namespace) is None


def test_a_change_takes_no_fork_back_before_its_step(parent):
    fork = RunDir(parent.path.with_name("fork"))
    make_fork(parent, 5, fork, [])
    config = load_config(fork.config, ["trainer.lr=0.5"])

    assert plan_changed_resume(fork, config, configured_event(config)) is None


@pytest.mark.parametrize("loss", ["reported as damaged", "deleted"])
def test_nor_does_it_when_the_fork_has_lost_the_checkpoint_of_its_step(parent, loss):
    fork = RunDir(parent.path.with_name("fork"))
    make_fork(parent, 6, fork, [])
    if loss == "deleted":
        shutil.rmtree(fork.checkpoint(6))
    else:
        report = DamageFound(path=fork.relative(fork.checkpoint(6)), problem="a bit is flipped")
        RecordingWriter(Recording(fork)).append([Record(0, report)])
    config = load_config(fork.config, ["trainer.lr=0.5"])

    planned = plan_changed_resume(fork, config, configured_event(config))

    assert planned is None or planned.rewind.step == 6


def test_a_run_that_cannot_catch_up_names_the_fork_that_can_go_on(parent):
    fork = RunDir(parent.path.with_name("fork"))
    config = make_fork(parent, 5, fork, [])
    shutil.rmtree(fork.payloads)

    with LauncherLock(fork) as lock, pytest.raises(RunError, match=f"`rollbus fork {fork.path} --step 4 --out NEW`"):
        next_replay(config, fork, RunMode("train", config.max_steps), lock, on_gpus=False)


async def test_the_recorder_keeps_the_checkpoints_of_keep_every(parent, broker):
    config = load_config(parent.config, [f"bus.url={broker.url}", "checkpoint.keep=1", "checkpoint.keep_every=4"])

    async with background(record(config, parent, None)):
        await eventually(lambda: not parent.checkpoint(6).exists())

    assert list(parent.saved_checkpoints()) == [4, 8]
