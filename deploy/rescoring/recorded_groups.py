"""One pass over a recording, which gives each group's result with its step and the config that it was sampled under."""

from collections.abc import Iterator
from dataclasses import dataclass

from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from schemas.config.run import RunConfig
from schemas.events import (
    SUPERSEDED,
    DropsCommitted,
    GroupDropped,
    GroupFinished,
    Rewound,
    RunConfigured,
    StepCommitted,
)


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


def recorded_groups(recording: Recording, first: int, last: int) -> Iterator[RecordedGroup]:
    """Yield the groups of the steps `first` to `last` in the order of their steps. Raises `Damaged`.

    Superseded groups are no part of the history. Only the results of pending groups are held in memory.
    """
    configs = ConfigHistory(recording)
    has_no_config = not recording.index.marks(RunConfigured.topic) or _begins_without_config(recording)
    config = configs.load(configs.source_of(1) if has_no_config else recording.run_dir.config)
    superseded = _superseded_stretches(recording)
    pending: dict[int, tuple[GroupFinished | GroupDropped, RunConfig]] = {}
    for position, record in recording.since_step(first - 1):
        match event := record.event:
            case GroupFinished() | GroupDropped():
                if not any(position in stretch for stretch in superseded):
                    pending.setdefault(event.group, (event, config))
            case StepCommitted() | DropsCommitted():
                step = event.step if isinstance(event, StepCommitted) else event.totals.step + 1
                if step > last:
                    return
                for drop in event.drops:
                    if (found := pending.pop(drop.group, None)) and step >= first and drop.reason != SUPERSEDED:
                        yield RecordedGroup(*found, step, drop_reason=drop.reason)
                if isinstance(event, StepCommitted):
                    for taken in event.taken:
                        if (found := pending.pop(taken.group, None)) and step >= first:
                            yield RecordedGroup(*found, step, taken.advantages)
                    # A result that came twice may have come again after its group was settled.
                    pending = {group: found for group, found in pending.items() if group >= event.totals.first_pending}
            case RunConfigured():
                config = configs.load(event)
            case Rewound():
                pending.clear()
    if recording.committed_step() < last:  # A packer lists the workers' drops only now and then.
        for result, then in pending.values():
            if isinstance(result, GroupDropped):
                yield RecordedGroup(result, then, last, drop_reason=result.reason)


def _begins_without_config(recording: Recording) -> bool:
    """Whether the first steps are of format 1, which recorded no config."""
    return recording.index.marks(RunConfigured.topic, StepCommitted.topic)[0].topic != RunConfigured.topic


def _superseded_stretches(recording: Recording) -> list[range]:
    """The positions between each rewind and the manifest before it. Any number of results may be there."""
    stretches, manifest = [], 0
    for mark in recording.index.marks(StepCommitted.topic, Rewound.topic):
        if mark.topic == Rewound.topic:
            stretches.append(range(manifest, mark.position))
        else:
            manifest = mark.position
    return stretches
