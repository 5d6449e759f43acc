"""What became of each group, and at which step. No reader here holds the groups that a rewind superseded in memory."""

from collections.abc import Iterator
from typing import NamedTuple

from bus.recording.history import History, Outcome
from bus.recording.index import Mark
from bus.recording.rewind import superseded_drop
from bus.recording.segments import BEGINNING
from schemas.errors import RunError
from schemas.events import (
    SKIP_REASONS,
    SUPERSEDED,
    Drop,
    DropsCommitted,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    Rewound,
    StepCommitted,
    Totals,
)


class Fate(NamedTuple):
    result: GroupFinished | GroupDropped
    position: int
    """Of the result's record."""
    step: int | None = None
    """The step that trained on the group, or that was being filled when it was dropped. None while it is pending."""
    advantages: list[float] | None = None
    """Set if it was trained on."""
    drop: Drop | None = None

    @property
    def trained(self) -> bool:
        return self.advantages is not None

    @property
    def superseded(self) -> bool:
        return self.drop is not None and self.drop.reason == SUPERSEDED

    @property
    def skipped(self) -> bool:
        """Whether sampling by difficulty passed over the task, so that nothing was sampled."""
        return isinstance(self.result, GroupDropped) and self.result.reason in SKIP_REASONS

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.result, self.step if self.trained else None, self.advantages, self.drop)


def fates(history: History, start: int = BEGINNING, stop: int | None = None) -> Iterator[Fate]:
    """Yield each group with a result that was opened from `start` on, as it is settled, and at last those that are not.

    After the manifest of a step that a rewind went back to, every result up to that rewind is known to be superseded.
    It is yielded at once, long before the decision that says so.
    """
    recording = history.recording
    rewound_at = {mark.step: mark.position for mark in recording.index.marks(Rewound.topic)}
    committed = max((step for step, mark in recording.manifests().items() if mark.position < start), default=0)
    running: set[int] = set()
    results: dict[int, Fate] = {}
    opened = 0
    for position, record in recording.history(start, stop):
        match event := record.event:
            case GroupFinished() | GroupDropped() if event.group in running:
                running.remove(event.group)
                if position < rewound_at.get(committed, 0):
                    drop = superseded_drop(event.group, committed)
                    yield Fate(event, position, committed + 1, drop=drop)
                else:
                    results[event.group] = Fate(event, position)
            case GroupsOpened():
                running.update(group for group in event.groups if group >= opened)
                opened = max(opened, max(event.groups, default=-1) + 1)
            case DropsCommitted():
                yield from _dropped(event.drops, event.totals.step + 1, running, results)
            case StepCommitted():
                committed = event.step
                for taken in event.taken:
                    if taken.group in results:
                        yield results.pop(taken.group)._replace(step=committed, advantages=taken.advantages)
                yield from _dropped(event.drops, committed, running, results)
            case Rewound():
                opened = event.first_group
    for pending in results.values():
        if isinstance(result := pending.result, GroupDropped):  # No packer has said so yet, but its fate is certain.
            yield pending._replace(step=committed + 1, drop=Drop(result.group, result.reason, result.detail))
        else:
            yield pending


def fates_in(history: History, step: int) -> Iterator[Fate]:
    """Yield the groups that `step` trained on, and those that were dropped while it was filled."""
    return fates_in_steps(history, step, step)


def fates_in_steps(history: History, first: int, last: int, *, superseded: bool = True) -> Iterator[Fate]:
    """`fates_in`, for the steps `first` to `last`. Without `superseded`, those before `first` are not even read."""
    recording = history.recording
    manifests = recording.manifests()
    before, own = manifests.get(first - 1), manifests.get(last)
    start = recording.index.before_opening(before.first_pending, latest=before.position) if before else BEGINNING
    if not superseded and (rewind := recording.rewind_at(first - 1)):
        start = rewind.position
    for fate in fates(history, start, own.position + 1 if own else None):
        if fate.step is not None and first <= fate.step <= last and (superseded or not fate.superseded):
            yield fate


def fate_of(history: History, group: int) -> Fate:
    recording = history.recording
    settled = (mark.position + 1 for mark in recording.manifests().values() if mark.first_pending > group)
    stop = min(settled, default=recording.index.progress.end)
    for fate in fates(history, recording.index.before_opening(group, latest=stop), stop):
        if fate.result.group == group:
            return fate
    raise RunError(f"the recording has no result of group {group}")


def rewinds_to(history: History, step: int) -> list[Rewound]:
    """The rewinds that went back to `step`, in order."""
    marks = history.recording.index.marks(Rewound.topic)
    return [history.recording.event(mark, Rewound) for mark in marks if mark.step == step]


def drops_since_rewind(history: History, step: int) -> list[Drop]:
    """The drops that were committed while `step` was filled, but for the superseded ones, which are not even read."""
    manifest = history.recording.manifests()[step]
    decisions = _decisions(history, _beginning_of(history, step), manifest.position + 1)
    return [drop for each in decisions if _step_of(each) == step for drop in each.drops]


def last_totals(history: History) -> Totals:
    totals = Totals()
    for decision in _decisions(history, _beginning_of(history, history.recording.committed_step() + 1), None):
        totals = decision.totals
    return totals


def _beginning_of(history: History, step: int) -> int:
    """The position of the manifest before `step`, or of a later rewind to that manifest."""
    recording = history.recording
    earlier: list[Mark | None] = [recording.manifests().get(step - 1), recording.rewind_at(step - 1)]
    return max((mark.position for mark in earlier if mark), default=BEGINNING)


def _decisions(history: History, start: int, stop: int | None) -> Iterator[StepCommitted | DropsCommitted]:
    events = (record.event for _, record in history.recording.history(start, stop))
    return (event for event in events if isinstance(event, StepCommitted | DropsCommitted))


def _step_of(decision: StepCommitted | DropsCommitted) -> int:
    return decision.step if isinstance(decision, StepCommitted) else decision.totals.step + 1


def _dropped(drops: list[Drop], step: int, running: set[int], results: dict[int, Fate]) -> Iterator[Fate]:
    for drop in drops:
        running.discard(drop.group)
        if drop.group in results:
            yield results.pop(drop.group)._replace(step=step, drop=drop)
