"""The state of a run, computed by applying the log's events one after another.

A service declares what it reads by the ledger that it joins with: the whole `Ledger`, or one of the smaller parts.
Every reader of the same log gets the same `Ledger`, also one that starts after the log was trimmed to its `horizon`.
Always: `opened = trained + dropped + pending`.
"""

from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Container
from typing import NamedTuple

from msgspec.structs import replace

from bus.committed_steps import CommittedSteps
from schemas.events import (
    BatchesBuilt,
    Batching,
    CheckpointSaved,
    Decision,
    DropsCommitted,
    EnginesReported,
    EngineState,
    Evaluated,
    Event,
    GroupDropped,
    GroupFinished,
    GroupsOpened,
    ModelAnnounced,
    PauseSet,
    Rewound,
    RosterChanged,
    RunConfigured,
    RunFinished,
    SettingsChanged,
    StepCommitted,
    StepTrained,
    TasksOrdered,
    Totals,
    WeightsPublished,
    batches_subject,
    label_step,
)


class Horizon(NamedTuple):
    """How much of the log, and which groups, a trainer that resumes at `step` no longer needs."""

    step: int
    sequence: int
    """Earlier entries are not needed, except for the one in effect on each subject."""
    group: int
    """Every earlier group was trained by `step`, or dropped."""


class LedgerPart(ABC):
    """The state that follows from the events on `subject`. It has no attribute that other events would set."""

    subject: str
    """The NATS subject, with wildcards, that a service with this ledger follows."""

    def __init__(self) -> None:
        self.sequence = 0
        """The sequence of the last entry applied."""
        self.last: dict[str, int] = {}
        """By subject, the sequence of its last entry."""

    def apply(self, sequence: int, subject: str, event: Event) -> None:
        self.sequence = self.last[subject] = sequence
        self._update(event)

    @abstractmethod
    def _update(self, event: Event) -> bool:
        """Apply `event`, and return whether it counts. One that was set aside or came too late does not."""


class ControlLedger(LedgerPart):
    """What the engines should do, and whether the run is over. These events never queue behind rollouts."""

    subject = "control.*"

    def __init__(self) -> None:
        super().__init__()
        self.wanted: WeightsPublished | None = None
        self.paused = False
        self.settings: SettingsChanged | None = None
        self.roster: RosterChanged | None = None
        self.finished_step = 0
        self.finished_early = False

    def _update(self, event: Event) -> bool:
        match event:
            case WeightsPublished() if self.wanted is None or event.step >= self.wanted.step:
                self.wanted = event
            case PauseSet():
                self.paused = event.paused
            case SettingsChanged():
                self.settings = event
            case RosterChanged():
                self.roster = event
            case RunFinished():
                self.finished_step, self.finished_early = event.step, event.early
            case _:
                return False
        return True


class RankLedger(LedgerPart):
    """The micro-batches of one of the trainer's data ranks, so that a thousand ranks need not each read the whole log."""

    def __init__(self, data_ranks: int, data_rank: int) -> None:
        super().__init__()
        self.subject = batches_subject(data_ranks, data_rank)
        self.built: dict[int, BatchesBuilt] = {}
        """By step."""
        self._by_batching: dict[tuple[int, Batching], BatchesBuilt] = {}
        self._done_step = 0

    def built_for(self, step: int, batching: Batching) -> BatchesBuilt | None:
        return self._by_batching.get((step, batching))

    def forget_through(self, step: int) -> None:
        """Let go of the steps through `step`, and ignore any copy of them that another packer sends later."""
        self._done_step = step
        self.built = {number: built for number, built in self.built.items() if number > step}
        self._by_batching = {key: built for key, built in self._by_batching.items() if built.step > step}

    def _update(self, event: Event) -> bool:
        if isinstance(event, BatchesBuilt) and event.step > self._done_step:
            self.built.setdefault(event.step, event)
            self._by_batching.setdefault((event.step, event.batching), event)
            return True
        return False


