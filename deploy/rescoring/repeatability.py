"""Finding out whether a reward is a function of the transcript, by scoring a sample again."""

import random
from dataclasses import dataclass

from deploy.rescoring.comparing import same_reward
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.scoring import Score, Scored
from schemas.errors import ConfigError

_GROUPS_OF_AN_ENV = 64


@dataclass(frozen=True, slots=True)
class FirstScore:
    group: RecordedGroup
    rewards: list[float]


class Sample:
    """An even sample of each environment's scored groups. It holds their events, and not their tokens."""

    def __init__(self) -> None:
        self._by_env: dict[str, list[FirstScore]] = {}
        self._seen: dict[str, int] = {}
        self._random = random.Random(0)

    def offer(self, group: RecordedGroup, score: Score) -> None:
        if not isinstance(score, Scored):
            return
        env = group.result.env
        kept, seen = self._by_env.setdefault(env, []), self._seen.get(env, 0)
        self._seen[env] = seen + 1
        if len(kept) < _GROUPS_OF_AN_ENV:
            kept.append(FirstScore(group, score.shaped.rewards))
        elif (place := self._random.randrange(seen + 1)) < _GROUPS_OF_AN_ENV:
            kept[place] = FirstScore(group, score.shaped.rewards)

    @property
    def scores(self) -> list[FirstScore]:
        return [first for kept in self._by_env.values() for first in kept]


def check_repeats(first: FirstScore, second: Score) -> None:
    """Raise `ConfigError` if a rollout has got two rewards. A failure, as of a judge that was down, proves nothing."""
    if not isinstance(second, Scored):
        return
    result = first.group.result
    for index, (was, now) in enumerate(zip(first.rewards, second.shaped.rewards, strict=False)):
        if not same_reward(was, now):
            raise ConfigError(
                f"env.{result.env} cannot be rescored: its reward is no function of the transcript. It gave rollout "
                f"{index} of group {result.group} the reward {was!r}, and {now!r} when asked again. Random numbers, a "
                "clock, a judge that samples, and state that is kept between calls all do this"
            )
