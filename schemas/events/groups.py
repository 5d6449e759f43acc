"""Events from workers: groups opened, finished and given up."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from schemas.columns import LOGPROBS, TOKENS, Column
from schemas.events.base import BaseEvent, Label
from schemas.payload import Count, Payload


class GroupsOpened(BaseEvent, frozen=True, kw_only=True):
    """A worker takes new groups, or those of a worker that has gone. Chained by compare-and-set."""

    topic = "opened"
    worker: str
    """Empty when the groups are released for any worker to take."""
    groups: list[Count]
    served_step: Count | None = None
    """The step of the oldest weights that can sample these groups. None when they are released."""


MAX_GROUPS_OPENED = 65_536
"""So many ids fit in one `GroupsOpened`."""


def released(groups: Sequence[int]) -> list[GroupsOpened]:
    """Return the events that offer `groups` to any worker, however many there are."""
    starts = range(0, len(groups), MAX_GROUPS_OPENED)
    return [GroupsOpened(worker="", groups=list(groups[start : start + MAX_GROUPS_OPENED])) for start in starts]


class Span(Struct, frozen=True, array_like=True, gc=False):
    """Tokens `start` to `end`, half-open, were sampled from the weights `label`."""

    start: Count
    end: Count
    label: Label


class Sample(Struct, frozen=True, array_like=True, gc=False):
    """One unbroken token sequence: a prompt, and every turn that extended it."""

    length: Count
    sampled: list[Span]


class Rollout(Struct, frozen=True, array_like=True, gc=False):
    reward: float
    finish_reason: str
    """Why its last turn ended."""
    samples: list[Sample]


class PrefixTree(Struct, frozen=True, array_like=True):
    """What a group's samples have in common, as the leaves of their prefix tree from left to right."""

    order: list[Count]
    """Every sample's number in the group."""
    shared: list[Count]
    """For each in that order, how many of its first tokens the one before it has too."""


class GroupFinished(BaseEvent, frozen=True, kw_only=True):
    """The rollouts of one task. The first result of a group in the log is the one that counts.

    `schemas.group_payload` lays out its payload.
    """

    topic = "results"
    group: Count
    env: str
    task: Count
    """The task's index in its environment."""
    oldest_step: Count
    """The step of the oldest weights that sampled any of its tokens."""
    rollouts: list[Rollout]
    payload: Payload
    columns: tuple[Column, ...] = (TOKENS, LOGPROBS)
    """The default is what format 1 stored without naming it."""
    metrics: dict[str, list[float | None]] = {}
    """Figures other than the reward. Each has a value for every rollout, or None where that rollout gave none."""
    split: str | None = None
    """The task's value of `env.NAME.split_by`."""
    masked: list[Count] = []
    """The rollouts whose rewards count in the group's advantages, and whose tokens are left out of the loss."""
    turn_returns: list[list[float]] = []
    """With credit for turns: each rollout's return from each of its turns on. `CREDIT_TURN` has each token's turn."""
    tie: str = ""
    """Why `packer.drop_no_signal` is to drop the group even if its rewards differ, or empty."""
    token_prefixes: PrefixTree | None = None
    """The prefixes of equal tokens. None if there are none, and in a group from before they were recorded."""
    route_prefixes: PrefixTree | None = None
    """The prefixes of equal tokens and equal routes. None if those are `token_prefixes`."""
    engines: list[list[str]] = []
    """For each rollout, the names of the engines that sampled its turns, or ran their prompts.

    Empty before format 4, if no reply named its engine, and if the event has no room for the names.
    """

    def samples(self) -> Iterator[Sample]:
        return (sample for rollout in self.rollouts for sample in rollout.samples)


class GroupDropped(BaseEvent, frozen=True, kw_only=True):
    """A worker gave a group up."""

    topic = "results"
    group: Count
    env: str
    task: Count
    reason: str
    detail: str
    payload: Payload | None = None
    """The task, and what its rollouts had said so far. Only people read it, so the run goes on if it is lost."""
    engines: list[str] = []
    """The names of the engines that had answered its requests."""

    @property
    def blamed(self) -> list[str]:
        """The engines whose reply was bad, if that is why it was dropped. `detail` begins with their names."""
        if self.reason not in ("bad_reply", "bad_routes"):
            return []
        return [name for name in self.detail.partition(": ")[0].split(", ") if name in self.engines]


SKIPPED_EASY = "skipped_easy"
SKIPPED_HARD = "skipped_hard"
SKIP_REASONS = frozenset({SKIPPED_EASY, SKIPPED_HARD})
"""The drop reasons of groups that sampling by difficulty passed over. Nothing was sampled, and nothing went wrong."""
