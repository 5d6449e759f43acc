"""Which task each group plays: a function of the seed and the group's id alone, so there is no cursor to lose."""

import heapq
import zlib
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from producers.envs.api import Environment, Task
from producers.envs.prompts import Prompts
from producers.envs.reverse_digits import ReverseDigits
from schemas.config.rollouts import EnvConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, RollbusError
from schemas.user_code import load_callable

_PERIOD = 1000
"""Weights are met to one part in this many."""


@dataclass(frozen=True)
class Assignment:
    env_name: str
    env: Environment
    index: int

    @property
    def task(self) -> Task:
        return self.env.tasks[self.index]


class Mixture:
    """Environments take turns by weight. Each goes through all of its tasks, shuffled, before it repeats one."""

    def __init__(self, envs: dict[str, Environment], weights: dict[str, float], seed: int) -> None:
        self.envs = envs
        self._seed = seed
        self._turns = _turns(weights)
        self._per_period = {name: count + 1 for name, count in self._turns}
        if missing := weights.keys() - self._per_period.keys():
            raise ConfigError(f"env.{min(missing)}.weight is under a thousandth of the total, so it would never run")
        self._order = lru_cache(maxsize=2 * len(envs))(self._shuffle)

    def assign(self, group: int) -> Assignment:
        period, turn = divmod(group, _PERIOD)
        name, count = self._turns[turn]
        epoch, position = divmod(period * self._per_period[name] + count, len(self.envs[name].tasks))
        return Assignment(name, self.envs[name], int(self._order(name, epoch)[position]))

    def _shuffle(self, name: str, epoch: int) -> NDArray[np.int64]:
        # RandomState's stream is frozen, so a run resumed under another numpy keeps its order.
        return np.random.RandomState(zlib.crc32(f"{self._seed} {name} {epoch}".encode())).permutation(
            len(self.envs[name].tasks)
        )


def load_mixture(config: RunConfig) -> Mixture:
    if not config.env:
        raise ConfigError('the config has no environment; add a section such as [env.mine] with tasks = "tasks.jsonl"')
    envs = {name: _load(f"env.{name}", env, config) for name, env in config.env.items()}
    return Mixture(envs, {name: env.weight for name, env in config.env.items()}, config.seed)


def _load(key: str, env_config: EnvConfig, config: RunConfig) -> Environment:
    prompts = partial(Prompts, env_config, key=key, reward_timeout_s=config.rollouts.reward_timeout_s)
    make = load_callable(
        env_config.type, key=f"{key}.type", builtins={"prompts": prompts, "reverse_digits": ReverseDigits}
    )
    unused = env_config.model_dump(exclude_defaults=True, exclude={"type", "weight", "args"})
    if make is not prompts and unused:
        raise ConfigError(f'{key}.{min(unused)} belongs to type = "prompts"; give other environments theirs in args')
    try:
        env: Environment = prompts() if make is prompts else make(**env_config.args)
        count, _ = len(env.tasks), env.rollout
    except RollbusError:
        raise
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{key}: making {env_config.type} raised {type(error).__name__}: {error}") from None
    if not count:
        raise ConfigError(f"{key} has no tasks")
    return env


def _turns(weights: dict[str, float]) -> list[tuple[str, int]]:
    """For each place in a period, whose turn it is, and how many it has had before."""
    due = sorted((0.5 / weight, name, 0) for name, weight in weights.items())
    turns = []
    for _ in range(_PERIOD):
        _, name, count = due[0]
        turns.append((name, count))
        heapq.heapreplace(due, ((count + 1.5) / weights[name], name, count + 1))
    return turns