class Ledger(ControlLedger):
    """The whole state of a run.

    Only `steps` and `built` grow from one checkpoint to the next. A service that neither builds steps nor trains on
    them passes `holds_steps=False`: those two then stay empty, and the ledger's size is that of the pending groups.
    """

    subject = ">"

    def __init__(self, *, holds_steps: bool = True) -> None:
        super().__init__()
        self._holds_steps = holds_steps
        self._in_effect: dict[str, int] = {}
        """By subject, the sequence of its last entry that counts."""
        self.model: ModelAnnounced | None = None
        self.engines: list[EngineState] = []
        self.trained: StepTrained | None = None
        self.evaluated: Evaluated | None = None
        self.checkpoint: CheckpointSaved | None = None
        self.horizon = Horizon(0, 0, 0)
        self.task_order: TasksOrdered | None = None

        self.totals = Totals()
        self.ends_run = ""
        """Why no step will follow `totals.step`, if a packer has decided so."""
        self.opened = 0
        self.running: dict[int, str] = {}
        """Groups without a result, and the worker that holds each."""
        self.started_at_step: dict[int, int] = {}
        """For a running group, the step of the oldest weights that can be sampling it, if that is known."""
        self.finished: dict[int, GroupFinished] = {}
        self.failed: dict[int, GroupDropped] = {}
        """Groups that a worker dropped and that no decision lists yet."""
        self.steps = CommittedSteps()
        """The steps after the checkpoint."""
        self.built: dict[tuple[int, int, int], BatchesBuilt] = {}
        """By step, number of data ranks and data rank. Only those for the `Batching` that was last announced."""
        self._last_built: BatchesBuilt | None = None
        self._opened_at: OrderedDict[int, int] = OrderedDict()
        """The sequence at which each group was opened that no decision lists yet. Both ids and sequences ascend."""
        self._horizons: dict[int, Horizon] = {}

    @property
    def dropped(self) -> Counter[str]:
        return Counter(self.totals.dropped) + Counter(drop.reason for drop in self.failed.values())

    @property
    def pending(self) -> int:
        return len(self.running) + len(self.finished)

    @property
    def served_step(self) -> int | None:
        """The oldest weights on any engine that serves."""
        return min((label_step(engine.label) for engine in self.engines if engine.label), default=None)

    @property
    def checkpoint_step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    def built_for(self, step: int, batching: Batching, data_ranks: int, data_rank: int) -> BatchesBuilt | None:
        """A trainer may ask before this ledger has its announcement, so it names the `batching` that it needs."""
        built = self.built.get((step, data_ranks, data_rank))
        return built if built and built.batching == batching else None

    def first_pending_after(self, settled: Container[int]) -> int:
        """The `Totals.first_pending` of a decision that trains or drops the groups `settled`."""
        return next((group for group in self._opened_at if group not in settled), self.opened)

    def needed_from(self, subject: str) -> int:
        """The entries on `subject` before this sequence can go, and every reader still gets this ledger."""
        return min(self.horizon.sequence, self._in_effect.get(subject, self.last[subject]))

    def apply(self, sequence: int, subject: str, event: Event) -> None:
        self.sequence = self.last[subject] = sequence
        if self._update(event):
            self._in_effect[subject] = sequence

    def _update(self, event: Event) -> bool:
        match event:
            case GroupFinished() | GroupDropped():
                self._apply_result(event)
            case GroupsOpened():
                self._open(event)
            case DropsCommitted() | StepCommitted():
                self._apply_decision(event)
            case BatchesBuilt() if event.step > self.checkpoint_step:
                if self._holds_steps and (self.model is None or event.batching == self.model.batching):
                    self._add_built(event)
            case StepTrained():
                self.trained = event
            case Evaluated():
                self.evaluated = event
            case EnginesReported():
                self.engines = event.engines
            case CheckpointSaved() if event.step >= self.checkpoint_step:
                self._forget_through(event)
            case ModelAnnounced():
                self.model = event
                self.built = {key: built for key, built in self.built.items() if built.batching == event.batching}
            case TasksOrdered():
                self.task_order = event
            case RunConfigured() | Rewound():
                pass  # It counts, so that trimming keeps it.
            case _:
                return super()._update(event)
        return True

    def _open(self, event: GroupsOpened) -> None:
        for group in event.groups:
            if group >= self.opened:
                self.opened = group + 1
                self._opened_at[group] = self.sequence
            elif group not in self.running:
                continue
            self.running[group] = event.worker
            if event.served_step is None:
                self.started_at_step.pop(group, None)
            else:
                self.started_at_step[group] = event.served_step

    def _apply_result(self, event: GroupFinished | GroupDropped) -> None:
        if self.running.pop(event.group, None) is None:
            return
        self.started_at_step.pop(event.group, None)
        if isinstance(event, GroupFinished):
            self.finished[event.group] = event
        else:
            self.failed[event.group] = event

    def _apply_decision(self, decision: Decision) -> None:
        totals = self.totals = decision.totals
        self.ends_run = decision.ends_run if isinstance(decision, DropsCommitted) else ""
        self.opened = max(self.opened, totals.opened)
        taken = [each.group for each in decision.taken] if isinstance(decision, StepCommitted) else []
        # A reader of a trimmed log lacks the groups of steps that are behind the checkpoint.
        if self._holds_steps and isinstance(decision, StepCommitted) and all(each in self.finished for each in taken):
            self.steps.add(decision, [self.finished[group] for group in taken])
        for group in [*taken, *(drop.group for drop in decision.drops)]:
            self._settle(group)
        # Such a reader may also hold groups whose decisions it never saw. They are all older than the horizon's group,
        # because ids are opened in order: the log has every later group's opening, and so its decision too.
        first_pending = totals.first_pending
        while self._opened_at and (oldest := next(iter(self._opened_at))) < first_pending:
            self._settle(oldest)
        if isinstance(decision, StepCommitted):
            sequence = next(iter(self._opened_at.values()), self.sequence)
            self._horizons[totals.step] = Horizon(totals.step, sequence, first_pending)

    def _settle(self, group: int) -> None:
        for groups in self._opened_at, self.running, self.started_at_step, self.finished, self.failed:
            groups.pop(group, None)

    def _add_built(self, built: BatchesBuilt) -> None:
        """Keep the first copy. A step's ranks all have the same metrics and updates, which are held only once."""
        if (last := self._last_built) and (last.metrics, last.updates) == (built.metrics, built.updates):
            built = replace(built, metrics=last.metrics, updates=last.updates)
        self._last_built = built
        self.built.setdefault((built.step, built.ranks, built.rank), built)

    def _forget_through(self, checkpoint: CheckpointSaved) -> None:
        self.checkpoint = checkpoint
        self.horizon = self._horizons.get(checkpoint.step, self.horizon)
        self._horizons = {step: horizon for step, horizon in self._horizons.items() if step > checkpoint.step}
        self.steps.forget_through(checkpoint.step)
        self.built = {key: built for key, built in self.built.items() if built.step > checkpoint.step}
