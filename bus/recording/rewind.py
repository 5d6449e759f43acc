"""Ending a recording's history at a step, for a fork or for a resume with changes.

The decisions after that step, and what the trainer made of them, are abandoned. Groups and their results stay, so the
books still count them: each one that the step had not settled is dropped as `superseded`, and its task comes again.
"""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from bus.ledger import Ledger
from bus.recording.reader import Recording
from bus.recording.segments import BEGINNING, Record, Stretch
from bus.recording.writer import RecordingWriter
from schemas.events import (
    SUPERSEDED,
    CheckpointSaved,
    Drop,
    DropsCommitted,
    Evaluated,
    Event,
    GroupsOpened,
    Parent,
    Rewound,
    RunFinished,
    StepCommitted,
    StepTrained,
    TasksOrdered,
    Totals,
    WeightsPublished,
)
from schemas.task_order import TaskOrder

_DROPS_IN_A_DECISION = 16_384


@dataclass(frozen=True)
class Rewind:
    step: int
    last_committed: int
    """The steps after `step`, through this one, no longer count."""
    totals: Totals
    """As `step` left them."""
    opened: int
    superseded: list[int]
    order: TasksOrdered
    abandoned: list[Stretch]

    def announce(
        self, changes: Sequence[str], *, changed_envs: Iterable[str] = (), parent: Parent | None = None
    ) -> Rewound:
        return Rewound(
            step=self.step,
            first_group=self.opened,
            superseded=len(self.superseded),
            changes=list(changes),
            changed_envs=sorted(changed_envs),
            parent=parent,
        )


def plan_rewind(
    recording: Recording,
    step: int,
    *,
    configured_weights: Mapping[str, float],
    weights: Mapping[str, float] | None,
    restarted: Collection[str] = (),
) -> Rewind:
    """Work out how the history ends at `step`. It writes nothing, and raises `Damaged` at a record that it cannot read.

    `configured_weights` are the environments' in the config of `step`, and `weights` those from here on, or None for
    the latest that the run has. The environments `restarted` have other tasks now, and begin anew.
    """
    end = _end_of_step(recording, step)
    ledger, abandoned = Ledger(holds_steps=False), []
    opened, latest_order = 0, None
    for position, record in recording.since_step(step):
        event = record.event
        if position < end:
            ledger.apply(position, event.subject, event)
        elif _follows_step(event, step):
            abandoned.append(recording.segments.stretch_at(position))
        if isinstance(event, GroupsOpened):
            opened = max(opened, max(event.groups, default=-1) + 1)
        elif isinstance(event, TasksOrdered):
            latest_order = event
    opened = max(opened, ledger.opened)
    pending = sorted([*ledger.running, *ledger.finished, *ledger.failed])
    order = TaskOrder.of(ledger.task_order, configured_weights).rewound(
        opened=ledger.opened,
        pending=pending,
        first_group=opened,
        weights=weights or TaskOrder.of(latest_order, configured_weights).last_weights,
        restarted=restarted,
    )
    superseded = [*pending, *range(ledger.opened, opened)]
    return Rewind(step, recording.committed_step(), ledger.totals, opened, superseded, order, abandoned)


def write_rewind(
    recording: Recording,
    rewind: Rewind,
    rewound: Rewound,
    *,
    then: Iterable[Event] = (),
    also_abandoned: Iterable[Stretch] = (),
) -> None:
    """Add the rewind and the events `then` as one new segment, so that a crash leaves all of it or none.

    The segment belongs to no broker's log, so the next recorder refills its broker.
    """
    now = time.time()
    decisions = list(_superseding(rewind))
    # A reader may start at `rewound`, so the totals come again after it.
    totals = DropsCommitted(drops=[], totals=_totals_after(rewind, len(rewind.superseded)))
    records = [Record(now, event) for event in (*decisions, rewind.order, rewound, totals, *then)]
    writer = RecordingWriter(recording)
    writer.begin_segment("", 0, [*also_abandoned, *rewind.abandoned], records)
    writer.sync()


def _end_of_step(recording: Recording, step: int) -> int:
    """The position after the last record that stays as it is: the step's manifest, or an earlier rewind's totals."""
    if earlier := recording.rewind_at(step):
        decisions = (
            position
            for position, record in recording.history(earlier.position)
            if isinstance(record.event, DropsCommitted)
        )
        return next(decisions) + 1
    return recording.manifests()[step].position + 1 if step else BEGINNING


def _follows_step(event: Event, step: int) -> bool:
    """Whether `event`, which came after the manifest of `step`, rests on more than that step."""
    match event:
        case StepCommitted() | DropsCommitted():
            return True
        case StepTrained() | WeightsPublished() | Evaluated() | CheckpointSaved() | RunFinished() | Rewound():
            return event.step > step
    return False


def superseded_drop(group: int, step: int) -> Drop:
    """The drop that a rewind to `step` gives `group`."""
    return Drop(group, SUPERSEDED, f"by going back to step {step}")


def _superseding(rewind: Rewind) -> Iterator[DropsCommitted]:
    for start in range(0, len(rewind.superseded), _DROPS_IN_A_DECISION):
        groups = rewind.superseded[start : start + _DROPS_IN_A_DECISION]
        drops = [superseded_drop(group, rewind.step) for group in groups]
        yield DropsCommitted(drops=drops, totals=_totals_after(rewind, start + len(groups)))


def _totals_after(rewind: Rewind, count: int) -> Totals:
    """The totals once the first `count` of the superseded groups are dropped."""
    return Totals(
        step=rewind.step,
        opened=rewind.opened,
        trained=rewind.totals.trained,
        dropped=dict(Counter(rewind.totals.dropped) + Counter({SUPERSEDED: count})),
        settled_before=rewind.superseded[count] if count < len(rewind.superseded) else rewind.opened,
    )
