"""What of a recording goes onto a new broker."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from bus.ledger import Ledger
from bus.payloads import PayloadFiles
from bus.recording.segments import Recording
from schemas.events import (
    CheckpointRequested,
    DropsCommitted,
    EnginesReported,
    Evaluated,
    Event,
    GroupFinished,
    RunFinished,
    SetAside,
    StepCommitted,
    StepTrained,
    WeightsPublished,
    released,
)


@dataclass(frozen=True)
class Refill:
    abandoned: set[int]
    """The numbers of records that no longer count."""
    events: list[Event]


def plan_refill(recording: Recording, files: PayloadFiles) -> Refill:
    """Choose the events for a new broker: everything since the checkpoint's horizon, as far as its input has survived."""
    ledger = recording.ledger()
    abandoned = set(_without_input(recording, ledger, files))
    if abandoned:
        ledger = recording.ledger(without=abandoned)
    events: list[Event] = []
    for number, record in recording.history():
        event = record.event
        if number in abandoned or number < ledger.needed_from(event.subject):
            continue
        if refilled := _for_a_new_broker(event):
            events.append(refilled)
    events += released(sorted(ledger.running))
    return Refill(abandoned, events)


def _for_a_new_broker(event: Event) -> Event | None:
    """Take out what was true only of the processes that wrote `event`."""
    match event:
        case EnginesReported() | CheckpointRequested() | SetAside() | RunFinished(early=True):
            return None
        case WeightsPublished():
            return replace(event, withdrawn=True)
        case DropsCommitted():
            return replace(event, ends_run="")
    return event


def _without_input(recording: Recording, ledger: Ledger, files: PayloadFiles) -> Iterator[int]:
    """Number the results whose payload a power cut took, the first manifest that needs one, and what was built on it.

    Their groups are then open again, and are generated anew.
    """
    needed = [*ledger.finished.values(), *(group for step in ledger.steps.values() for group in step.groups)]
    lost = {group.group for group in needed if not files.is_whole(group.payload)}
    if not lost:
        return
    first_step = None
    for number, record in recording.history():
        match event := record.event:
            case GroupFinished() if event.group in lost:
                yield number
            case StepCommitted() if first_step is None and any(taken.group in lost for taken in event.taken):
                first_step = event.step
                yield number
            case StepCommitted() | DropsCommitted() if first_step is not None:
                yield number
            case StepTrained() | WeightsPublished() | Evaluated() if (
                first_step is not None and event.step >= first_step
            ):
                yield number
