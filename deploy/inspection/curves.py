"""A run's metrics as curves over its steps, and the words for them."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bus.recording.evaluations import read_summaries
from bus.recording.history import History
from bus.recording.reader import Warn
from schemas.errors import RecordingError
from schemas.events import StepTrained
from schemas.runtime.run_dir import RunDir

TITLES = {
    "reward_mean": "Reward",
    "sampled_reward_mean": "Reward, with filtered groups",
    "entropy": "Entropy",
    "completion_tokens": "Sampled tokens in a rollout",
    "hit_max_tokens": "Share of rollouts out of tokens",
    "grad_norm": "Gradient norm",
    "loss": "Loss",
    "lr": "Learning rate",
    "clip_fraction": "Share of tokens clipped",
    "ref_kl": "KL from the policy to the reference",
    "teacher_kl": "KL from the policy to the teacher",
    "mismatch_kl": "KL from the engines to the trainer",
    "route_disagreement": "Share of routers that would choose otherwise",
    "policy_lag": "Lag, in steps",
    "truncated": "Share of samples cut by the packer",
}
"""The metrics that a researcher looks at first, in that order."""
STEP_PARTS = {
    "train_s": "training",
    "data_wait_s": "waiting for data",
    "export_s": "exporting",
    "checkpoint_s": "checkpointing",
    "eval_wait_s": "waiting for evaluation",
}
"""These add up to `step_s`."""
_NO_QUANTITIES = frozenset({"step", "worst_group", "worst_rollout"})
_OF_EXPERTS = frozenset({"route_disagreement", "prefix_route_agreement"})


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


class _Row(NamedTuple):
    columns: dict[str, int]
    """Each metric's place in `values`. Rows with the same metrics share this."""
    values: NDArray[np.float64]


class Curves:
    """The metrics of training and of evaluation. `update` reads only the steps that are new, so it can follow a live run."""

    def __init__(self) -> None:
        self._by_position: dict[int, _Row] = {}
        self._trained: dict[int, _Row] = {}
        self._evaluated: dict[int, _Row] = {}
        self._columns: dict[tuple[str, ...], dict[str, int]] = {}
        self._inapplicable = _NO_QUANTITIES

    def update(self, run_dir: RunDir, history: History | None, warn: Warn) -> None:
        """Read the run as it is now. A directory of `rollbus eval` has no `history`."""
        try:
            self._evaluated = {each.step: self._row(each.metrics) for each in read_summaries(run_dir)}
        except RecordingError as error:
            self._evaluated = {}
            warn(f"leaving out the evaluations: {error}")
        self._trained = {} if history is None else self._read_steps(history, warn)
        with suppress(RecordingError):
            if history and history.model and history.model.layout is None:
                self._inapplicable = _NO_QUANTITIES | _OF_EXPERTS

    @property
    def last_step(self) -> int:
        return max(self._trained, default=0)

    @property
    def evaluated_steps(self) -> list[int]:
        return sorted(self._evaluated)

    def names(self) -> list[str]:
        """The metrics that have a value at some step. A model without experts has none of the metrics of routing."""
        rows_by_columns: dict[int, list[_Row]] = {}
        for row in [*self._trained.values(), *self._evaluated.values()]:
            rows_by_columns.setdefault(id(row.columns), []).append(row)
        found: set[str] = set()
        for rows in rows_by_columns.values():
            has_value = np.zeros(len(rows[0].values), bool)
            for row in rows:
                has_value |= np.isfinite(row.values)
            found.update(name for name, place in rows[0].columns.items() if has_value[place])
        return sorted(found - self._inapplicable)

    def curve(self, name: str) -> Curve:
        """The metric's finite values, in the order of steps. The names of evaluations' metrics begin with `eval/`."""
        if name in self._inapplicable:
            return Curve([], [])
        rows = self._evaluated if name.startswith("eval/") else self._trained
        steps = np.array([step for step, row in rows.items() if name in row.columns], np.int64)
        values = np.array([row.values[row.columns[name]] for row in rows.values() if name in row.columns])
        finite = np.isfinite(values)
        return Curve(steps[finite].tolist(), values[finite].tolist())

    def _read_steps(self, history: History, warn: Warn) -> dict[int, _Row]:
        """A step that was trained again after a crash has the metrics of the last time."""
        recording = history.recording
        marks = {mark.step: mark for mark in recording.index.marks(StepTrained.topic)}
        unread = [mark for mark in marks.values() if mark.position not in self._by_position]
        for position, record in recording.readable(unread, warn):
            if isinstance(record.event, StepTrained):
                self._by_position[position] = self._row(record.event.metrics)
        read = [mark for _, mark in sorted(marks.items()) if mark.position in self._by_position]
        return {mark.step: self._by_position[mark.position] for mark in read}

    def _row(self, metrics: Mapping[str, float | None]) -> _Row:
        names = tuple(metrics)
        if names not in self._columns:
            self._columns[names] = {name: place for place, name in enumerate(names)}
        return _Row(self._columns[names], np.array(list(metrics.values()), np.float64))  # None becomes NaN.


def read_curves(history: History, warn: Warn) -> Curves:
    curves = Curves()
    curves.update(history.run_dir, history, warn)
    return curves


def in_reading_order(names: Iterable[str]) -> list[str]:
    """Put first the metrics of `TITLES`, with each held-out reward after the reward, and the rest by name."""
    ranks = {name: float(rank) for rank, name in enumerate(TITLES)}

    def place(name: str) -> tuple[float, str]:
        return 1.5 if is_held_out_reward(name) else ranks.get(name, len(ranks)), name

    return sorted(names, key=place)


def is_held_out_reward(name: str) -> bool:
    """Whether it is the mean reward of a whole environment of evaluation, and not that of one of its splits."""
    section, _, rest = name.partition("/")
    env, _, metric = rest.partition("/")
    return section == "eval" and metric == "reward_mean" and "." not in env
