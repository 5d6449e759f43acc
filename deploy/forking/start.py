"""Choosing the checkpoint from which a fork reaches its step, and checking all that it needs on the way."""

import shutil
from collections.abc import Callable, Iterator

from bus.payload_files import PayloadFiles
from bus.recording.history import History
from bus.recording.index import Mark
from bus.recording.segments import Damaged
from deploy.console.wording import step_range
from deploy.forking.sharing import share_directory
from schemas.errors import DamageError, RunError
from schemas.events import CheckpointSaved, StepTrained
from schemas.runtime.checksums import verify_directory
from schemas.runtime.run_dir import RunDir


def last_trained_step(parent: History) -> int:
    return max((mark.step for mark in parent.recording.index.marks(StepTrained.topic)), default=0)


def share_start(parent: History, fork: RunDir, step: int, warn: Callable[[str], None]) -> int:
    """Give `fork` the last whole checkpoint through `step`, and return its step, or 0 if there is none.

    `fork` must have the payloads already. Its own links are what is checked, since a live parent may delete its files.
    Raises `RunError` if the rollouts of a step between that checkpoint and `step` are not whole.
    """
    saved = [mark for mark in _on_disk(parent) if mark.step <= step]
    while saved and (problem := _share_checkpoint(parent, fork, saved[-1])):
        warn(f"the checkpoint of step {saved.pop().step} cannot be used: {problem}")
    start = saved[-1].step if saved else 0
    if (lost := first_step_without_rollouts(parent, PayloadFiles(fork), range(start + 1, step + 1))) is not None:
        starts = [0, *(mark.step for mark in _on_disk(parent) if not start < mark.step <= step)]
        raise RunError(
            f"cannot fork at step {step}: step {lost} must be trained again, and its rollouts are gone or "
            f"damaged. Within reach: {', '.join(_within_reach(parent, starts, lost=lost))}"
        )
    return start


def first_step_without_rollouts(history: History, files: PayloadFiles, steps: range) -> int | None:
    """Read the payloads of `steps` in `files` against their checksums, and return the first step that lacks one."""
    for step in steps:
        if not all(files.is_whole(group.payload) for group in history.groups_of(step)):
            return step
    return None


def share_earlier_checkpoints(parent: History, fork: RunDir, start: int) -> None:
    """Let the fork be forked far back as cheaply as its parent. Its own `[checkpoint]` decides how long they stay."""
    for mark in _on_disk(parent):
        if mark.step < start:
            share_directory(parent.run_dir.inside(mark.name), fork.inside(mark.name))


def _on_disk(parent: History) -> list[Mark]:
    return [mark for mark in parent.recording.checkpoints().values() if parent.run_dir.inside(mark.name).is_dir()]


def _share_checkpoint(parent: History, fork: RunDir, mark: Mark) -> str | None:
    """Return what is wrong with the checkpoint, if it cannot be shared."""
    source, target = parent.run_dir.inside(mark.name), fork.inside(mark.name)
    try:
        checksum = parent.recording.event(mark, CheckpointSaved).checksum
        share_directory(source, target)
        verify_directory(target, checksum)
    except (DamageError, Damaged) as damage:
        shutil.rmtree(target, ignore_errors=True)
        return str(damage).replace(str(target), str(source))
    return None


def _within_reach(parent: History, starts: list[int], *, lost: int) -> Iterator[str]:
    """Name the steps that can be reached from the checkpoints of `starts`."""
    reached, last = -1, last_trained_step(parent)
    for start in starts:
        if start > reached:
            reached = start
            while reached < last and reached + 1 != lost and _has_rollouts(parent, reached + 1):
                reached += 1
            yield step_range(start, reached)


def _has_rollouts(parent: History, step: int) -> bool:
    try:
        return all(map(parent.has_payload, parent.groups_of(step)))
    except Damaged:
        return False
