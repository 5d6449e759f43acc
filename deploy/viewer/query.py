"""Which groups the page asks for, and in which order."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from bus.recording.fates import Fate
from schemas.dropped_payload import Passage
from schemas.events import GroupFinished, Rollout

Order = Literal["step", "env", "task", "reward", "length", "finish", "fate"]


class Query(Struct, frozen=True, kw_only=True):
    """A group matches if it passes the group's filters, and one of its rollouts passes all of the rollout's."""

    first: int = 1
    last: int | None = None
    """None follows a live run."""
    env: str = ""
    task: int | None = None
    fate: str = ""
    """`trained`, `dropped`, or a reason for a drop. Superseded groups are left out unless it is `superseded`."""

    part: str = ""
    """The part of the reward that the bounds and the order go by, in place of the whole reward."""
    min_reward: float | None = None
    max_reward: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    finish: str = ""
    text: str = ""
    sampled_only: bool = False
    """Whether `text` must be in what the model wrote."""

    sort: Order = "step"
    descending: bool = False

    def __post_init__(self) -> None:
        if self.first < 1:
            raise ValueError("steps are counted from 1")
        # A query with NaN would not equal itself, so its search would begin anew at every request.
        if any(bound is not None and math.isnan(bound) for bound in (self.min_reward, self.max_reward)):
            raise ValueError("a bound of the reward must be a number")

    @property
    def asks_of_rollouts(self) -> bool:
        """Whether a filter needs a finished rollout's figures."""
        bounds = self.min_reward, self.max_reward, self.min_length, self.max_length
        return bool(self.part or self.finish) or any(bound is not None for bound in bounds)

    def takes_group(self, fate: Fate) -> bool:
        if self.env not in ("", fate.result.env) or self.task not in (None, fate.result.task):
            return False
        return self.fate in ("", fate_name(fate)) or (self.fate == "dropped" and fate.drop is not None)

    def matching_rollouts(self, group: GroupFinished) -> list[int]:
        """The rollouts that pass every filter but `text`."""
        if not self.asks_of_rollouts:
            return list(range(len(group.rollouts)))
        return [
            number
            for number, rollout in enumerate(group.rollouts)
            if self.finish in ("", rollout.finish_reason)
            and _is_within(self.reward_of(group, number), self.min_reward, self.max_reward)
            and _is_within(sampled_tokens(rollout), self.min_length, self.max_length)
        ]

    def has_text(self, transcript: Sequence[Passage]) -> bool:
        said = (passage.text for passage in transcript if passage.weights or not self.sampled_only)
        return self.text.casefold() in "".join(said).casefold()

    def reward_of(self, group: GroupFinished, rollout: int) -> float | None:
        if not self.part:
            return group.rollouts[rollout].reward
        values = group.metrics.get(self.part, [])
        return values[rollout] if rollout < len(values) else None

    def mean_reward(self, fate: Fate, rollouts: Sequence[int]) -> float | None:
        """Over `rollouts`. None if the group has no rewards, or they are not finite."""
        if not isinstance(fate.result, GroupFinished):
            return None
        values = [value for number in rollouts if (value := self.reward_of(fate.result, number)) is not None]
        mean = sum(values) / len(values) if values else math.nan
        return mean if math.isfinite(mean) else None

    def sort_value(self, fate: Fate, rollouts: Sequence[int]) -> float | str | None:
        """What a group with the matching `rollouts` is sorted by. None comes last in either direction."""
        result = fate.result
        finished = [result.rollouts[number] for number in rollouts] if isinstance(result, GroupFinished) else []
        match self.sort:
            case "step":
                return fate.step
            case "env":
                return result.env
            case "task":
                return result.task
            case "reward":
                return self.mean_reward(fate, rollouts)
            case "length":
                return max(map(sampled_tokens, finished), default=None)
            case "finish":
                return min((rollout.finish_reason for rollout in finished), default=None)
            case "fate":
                return fate_name(fate)


def fate_name(fate: Fate) -> str:
    if fate.drop:
        return fate.drop.reason
    return "trained" if fate.trained else "pending"


def sampled_tokens(rollout: Rollout) -> int:
    return sum(span.end - span.start for sample in rollout.samples for span in sample.sampled)


def _is_within(value: float | None, least: float | None, most: float | None) -> bool:
    return value is not None and (least is None or value >= least) and (most is None or value <= most)
