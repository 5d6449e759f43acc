"""Noticing that a run has diverged, and telling the user how to go on."""

import math
from collections.abc import Mapping, Sequence

from schemas.engine_api import NOT_FINITE
from schemas.errors import RunError
from schemas.events import EngineState, Event, GroupDropped, GroupFinished
from schemas.runtime.run_dir import RunDir

_GROUPS_IN_A_ROW = 32
"""One task may overflow by itself. So many, with no group finished between them, are the weights' fault."""


class Diverged(RunError):
    """The weights are of no use. `TrainerSession` adds how to go on."""

    def __init__(self, symptom: str, step: int | None = None) -> None:
        """`step` is that of the first weights that may be bad. None stands for those of the last reported step."""
        super().__init__(symptom)
        self.step = step


def explain(symptom: str, step: int, run_dir: RunDir) -> RunError:
    """Word the error that ends a run whose weights may be bad from `step` on."""
    checkpoints = run_dir.saved_checkpoints()
    good = [path for number, path in checkpoints.items() if number < step]
    bad = [str(path) for number, path in checkpoints.items() if number >= step]
    cure = "Lower trainer.lr, or look for extreme rewards and advantages in metrics.jsonl"
    if step == 0:
        cure = "Check the model's weights and model.dtype, and look for extreme rewards in metrics.jsonl"
    if not good:
        way_on = f"There is no good checkpoint. {cure}; then start again with another --out"
    else:
        delete = f"delete {' and '.join(bad)}, and " if bad else ""
        way_on = f"The last good checkpoint is {good[-1]}. {cure}; then {delete}resume the run"
    return RunError(f"the run has diverged: {symptom}. {way_on}")


class SkippedUpdates:
    """Counts the updates in a row whose gradient was not finite, from the metrics that a loop reports."""

    def __init__(self, limit: int) -> None:
        self.in_a_row = 0
        self._limit = limit
        self._first_step = 0

    def note(self, step: int, updates: int, metrics: Mapping[str, float | None]) -> None:
        """Count a step of `updates` updates. A loop without `update_skipped` is judged by its `grad_norm`."""
        skipped, norm = metrics.get("update_skipped"), metrics.get("grad_norm")
        if skipped is None:
            skipped = updates if norm is not None and not math.isfinite(norm) else 0
        if skipped < updates:
            self.in_a_row = 0
            return
        if not self.in_a_row:
            self._first_step = step
        self.in_a_row += updates

    def require_below_limit(self) -> None:
        if self.in_a_row >= self._limit:
            raise Diverged(
                f"the gradients of {self.in_a_row} updates in a row, from step {self._first_step} on, were not finite "
                "(trainer.max_skipped_updates)",
                self._first_step - 1,
            )


class NonFiniteReplies:
    """Counts the groups in a row that were dropped because an engine's numbers were not finite."""

    def __init__(self) -> None:
        self._in_a_row = 0
        self._first_step = 0
        self._in_every_group: set[str] = set()
        """The engines that each of those groups used."""

    def note(self, event: Event, served_step: int | None, engines: Sequence[EngineState] = ()) -> None:
        """Count a new entry of the log. Raises `Diverged`, unless the fault may be in some of the `engines` alone."""
        if isinstance(event, GroupFinished):
            self._in_a_row = 0
        elif isinstance(event, GroupDropped) and event.reason == "bad_reply" and NOT_FINITE in event.detail:
            if not self._in_a_row:
                self._first_step, self._in_every_group = served_step or 0, set(event.engines)
            self._in_a_row += 1
            self._in_every_group.intersection_update(event.engines)
            serving = {engine.name for engine in engines if engine.label}
            has_a_suspect = self._in_every_group and not self._in_every_group.issuperset(serving)
            if self._in_a_row >= _GROUPS_IN_A_ROW and not has_a_suspect:
                raise Diverged(
                    f"the engines' logits were not finite for {self._in_a_row} groups in a row, with the weights of "
                    f"step {self._first_step} or later. The last of those groups: {event.detail.rstrip('.')}",
                    self._first_step,
                )
