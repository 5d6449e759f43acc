"""A recording's surviving history, by group and by step. Each question reads only the records near its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from bus.payload_files import PayloadFiles
from bus.recording.config_history import ConfigHistory, ConfigSource
from bus.recording.index import DAMAGE
from bus.recording.reader import Recording, Warn
from bus.recording.segments import BEGINNING, Damaged
from schemas.columns import Columns
from schemas.config.moved_files import overrides_for_moves
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.events import (
    Drop,
    EnginesReported,
    EngineState,
    GroupDropped,
    GroupFinished,
    ModelAnnounced,
    Sample,
    StepCommitted,
    StepTrained,
)
from schemas.group_payload import decode_columns
from schemas.runtime.run_dir import RunDir

Metrics = dict[str, int | float | None]


@dataclass(frozen=True)
class StoredSample:
    sample: Sample
    columns: Columns
    number: int
    """Within its group."""


class Outcome(NamedTuple):
    """A group's result, and what became of it."""

    result: GroupFinished | GroupDropped
    step: int | None = None
    """The step that trained on it."""
    advantages: list[float] | None = None
    drop: Drop | None = None

    @property
    def finished(self) -> GroupFinished:
        """The result, for a caller that needs rollouts."""
        if isinstance(result := self.result, GroupDropped):
            raise RunError(f"group {result.group} has no rollouts; it was dropped ({result.reason}: {result.detail})")
        return result


def open_recording(run_dir: RunDir, warn: Warn | None = None) -> Recording:
    """Open the recording for a user's command. `warn` is told if its tail is lost."""
    recording = Recording(run_dir)
    if not recording.segments.last():
        raise RunError(f"{run_dir.path} holds no recording")
    if warn and recording.index.lost_tail:
        warn(f"{recording.index.lost_tail}; the history ends there, and a resume does the rest again")
    return recording


class History:
    """Whatever needs a damaged record raises `Damaged`."""

    def __init__(self, run_dir: RunDir, warn: Warn | None = None) -> None:
        self.run_dir = run_dir
        self.files = PayloadFiles(run_dir)
        self.recording = open_recording(run_dir, warn)
        self._index = self.recording.index
        self._manifests = self.recording.manifests()
        self._trained = {mark.step: mark for mark in self._index.marks(StepTrained.topic)}
        self._config_history = ConfigHistory(self.recording)
        self._config_source: ConfigSource = run_dir.config
        self._moves: list[str] = []

    @property
    def steps(self) -> list[int]:
        """The committed steps, in order."""
        return sorted(self._manifests)

    @cached_property
    def model(self) -> ModelAnnounced | None:
        marks = self._index.marks(ModelAnnounced.topic)
        return self.recording.event(marks[-1], ModelAnnounced) if marks else None

    @property
    def config(self) -> RunConfig:
        return self.config_with([])

    def config_with(self, overrides: Sequence[str]) -> RunConfig:
        """The directory's config, or the one that `use_config_of` chose, with `KEY=VALUE` overrides."""
        return self._config_history.load(self._config_source, [*self._moves, *overrides])

    def use_config_of(self, steps: range, warn: Warn) -> None:
        """Make `config` the one with which the last of `steps` was trained, with its files where they are now."""
        configs = self._config_history
        self._config_source = configs.source_of(steps[-1])
        self._moves = overrides_for_moves(configs.load(self._config_source), configs.load(self.run_dir.config))
        if configs.differ(steps[0], steps[-1]):
            warn(f"step {steps[0]} was trained with other settings, and all steps now get those of step {steps[-1]}")

    def step(self, number: int) -> StepCommitted:
        if number in self._manifests:
            return self.recording.event(self._manifests[number], StepCommitted)
        for damage in self._index.marks(DAMAGE):
            if damage.position > self._end_of(number - 1):
                raise Damaged(damage.position, damage.name)
        held = f"steps {self.steps[0]} to {self.steps[-1]}" if self._manifests else "no step yet"
        raise RunError(f"the recording has no step {number}; it has {held}")

    def metrics_of(self, step: int) -> Metrics | None:
        """The metrics of the last time that `step` was trained."""
        return self.recording.event(self._trained[step], StepTrained).metrics if step in self._trained else None

    def engines_at(self, step: int) -> list[EngineState]:
        """What each engine served when `step` was committed."""
        end = self._end_of(step)
        reports = [mark for mark in self._index.marks(EnginesReported.topic) if mark.position < end]
        return self.recording.event(reports[-1], EnginesReported).engines if reports else []

    def groups_of(self, step: int) -> list[GroupFinished]:
        """The groups that `step` trains on, in its manifest's order."""
        numbers = [taken.group for taken in self.step(step).taken]
        results = self.results_of(numbers, step)
        return [_with_rollouts(number, results.get(number)) for number in numbers]

    def trained_in(self, step: int) -> list[Outcome]:
        pairs = zip(self.groups_of(step), self.step(step).taken, strict=True)
        return [Outcome(group, step, taken.advantages) for group, taken in pairs]

    def results_of(self, groups: Sequence[int], step: int) -> dict[int, GroupFinished | GroupDropped]:
        """Find the results of those of `groups` that had one when `step` was committed."""
        results: dict[int, GroupFinished | GroupDropped] = {}
        if not (wanted := set(groups)):
            return results
        stop = self._manifests[step].position if step in self._manifests else self._index.progress.end
        for _, record in self.recording.history(self._index.before_opening(min(wanted), latest=stop), stop):
            if isinstance(event := record.event, GroupFinished | GroupDropped) and event.group in wanted:
                results.setdefault(event.group, event)
                if len(results) == len(wanted):
                    break
        return results

    def has_payload(self, group: GroupFinished) -> bool:
        return self.files.has(group.payload)

    def samples(self, group: GroupFinished) -> list[list[StoredSample]]:
        """Read the samples of each rollout. Raises `PayloadError`."""
        columns = decode_columns(group, self.files.read(group.payload, 0))
        rollouts: list[list[StoredSample]] = []
        start = number = 0
        for rollout in group.rollouts:
            rollouts.append([])
            for sample in rollout.samples:
                own = {name: rows[start : start + sample.length] for name, rows in columns.items()}
                rollouts[-1].append(StoredSample(sample, own, number))
                start, number = start + sample.length, number + 1
        return rollouts

    def routes(self, group: GroupFinished, sample: int) -> NDArray[Any] | None:
        """`[tokens - 1, moe_layers, top_k]`, or None in a run without routes."""
        if self.model is None or (layout := self.model.layout) is None:
            return None
        rows = self.files.read(group.payload, 1 + sample).view(layout.dtype)
        return rows.reshape(-1, len(layout.moe_layers), layout.top_k)

    def _end_of(self, step: int) -> int:
        """The position of the last manifest through `step`."""
        return max((mark.position for mark in self._manifests.values() if mark.step <= step), default=BEGINNING)


def _with_rollouts(group: int, result: GroupFinished | GroupDropped | None) -> GroupFinished:
    if not isinstance(result, GroupFinished):
        raise RunError(f"the recording has no rollouts of group {group}, though a step trains on it")
    return result
