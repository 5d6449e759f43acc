"""The event that lists the engines which have joined a live run."""

from msgspec import Struct

from schemas.events.base import BaseEvent


class JoinedEngine(Struct, frozen=True, kw_only=True):
    name: str
    url: str
    draining: bool = False


class RosterChanged(BaseEvent, frozen=True, kw_only=True):
    """Every engine that has joined and not left, so the last such event says everything."""

    topic = "control.roster"
    engines: list[JoinedEngine]
