"""The latest mean reward of each task, from which workers sample by difficulty.

The log's old results are trimmed away, so the recorder saves this table before each trim. A task's highest group id
wins, which makes the table the same in whatever order the saved copy and the log are read, and however they overlap.
"""

import logging
from collections.abc import Iterable
from statistics import fmean

import msgspec
from xxhash import xxh3_64_intdigest

from schemas.events import Event, GroupFinished, Rewound
from schemas.runtime.files import sync, write_atomically, writing
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses

logger = logging.getLogger("rollbus")


class _Latest(msgspec.Struct, frozen=True, array_like=True, gc=False):
    group: int
    mean_reward: float


_Table = dict[str, dict[int, _Latest]]


class _Saved(msgspec.Struct, frozen=True, array_like=True):
    """The file's layout. An older file is a bare `_Table`."""

    checksum: int
    """XXH3, 64 bits, of `table`."""
    table: bytes


class TaskRewards:
    def __init__(self, envs: Iterable[str]) -> None:
        """Make an empty table that follows the tasks of `envs`."""
        self._table: _Table = {name: {} for name in envs}
        self._first_valid: dict[str, int] = {}
        """By environment, the first group since its reward was last changed."""

    def mean_reward(self, env: str, task: int) -> float | None:
        """Return the mean reward of the task's latest group, or None if it has had none."""
        latest = self._table[env].get(task)
        return latest.mean_reward if latest else None

    def note(self, event: Event) -> None:
        if isinstance(event, Rewound):
            for env in self._table.keys() & event.changed_envs:
                self._first_valid[env] = event.first_group
                self._forget_invalid(env)
        elif isinstance(event, GroupFinished) and event.env in self._table and event.rollouts:
            tasks = self._table[event.env]
            if event.task not in tasks or tasks[event.task].group < event.group:
                tasks[event.task] = _Latest(event.group, fmean(rollout.reward for rollout in event.rollouts))

    def save(self, run_dir: RunDir) -> None:
        if self._table:
            table = msgspec.msgpack.encode(self._table)
            with writing(run_dir.task_rewards):
                write_atomically(run_dir.task_rewards, msgspec.msgpack.encode(_Saved(xxh3_64_intdigest(table), table)))
                sync(run_dir.task_rewards, run_dir.path)

    def load(self, run_dir: RunDir) -> None:
        """Add what was last saved, if anything was. A damaged file gets a warning: each task's next group mends it."""
        path = run_dir.task_rewards
        forget_misses(path, below=run_dir.path)
        if not self._table or not path.exists():
            return
        try:
            saved = _decode(path.read_bytes())
        except (OSError, ValueError, MemoryError, msgspec.DecodeError) as error:
            logger.warning("warning: %s is damaged (%s), so sampling by difficulty takes its tasks as new", path, error)
            return
        for env, tasks in self._table.items():
            for task, latest in saved.get(env, {}).items():
                # Of two results for one group, the saved one came first, and so is the one that counts.
                if task not in tasks or tasks[task].group <= latest.group:
                    tasks[task] = latest
            self._forget_invalid(env)

    def _forget_invalid(self, env: str) -> None:
        first = self._first_valid.get(env, 0)
        self._table[env] = {task: latest for task, latest in self._table[env].items() if latest.group >= first}


def _decode(data: bytes) -> _Table:
    saved = msgspec.msgpack.decode(data, type=_Saved | _Table)
    if not isinstance(saved, _Saved):
        table: _Table = saved
        return table
    if xxh3_64_intdigest(saved.table) != saved.checksum:
        raise ValueError("its checksum is wrong")
    return msgspec.msgpack.decode(saved.table, type=_Table)
