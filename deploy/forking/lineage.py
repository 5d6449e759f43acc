"""What a fork keeps of its ancestors beside their events, so that it can be forked at one of their steps.

`lineage/step_N/` has the identity of the steps through `N`, which says what their tasks were.
"""

import shutil
from pathlib import Path

from bus.recording.config_history import ConfigHistory
from deploy.forking.cut import Cut
from schemas.config.loading import dump_config
from schemas.runtime.run_dir import RunDir


def identity_holder(run_dir: RunDir, step: int) -> RunDir:
    """The directory that has the identity of `step`."""
    later = [number for number in _fork_steps(run_dir) if number >= step]
    return _ancestor(run_dir, min(later)) if later else run_dir


def copy_identity(source: RunDir, target: RunDir) -> None:
    target.path.mkdir(parents=True, exist_ok=True)
    for old, new in (source.identity, target.identity), (source.task_digests, target.task_digests):
        if old.exists():
            shutil.copyfile(old, new)


def keep_lineage(cut: Cut, fork: RunDir) -> None:
    """Keep the identity of the steps through the cut, and the config of those that have none among their events."""
    parent = cut.parent.run_dir
    for step in {*_fork_steps(parent), cut.step}:
        if 0 < step <= cut.step:
            copy_identity(identity_holder(parent, step), _ancestor(fork, step))
    configs = ConfigHistory(cut.parent)
    for steps, source in configs.stretches(range(1, cut.step + 1)):
        if isinstance(source, Path):
            fork.config_until(steps[-1]).write_text(dump_config(configs.load(source)), encoding="utf-8")


def _ancestor(run_dir: RunDir, step: int) -> RunDir:
    return RunDir(run_dir.path / "lineage" / f"step_{step:06}")


def _fork_steps(run_dir: RunDir) -> list[int]:
    numbers = (path.name.removeprefix("step_") for path in run_dir.path.glob("lineage/step_*"))
    return [int(number) for number in numbers if number.isdecimal()]
