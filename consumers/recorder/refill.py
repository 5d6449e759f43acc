"""What of a recording goes onto a new broker: everything since the checkpoint's horizon, as far as it has survived."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from bus.ledger import Ledger
from bus.payload_files import PayloadFiles
from bus.recording.index import Mark
from bus.recording.reader import Recording
from bus.recording.segments import Damaged, Stretch, position_of, segment_and_offset
from schemas.errors import RecordingError
from schemas.events import (
    CheckpointRequested,
    CheckpointSaved,
    DamageFound,
    DropsCommitted,
    EnginesReported,
    Evaluated,
    Event,
    GroupFinished,
    RosterChanged,
    RunFinished,
    SetAside,
    SettingsChanged,
    StepCommitted,
    StepTrained,
    WeightsPublished,
    released,
)
from schemas.runtime.mode import read_replay_plan


@dataclass
class Refill:
    recording: Recording
    ledger: Ledger = field(default_factory=Ledger)
    abandoned: list[Stretch] = field(default_factory=list)
    """The records that no longer count. The recording's index has them already, and its files do not yet."""
    damage: list[DamageFound] = field(default_factory=list)
    """What the refill has worked round, for the user to be told."""

    def events(self) -> Iterator[Event]:
        """Read the events for the new broker, one at a time."""
        ledger, run_dir = self.ledger, self.recording.run_dir
        # Without its last weights a run is not over: the trainer has to publish them again.
        is_over = not (ledger.wanted and ledger.wanted.path) or run_dir.inside(ledger.wanted.path).is_dir()
        for position, record in self.recording.since_step(ledger.checkpoint_step):
            event = record.event
            is_needed = position >= ledger.needed_from(event.subject) and (
                is_over or not isinstance(event, RunFinished)
            )
            if is_needed and (refilled := _for_a_new_broker(event)):
                yield refilled
        yield from released(sorted(ledger.running))

    def abandon(self, *stretches: Stretch) -> None:
        self.abandoned += stretches
        self.recording.index.abandon(stretches)

    def tell(self, path: str, problem: str) -> None:
        self.damage.append(DamageFound(path=path, problem=problem, mended=True))


def plan_refill(recording: Recording, files: PayloadFiles) -> Refill:
    """Work out how much of the history can go on. It writes nothing, and raises `RecordingError` if none can."""
    refill, index = Refill(recording), recording.index
    if index.lost_tail:
        _check_fallback(recording, index.lost_checkpoints, index.lost_tail)
        _tell_of_cut(refill, index.progress.end, index.lost_tail)
    reports = _unmended_reports(recording)
    for position, report in reports:
        _give_up_checkpoint(refill, report.path, before=position)
    refill.damage += {report.path: replace(report, mended=True) for _, report in reports}.values()

    # A payload that was synced is taken on trust, since its reader checks it, unless a reader has reported one.
    run_dir = recording.run_dir
    is_suspect = any(Path(report.path).is_relative_to(run_dir.relative(run_dir.payloads)) for _, report in reports)
    trusted_before = 0 if is_suspect else index.saved_end
    while True:
        try:
            refill.ledger, lost = _read_state(recording, files, trusted_before)
        except Damaged as damage:
            _cut_at(refill, damage)
        else:
            break
    if lost:
        refill.abandon(*_built_on(recording, set(lost)))
        refill.ledger = recording.ledger(holds_steps=False)
        problem = f"{len(lost)} of the groups yet to be trained on have lost their payloads, and are sampled again"
        refill.tell(run_dir.relative(files.path(lost[min(lost)].payload)), problem)
    if refill.damage and (replay := read_replay_plan(run_dir)) and refill.ledger.totals.step < replay.last_step:
        raise RecordingError(
            f"{run_dir.path / refill.damage[0].path} is damaged or missing, and a replay cannot sample or commit "
            "anything again; replay into another --out"
        )
    return refill


def _for_a_new_broker(event: Event) -> Event | None:
    """Take out what was true only of the processes that wrote `event`."""
    match event:
        case EnginesReported() | CheckpointRequested() | SetAside() | DamageFound() | RunFinished(early=True):
            return None
        case RosterChanged():
            return None  # Its addresses may be anybody's by now. An engine that is still there joins again.
        case SettingsChanged():
            # The run may have another config by now. A command that still waits asks again.
            return replace(event, request=None)
        case WeightsPublished():
            return replace(event, withdrawn=True)
        case DropsCommitted():
            return replace(event, ends_run="")
    return event


