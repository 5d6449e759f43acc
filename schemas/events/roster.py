"""The event that lists the engines which have joined a live run."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct

from schemas.engine_names import NAME_PATTERN
from schemas.events.base import BaseEvent

EngineName = Annotated[str, Meta(pattern=NAME_PATTERN)]
CATCHING_UP = "it is getting the current weights"
"""The `problem` in the state of an engine that has joined, while nothing is wrong with it."""


class JoinedEngine(Struct, frozen=True, kw_only=True):
    name: EngineName
    url: str
    draining: bool = False
    """Whether it is to leave once it has answered the requests that it has."""
    unit: str = ""
    """The name of the first engine of its data-parallel group. Empty for an engine that works alone."""
    proof: str = ""
    """Shows that whoever listed this name and this URL had the run's credential (`schemas.engine_joining`)."""


class Departure(Struct, frozen=True, kw_only=True):
    name: EngineName
    reason: str
    may_return: bool = False
    """Whether it was only given up for dead, and so may join again under this name."""
    refused: bool = False
    """Whether the run cannot use it."""


class RosterChanged(BaseEvent, frozen=True, kw_only=True):
    """Every engine that has joined and not left, so the last such event says everything. Chained by compare-and-set."""

    topic = "control.roster"
    engines: list[JoinedEngine]
    departures: list[Departure] = []
    """The engines that this change takes off the roster."""


def by_unit(engines: Iterable[JoinedEngine]) -> list[list[JoinedEngine]]:
    """Gather engines into units, which join, take weights and leave only together."""
    units: dict[str, list[JoinedEngine]] = {}
    for engine in engines:
        units.setdefault(engine.unit or engine.name, []).append(engine)
    return list(units.values())
