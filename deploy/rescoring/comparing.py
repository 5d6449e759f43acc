"""What a packer would make of a group's new rewards, beside what it made of the old ones."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from consumers.packer.advantages import Advantage, load_advantage
from consumers.packer.checks import has_signal, score
from consumers.packer.turn_credit import turn_advantages
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.request import Request
from deploy.rescoring.scoring import Failed, Scored
from schemas.errors import ConfigError
from schemas.events import Drop, GroupDropped, GroupFinished, Rollout

_ADVANTAGE_TOLERANCE = 1e-4
"""Of the group's largest advantage. `normalized` adds 1e-6 to its divisor, so doubling rewards moves them that little."""


@dataclass(frozen=True, slots=True)
class Comparison:
    verdict: Literal["counts", "no_signal", "may_count"]
    """`may_count` is for a dropped group whose finished rollouts have no signal, and whose others might have had."""
    changed_rewards: list[int]
    """Like `changed_advantages`, indices of rollouts."""
    changed_advantages: list[int]
    """Of a trained group only. A rollout that enters or leaves the loss counts, and one that stays out does not."""
    advantages: list[float] | None = None


def same_reward(old: float, new: float) -> bool:
    return old == new or math.isclose(old, new, rel_tol=1e-9)


class Comparer:
    def __init__(self, request: Request) -> None:
        self._packer = request.config.packer
        self._advantage = load_advantage(self._packer.advantage)

    def compare(self, group: RecordedGroup, scored: Scored) -> Comparison | Failed:
        old, shaped = group.result, scored.shaped
        if isinstance(old, GroupDropped):
            return self._compare_dropped(scored)
        rewards = zip(old.rollouts, shaped.rewards, strict=True)
        changed = [index for index, (was, now) in enumerate(rewards) if not same_reward(was.reward, now)]
        pairs = zip(old.rollouts, shaped.rewards, strict=True)
        rollouts = [Rollout(reward, was.finish_reason, was.samples) for was, reward in pairs]
        new = replace(old, rollouts=rollouts, masked=shaped.masked, turn_returns=shaped.turn_returns, tie=shaped.tie)
        if self._packer.drop_no_signal and (new.tie or not has_signal(new)):
            # All that it taught is lost. If that was nothing, another group would still have taken its place.
            taught = [index for index, advantage in enumerate(group.advantages or ()) if advantage]
            return Comparison("no_signal", changed, taught)
        accepted = score(new, self._advantage)
        if isinstance(accepted, Drop):
            return Failed(accepted.reason, accepted.detail)
        moved = self._changed_advantages(group, old, new, accepted.advantages)
        return Comparison("counts", changed, moved, accepted.advantages)

    def _compare_dropped(self, scored: Scored) -> Comparison:
        shaped = scored.shaped
        returns_differ = any(returns != shaped.turn_returns[0] for returns in shaped.turn_returns)
        has_signal = not shaped.tie and (len(set(shaped.rewards)) > 1 or returns_differ)
        if has_signal or not self._packer.drop_no_signal:
            return Comparison("counts", [], [])
        return Comparison("no_signal" if scored.is_whole else "may_count", [], [])

    def _changed_advantages(
        self, group: RecordedGroup, old: GroupFinished, new: GroupFinished, advantages: list[float]
    ) -> list[int]:
        if group.advantages is None:
            return []
        if (group.advantages, old.masked, old.turn_returns, []) == (advantages, new.masked, [], new.turn_returns):
            return []
        was = _by_turn(old, group.advantages, self._advantage_of(group) if old.turn_returns else self._advantage)
        now = _by_turn(new, advantages, self._advantage)
        differs = np.abs(was - now) > _ADVANTAGE_TOLERANCE * max(np.abs(was).max(), np.abs(now).max()) + 1e-12
        # Columns after a rollout's last turn stand for no token.
        turns = [len(returns) for returns in old.turn_returns or new.turn_returns] or [1] * len(advantages)
        return [
            index
            for index, (row, count) in enumerate(zip(differs.tolist(), turns, strict=True))
            if (index in old.masked) != (index in new.masked) or (index not in new.masked and any(row[:count]))
        ]

    def _advantage_of(self, group: RecordedGroup) -> Advantage:
        """The function that gave a group's turns their advantages, which are not recorded."""
        try:
            return load_advantage(group.config.packer.advantage)
        except ConfigError:  # Its file has moved.
            return self._advantage


def _by_turn(group: GroupFinished, advantages: list[float], advantage: Advantage) -> NDArray[np.float32]:
    """The advantages that tokens get: `[rollouts, turns]`, or `[rollouts, 1]` without credit for turns."""
    return turn_advantages(group, advantage) if group.turn_returns else np.array(advantages, np.float32)[:, None]
