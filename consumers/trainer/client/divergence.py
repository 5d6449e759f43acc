"""Noticing that a run has diverged, and telling the user how to go on."""

import math
from collections.abc import Mapping, Sequence

from schemas.config.steering import describe_change
from schemas.engine_api import NOT_FINITE
from schemas.errors import RunError
from schemas.events import EngineState, Event, GroupDropped, GroupFinished, SettingChange
from schemas.runtime.run_dir import RunDir

_GROUPS_IN_A_ROW = 32
"""One task may overflow by itself. If this many groups do, with none finished between them, the weights are at fault."""


class Diverged(RunError):
    """The weights are of no use. `TrainerSession` adds how to go on."""

    def __init__(self, symptom: str, step: int | None = None) -> None:
        """`step` is that of the first weights that may be bad. None stands for those of the last reported step."""
        super().__init__(symptom)
        self.step = step


def explain(symptom: str, step: int, run_dir: RunDir, changes: Sequence[SettingChange] = ()) -> RunError:
    """Word the error that ends a run whose weights may be bad from `step` on. `changes` are those that it has now."""
    checkpoints = run_dir.saved_checkpoints()
    good = [path for number, path in checkpoints.items() if number < step]
    bad = [str(path) for number, path in checkpoints.items() if number >= step]
    cure = "Lower trainer.lr, or look for extreme rewards and advantages in metrics.jsonl"
    if step == 0:
        cure = "Check the model's weights and model.dtype, and look for extreme rewards in metrics.jsonl"
    if not good:
        way_on = f"There is no good checkpoint. {cure}; then start again with another --out, or `rollbus fork` an earlier step"
    else:
        delete = f"delete {' and '.join(bad)}, and " if bad else ""
        way_on = f"The last good checkpoint is {good[-1]}. {cure}; then {delete}resume the run"
    if steered := [change for change in changes if change.key.startswith("trainer.")]:
        way_on += (
            f". Note that `rollbus set` has made {', '.join(map(describe_change, steered))}. A resume keeps such a change "
            "unless its config has a new value for the key, and a fork from before the change does not have it"
        )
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
        self._blamed: set[str] = set()
        """The engines that gave those numbers, as far as their replies had names."""

    def note(self, event: Event, served_step: int | None, engines: Sequence[EngineState] = ()) -> None:
        """Count a new entry of the log. Raises `Diverged`, unless the fault may be in some of the `engines` alone."""
        if isinstance(event, GroupFinished):
            self._in_a_row = 0
        elif isinstance(event, GroupDropped) and event.reason == "bad_reply" and NOT_FINITE in event.detail:
            if not self._in_a_row:
                self._first_step, self._blamed = served_step or 0, set()
            self._in_a_row += 1
            self._blamed.update(event.blamed)
            if self._in_a_row >= _GROUPS_IN_A_ROW and not self._has_suspects(engines):
                raise Diverged(
                    f"the engines' logits were not finite for {self._in_a_row} groups in a row, with the weights of "
                    f"step {self._first_step} or later. The last of those groups: {event.detail.rstrip('.')}",
                    self._first_step,
                )

    def _has_suspects(self, engines: Sequence[EngineState]) -> bool:
        """Whether half of the engines that serve, or of the run's own, have given no such numbers."""
        serving = {engine.name for engine in engines if engine.label}
        own = serving - {engine.name for engine in engines if engine.joined}
        return bool(self._blamed) and any(
            names and 2 * len(names & self._blamed) <= len(names) for names in (serving, own)
        )
