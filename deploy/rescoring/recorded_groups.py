"""The groups of a range of steps, each with the config that it was sampled under."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from bus.recording.config_history import ConfigHistory
from bus.recording.fates import fates_in_steps
from bus.recording.history import History
from schemas.config.run import RunConfig
from schemas.events import GroupDropped, GroupFinished, RunConfigured


@dataclass(frozen=True, slots=True)
class RecordedGroup:
    result: GroupFinished | GroupDropped
    config: RunConfig
    """The run's config when the result was recorded."""
    step: int
    """The step that trained on it, or that was being filled when it was dropped."""
    advantages: list[float] | None = None
    """None if it was dropped."""
    drop_reason: str = ""


def recorded_groups(history: History, first: int, last: int) -> Iterator[RecordedGroup]:
    """Yield the groups of the steps `first` to `last` in the order of their steps, but for the superseded. Raises `Damaged`."""
    recording = history.recording
    configs, marks = ConfigHistory(recording), recording.index.marks(RunConfigured.topic)

    @lru_cache(maxsize=4)
    def config_after(count: int) -> RunConfig:
        """The config once `count` have been recorded. Format 1 recorded none."""
        return configs.load(recording.event(marks[count - 1], RunConfigured) if count else configs.source_of(1))

    for fate in fates_in_steps(history, first, last):
        if fate.step is not None and not fate.superseded:
            config = config_after(bisect_right(marks, fate.position, key=lambda mark: mark.position))
            yield RecordedGroup(fate.result, config, fate.step, fate.advantages, fate.drop.reason if fate.drop else "")