def _unmended_reports(recording: Recording) -> list[tuple[int, DamageFound]]:
    """The damage that services have reported since the last refill, with each report's position."""
    index = recording.index
    marks = [mark for mark in index.marks(DamageFound.topic) if mark.position >= index.progress.epoch_begins]
    events = ((position, record.event) for position, record in recording.readable(marks, warn=lambda _: None))
    return [(position, event) for position, event in events if isinstance(event, DamageFound) and not event.mended]


def _give_up_checkpoint(refill: Refill, path: str, *, before: int) -> None:
    """Abandon the checkpoint `path`, if that is one, and then any newest one that has been deleted."""
    recording = refill.recording
    saved = recording.index.marks(CheckpointSaved.topic)
    if damaged := [mark for mark in saved if mark.name == path and mark.position < before]:
        others = [mark for mark in saved if mark not in damaged]
        newest = max((mark.step for mark in others if _is_on_disk(recording, mark)), default=0)
        given_up = damaged + [mark for mark in others if mark.step > newest]
        refill.abandon(*(recording.segments.stretch_at(mark.position) for mark in given_up))


def _cut_at(refill: Refill, damage: Damaged) -> None:
    """End the history at damage that a resume would have to read through."""
    recording = refill.recording
    checkpoints = recording.checkpoints()
    refill.abandon((damage.position, position_of(recording.segments.last() + 1)))
    _check_fallback(recording, checkpoints, str(damage))
    _tell_of_cut(refill, damage.position, str(damage))


def _check_fallback(recording: Recording, steps: Iterable[int], problem: str) -> None:
    """Refuse a cut that has taken the checkpoints of some of `steps`, unless it leaves one to go on from.

    Step 0 stands in only for a run's first checkpoint.
    """
    fallback = recording.checkpoints().get(left := recording.checkpoint_step())
    lost = [step for step in steps if step > left]
    if lost and not (_is_on_disk(recording, fallback) if fallback else len(lost) == 1):
        raise RecordingError(
            f"{problem}. The checkpoint of step {max(lost)} needs that record, and no checkpoint from before it is on "
            "the disk; put back a good copy of the file"
        )


def _tell_of_cut(refill: Refill, position: int, problem: str) -> None:
    recording = refill.recording
    path = recording.run_dir.relative(recording.segments.path(segment_and_offset(position)[0]))
    refill.tell(path, f"{problem}; what came after step {recording.committed_step()} was committed is done again")


def _is_on_disk(recording: Recording, checkpoint: Mark) -> bool:
    return recording.run_dir.inside(checkpoint.name).is_dir()


def _read_state(
    recording: Recording, files: PayloadFiles, trusted_before: int
) -> tuple[Ledger, dict[int, GroupFinished]]:
    """Return the ledger, and the results that are yet to be trained on and whose payloads are lost."""
    ledger, step = Ledger(holds_steps=False), recording.checkpoint_step()
    lost: dict[int, GroupFinished] = {}
    for position, record in recording.since_step(step):
        match event := record.event:
            case GroupFinished() if event.group in ledger.running:
                is_good = files.has if position < trusted_before else files.is_whole
                if not is_good(event.payload):
                    lost[event.group] = event
            case StepCommitted() | DropsCommitted() if lost:
                trained = event.taken if isinstance(event, StepCommitted) and event.step <= step else []
                for group in [each.group for each in trained] + [each.group for each in event.drops]:
                    lost.pop(group, None)
        ledger.apply(position, event.subject, event)
    return ledger, lost


def _built_on(recording: Recording, lost: set[int]) -> Iterator[Stretch]:
    """Find the results of the `lost` groups, the first manifest that needs one, and what was built on that manifest.

    Without them those groups are open again, and are sampled anew.
    """
    first_step = None
    for position, record in recording.since_step(recording.checkpoint_step()):
        match event := record.event:
            case GroupFinished():
                is_void = event.group in lost
            case StepCommitted() if first_step is None and any(taken.group in lost for taken in event.taken):
                first_step, is_void = event.step, True
            case StepCommitted() | DropsCommitted():
                is_void = first_step is not None
            case StepTrained() | WeightsPublished() | Evaluated() | RunFinished():
                is_void = first_step is not None and event.step >= first_step
            case _:
                is_void = False
        if is_void:
            yield recording.segments.stretch_at(position)
