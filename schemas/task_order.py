"""Which environment each group has, and which draw of it.

An environment's tasks come in an endless order that its seed decides, and a *draw* is a place in that order. So none of
this needs the tasks themselves.
"""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby

from schemas.errors import ConfigError
from schemas.events import Cursor, Stage, TasksOrdered

_PERIOD = 1000
"""The schedule of environments repeats after this many groups, so weights are met to one part in this many."""


class TaskOrder:
    def __init__(self, stages: Sequence[Stage]) -> None:
        """Raises `ConfigError` if a weight is too small for its environment ever to run."""
        self._schedules = [_Schedule(stage) for stage in stages]

    @classmethod
    def of(cls, event: TasksOrdered | None, weights: Mapping[str, float]) -> "TaskOrder":
        """The order that `event` gives. Without one, it is that of a run which has always had `weights`."""
        return cls(event.stages if event else [Stage(first_group=0, weights=_as_floats(weights))])

    @property
    def last_weights(self) -> dict[str, float]:
        return self._schedules[-1].stage.weights

    def draw(self, group: int) -> tuple[str, int]:
        """Return the group's environment and its draw."""
        return self._schedule_of(group).draw(group)

    def with_weights(self, weights: Mapping[str, float], first_group: int) -> TasksOrdered:
        """The order in which groups from `first_group` on have `weights`. No environment skips or repeats a task."""
        cursors = self._schedule_of(first_group).cursors_at(first_group)
        earlier = [each.stage for each in self._schedules if each.stage.first_group < first_group]
        return _checked([*earlier, Stage(first_group=first_group, weights=_as_floats(weights), cursors=cursors)])

    def rewound(
        self,
        *,
        opened: int,
        pending: Iterable[int],
        first_group: int,
        weights: Mapping[str, float],
        restarted: Collection[str] = (),
    ) -> TasksOrdered:
        """The order that goes on, at `first_group`, from the moment when `opened` groups had been opened.

        The tasks of the groups that were `pending` then come first. The environments `restarted` begin anew.
        """
        cursors = self._schedule_of(opened).cursors_at(opened)
        again = {name: _draws(cursor.again) for name, cursor in cursors.items()}
        for name, draw in map(self.draw, pending):
            again.setdefault(name, []).append(draw)
        kept = {
            name: Cursor(_ranges(sorted(set(again[name]))), cursor.next_draw)
            for name, cursor in cursors.items()
            if name not in restarted
        }
        return _checked([Stage(first_group=first_group, weights=_as_floats(weights), cursors=kept)])

    def _schedule_of(self, group: int) -> "_Schedule":
        following = bisect_right(self._schedules, group, key=lambda each: each.stage.first_group)
        return self._schedules[max(following - 1, 0)]


class _Schedule:
    """One stage, worked out."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._turns = _weighted_round_robin(stage.weights)
        self._per_period = Counter(name for name, _ in self._turns)
        if missing := stage.weights.keys() - self._per_period.keys():
            raise ConfigError(f"env.{min(missing)}.weight is under a thousandth of the total, so it would never run")
        self._cursors = dict.fromkeys(stage.weights, Cursor()) | stage.cursors
        self._again = {name: _draws(cursor.again) for name, cursor in self._cursors.items()}

    def draw(self, group: int) -> tuple[str, int]:
        # A group from before the first stage is sampled again only after damage, and then any task will do.
        period, turn = divmod(abs(group - self.stage.first_group), _PERIOD)
        name, earlier_in_period = self._turns[turn]
        count, again = period * self._per_period[name] + earlier_in_period, self._again[name]
        if count < len(again):
            return name, again[count]
        return name, self._cursors[name].next_draw + count - len(again)

    def cursors_at(self, group: int) -> dict[str, Cursor]:
        """Where each environment stands once the groups before `group` have had their tasks."""
        periods, turn = divmod(max(group - self.stage.first_group, 0), _PERIOD)
        in_last_period = Counter(name for name, _ in self._turns[:turn])
        cursors = {}
        for name, cursor in self._cursors.items():
            count, again = periods * self._per_period[name] + in_last_period[name], self._again[name]
            cursors[name] = Cursor(_ranges(again[count:]), cursor.next_draw + max(count - len(again), 0))
        return cursors


def _checked(stages: list[Stage]) -> TasksOrdered:
    _Schedule(stages[-1])
    return TasksOrdered(stages=stages)


def _as_floats(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: float(weight) for name, weight in weights.items()}


def _draws(ranges: Iterable[tuple[int, int]]) -> list[int]:
    return [draw for start, stop in ranges for draw in range(start, stop)]


def _ranges(draws: Iterable[int]) -> list[tuple[int, int]]:
    ranges = []
    for _, pairs in groupby(enumerate(draws), key=lambda pair: pair[1] - pair[0]):
        consecutive = [draw for _, draw in pairs]
        ranges.append((consecutive[0], consecutive[-1] + 1))
    return ranges


def _weighted_round_robin(weights: dict[str, float]) -> list[tuple[str, int]]:
    """For each place in a period, the environment that gets it, and how many places that one had before."""
    due = sorted((0.5 / weight, name, 0) for name, weight in weights.items())
    turns = []
    for _ in range(_PERIOD):
        _, name, count = due[0]
        turns.append((name, count))
        heapq.heapreplace(due, ((count + 1.5) / weights[name], name, count + 1))
    return turns
