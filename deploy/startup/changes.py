"""What differs between the identity that a run has and the one that a config would give it."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from deploy.startup.identity import Identity
from deploy.startup.task_digests import PARTS, UNREAD, Digests

_TASKS_NAMED = 5


class Kind(Enum):
    """What a change would give another meaning."""

    RECORDING = auto()
    """The model, the sampling, the teacher, or the tasks that train."""
    CHECKPOINT = auto()
    """Which tensors train, and how adapters are scaled."""
    EVALUATION = auto()
    """The tasks of an `eval.env`."""


@dataclass(frozen=True)
class Change:
    key: str
    """A key of `identity.json`, such as `seed` or `env.NAME.answers`."""
    was: str | None
    now: str | None
    tasks: tuple[int, ...] = ()
    """For a part of an environment's tasks: the indices of those that differ, as far as that is known."""
    counts: tuple[int, int] | None = None
    """With `tasks`, how many tasks there were and are."""

    @property
    def kind(self) -> Kind:
        return {"trainer": Kind.CHECKPOINT, "eval": Kind.EVALUATION}.get(self.key.partition(".")[0], Kind.RECORDING)

    def __str__(self) -> str:
        section, _, part = self.key.rpartition(".")
        if not _is_part_of_tasks(self.key):
            return f"{self.key}: the run has {self.was or 'none'}, and this config {self.now or 'none'}"
        if not self.counts:
            return f"{section}: the tasks' {part} differ"
        was, now = self.counts
        if was != now:
            first = f"; the first that differs is task {self.tasks[0]}" if self.tasks else ""
            return f"{section}: the run has {was} tasks, and this config {now}{first}"
        named = ", ".join(map(str, self.tasks[:_TASKS_NAMED]))
        more = ", ..." if len(self.tasks) > _TASKS_NAMED else ""
        return f"{section}: the {part} differ in {len(self.tasks)} of {now} tasks (counting from 0: {named}{more})"


def find_changes(stored: Identity, new: Identity) -> list[Change]:
    """List the differences, each once. What `stored` does not cover, as in an earlier release's run, is not compared."""
    was, now = stored.settings, new.settings
    keys = [key for key in was | now if was.get(key) != now.get(key)]
    # A detail counts only if both have it: otherwise its section is new or gone, or was never recorded in detail.
    keys = [key for key in keys if not _is_detail(key) or (key in was and key in now)]
    changes = [Change(key, was.get(key), now.get(key)) for key in keys if not _is_part_of_tasks(key)]
    for section in dict.fromkeys(key.rpartition(".")[0] for key in keys if _is_part_of_tasks(key)):
        changes += _task_changes([key for part in PARTS if (key := f"{section}.{part}") in keys], stored, new)
    # `env.NAME` sums up the prompts and the holdout, and says less than they do.
    explained = {change.key.rpartition(".")[0] for change in changes if change.key.endswith((".prompts", ".holdout"))}
    return [change for change in changes if change.key not in explained]


def _task_changes(keys: list[str], stored: Identity, new: Identity) -> Iterator[Change]:
    """Compare one environment's parts. Fields hold the prompt and the answer too, so they name only further tasks."""
    named = np.empty(0, dtype=np.intp)
    for key in keys:
        was, now = stored.settings[key], new.settings[key]
        if key not in stored.digests:
            yield Change(key, was, now)
            continue
        before, after = stored.digests[key], new.digests[key]
        tasks = _differing(before, after)
        if key.endswith(".fields"):
            tasks = np.setdiff1d(tasks, named)
        named = np.union1d(named, tasks)
        if len(tasks) or len(before) != len(after):
            yield Change(key, was, now, tuple(tasks.tolist()), (len(before), len(after)))
        if len(before) != len(after):
            return  # Every part would say the same.


def _differing(before: Digests, after: Digests) -> np.ndarray:
    shared = min(len(before), len(after))
    was, now = before[:shared], after[:shared]
    return np.flatnonzero((was != now) & (was != UNREAD) & (now != UNREAD))


def _is_detail(key: str) -> bool:
    """Whether the key is one of LoRA's settings, or says more about an environment."""
    return key.startswith(("trainer.", "eval.")) or (key.startswith("env.") and key.count(".") == 2)


def _is_part_of_tasks(key: str) -> bool:
    return _is_detail(key) and key.rpartition(".")[2] in PARTS
