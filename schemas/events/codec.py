"""The union of all events, and their form on the wire."""

from typing import Any

from msgspec import msgpack

from schemas.events.control import CheckpointRequested, DamageFound, PauseSet, RunConfigured, RunFinished, SetAside
from schemas.events.decisions import BatchesBuilt, DropsCommitted, StepCommitted
from schemas.events.groups import GroupDropped, GroupFinished, GroupsOpened
from schemas.events.rewinding import Rewound, TasksOrdered
from schemas.events.roster import RosterChanged
from schemas.events.steering import SettingsChanged
from schemas.events.training import (
    CheckpointSaved,
    EnginesReported,
    Evaluated,
    ModelAnnounced,
    StepTrained,
    WeightsPublished,
)

Event = (
    RunConfigured
    | ModelAnnounced
    | GroupsOpened
    | GroupFinished
    | GroupDropped
    | DropsCommitted
    | StepCommitted
    | BatchesBuilt
    | StepTrained
    | Evaluated
    | CheckpointSaved
    | WeightsPublished
    | PauseSet
    | CheckpointRequested
    | RunFinished
    | EnginesReported
    | SettingsChanged
    | RosterChanged
    | TasksOrdered
    | Rewound
    | DamageFound
    | SetAside
)

MAX_EVENT_BYTES = 1_000_000
"""Leaves room for headers in a stock server's largest message."""

encode_event = msgpack.Encoder().encode
_decoder: msgpack.Decoder[Any] = msgpack.Decoder(Event)


def decode_event(subject: str, data: bytes) -> Event:
    """Decode a message. It never raises: what cannot be read comes back as `SetAside`."""
    if len(data) > MAX_EVENT_BYTES:
        return SetAside(found_on=subject, size=len(data), reason=f"larger than {MAX_EVENT_BYTES} bytes")
    try:
        event: Event = _decoder.decode(data)
    except Exception as error:  # Also what a field's own checks raise, and a length that no memory holds.
        return SetAside(found_on=subject, size=len(data), reason=str(error)[:500] or type(error).__name__)
    if event.subject != subject:
        return SetAside(found_on=subject, size=len(data), reason=f"{type(event).__name__} belongs on {event.subject}")
    return event
