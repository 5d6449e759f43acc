"""Events that take a run back to a step, and that say which tasks its groups have from there on."""

from typing import Annotated

from msgspec import Meta, Struct

from schemas.events.base import BaseEvent
from schemas.payload import Count

SUPERSEDED = "superseded"
"""The reason of the groups that a rewind drops."""


class Parent(Struct, frozen=True, kw_only=True):
    """The run that a fork was made of."""

    run_id: str
    path: str
    """Where it was then. Nothing is read from there."""


class Rewound(BaseEvent, frozen=True, kw_only=True):
    """The history ends at `step` and goes on anew. The decisions just before it have dropped every pending group."""

    topic = "rewound"
    step: Count
    first_group: Count
    """The first group of what follows."""
    superseded: Count
    """How many groups were dropped."""
    changes: list[str] = []
    """A line for the user on each thing that differs from here on."""
    changed_envs: list[str] = []
    """The environments whose earlier rewards say nothing of their tasks any more."""
    parent: Parent | None = None
    """Set in a fork."""


class Cursor(Struct, frozen=True, array_like=True):
    """An environment's place in its endless order of tasks, whose places are called draws."""

    again: list[tuple[Count, Count]] = []
    """Half-open ranges of earlier draws, which come first."""
    next_draw: Count = 0


class Stage(Struct, frozen=True, kw_only=True):
    """Decides the task of each group from `first_group` on, until the next stage."""

    first_group: Count
    weights: Annotated[dict[str, Annotated[float, Meta(gt=0, le=1e300)]], Meta(min_length=1)]
    cursors: dict[str, Cursor] = {}


class TasksOrdered(BaseEvent, frozen=True, kw_only=True):
    """The order of tasks, once it no longer follows from the config alone. `schemas.task_order` reads it."""

    topic = "tasks"
    stages: Annotated[list[Stage], Meta(min_length=1)]
    """By ascending `first_group`."""
