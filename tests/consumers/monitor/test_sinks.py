import shutil
import threading
from functools import partial
from unittest.mock import MagicMock

import pytest

from consumers.monitor.feed import MAX_BACKLOG_VALUES, Feed, Point
from consumers.monitor.service import feeding_sinks, monitor
from consumers.monitor.sinks import Wandb
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.errors import ConfigError
from schemas.events import Rewound
from schemas.runtime.live import read_progress
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.bus.histories import publish, trained
from tests.waiting import eventually


class Flaky:
    """Fails its first two openings, and its first write of step 2."""

    def __init__(self):
        self.faults, self.steps = ["open", "open", 2], []

    def open(self):
        self._fail_at("open")
        return self

    def write(self, step, metrics):
        self._fail_at(step)
        self.steps.append(step)

    def close(self):
        raise OSError("that too")

    def _fail_at(self, what):
        if what in self.faults:
            self.faults.remove(what)
            raise ConnectionError(what)


def feed_steps(sink, cursor, steps):
    feed = Feed("flaky", sink.open, cursor)
    for step in steps:
        if isinstance(step, Rewound):
            feed.rewind(step)
        else:
            feed.put(Point("trained", step, {}))
    feed.finish()
    assert feed.join(60)


def test_a_sink_gets_the_steps_after_a_rewind_again_but_only_once(tmp_path):
    sink, rewound = Flaky(), Rewound(step=4, first_group=70, superseded=30)
    sink.faults = []

    feed_steps(sink, tmp_path / "cursor", [4, 5, 6])
    feed_steps(sink, tmp_path / "cursor", [4, rewound, 5])
    feed_steps(sink, tmp_path / "cursor", [4, rewound, 5, 6])

    assert sink.steps == [4, 5, 6, 5, 6]


def test_a_failing_sink_gets_each_step_once_across_its_faults_and_restarts(tmp_path):
    sink = Flaky()

    feed_steps(sink, tmp_path / "cursor", [1, 2, 3, 2, 3])
    feed_steps(sink, tmp_path / "cursor", [2, 3, 4])

    assert sink.steps == [1, 2, 3, 4]


async def test_a_stuck_sink_holds_a_bounded_backlog_and_the_user_is_told_once(caplog):
    sink, may_open = MagicMock(), threading.Event()
    feed = Feed("stuck", lambda: may_open.wait(60) and sink, None)
    metrics = dict.fromkeys(map(str, range(MAX_BACKLOG_VALUES // 100)), 0.0)
    for step in range(150):
        feed.put(Point("trained", step, metrics))

    may_open.set()
    await eventually(lambda: sink.write.call_count == 100)
    feed.put(Point("trained", 150, metrics))
    feed.finish()

    assert feed.join(60)
    assert [call.args[0] for call in sink.write.call_args_list] == [*range(100), 150]
    assert caplog.messages == ["stuck is too far behind, and misses the steps from 100 until it catches up"]


class Hanging:
    """Blocks in its first write until it is released. It gives up in the end, so that a failing test ends too."""

    def __init__(self):
        self.entered, self.release, self.returned = threading.Event(), threading.Event(), threading.Event()

    def write(self, step, metrics):
        self.entered.set()
        self.release.wait(30)
        self.release.set()
        self.returned.set()

    def close(self):
        pass


async def test_a_sink_that_hangs_blocks_neither_the_monitor_nor_another_sink_nor_the_exit(joined, run_dir, caplog):
    hanging, other = Hanging(), Flaky()
    other.faults.clear()

    with feeding_sinks({"hanging": lambda: hanging, "other": other.open}, run_dir, stop_timeout_s=0.1) as observe:
        async with joined() as service, background(monitor(service, service.config)):
            service.observers.append(partial(observe, service))
            await publish(service.log, [trained(1)])
            await eventually(hanging.entered.is_set)
            await publish(service.log, [trained(2)])
            await eventually(lambda: (progress := read_progress(run_dir)) and progress.step == 2)
            await eventually(lambda: other.steps == [1, 2])

    assert not hanging.returned.is_set()
    assert "hanging has not taken the last metrics" in caplog.text
    hanging.release.set()


def config(*overrides):
    return load_config(
        demo_config_path(), ["monitor.wandb.project=test", *(f"monitor.wandb.{each}" for each in overrides)]
    ).monitor.wandb


def test_a_resume_continues_the_same_wandb_run_also_from_a_moved_directory(tmp_path):
    for name in "run", "moved":
        run_dir = RunDir(tmp_path / name)
        run_dir.create()
        sink = Wandb(config("mode=offline"), run_dir, {"seed": 0})
        sink.write(1, {"reward_mean": 0.5})
        sink.close()
        if name == "run":
            shutil.move(tmp_path / "run", tmp_path / "moved")

    files = list((tmp_path / "moved" / "wandb").glob("offline-run-*/run-*.wandb"))
    assert len({path.name for path in files}) == 1
    assert files


def test_in_shared_mode_the_monitor_joins_and_leaves_the_run_to_its_owner(tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", init := MagicMock())

    Wandb(config("mode=shared", "run_id=theirs"), RunDir(tmp_path), {"seed": 0})

    settings = init.call_args.kwargs["settings"]
    assert (settings.mode, settings.x_primary, settings.x_update_finish_state) == ("shared", False, False)
    assert "theirs" in init.call_args.args
    assert init.call_args.kwargs.keys() == {"settings"}
    with pytest.raises(ConfigError, match="needs the run_id"):
        config("mode=shared")
