"""Assigns a task to each group. It follows from the seed, the group's id and the log's last `TasksOrdered`, if any."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from producers.envs.api import Environment, Task
from producers.envs.loading import load_environment
from producers.envs.prompts import Prompts
from producers.envs.splits import split_value
from schemas.config.rollouts import EnvConfig, RolloutsConfig
from schemas.errors import ConfigError
from schemas.events import TasksOrdered
from schemas.task_order import TaskOrder


@dataclass(frozen=True)
class Assignment:
    env_name: str
    env: Environment
    index: int

    @property
    def task(self) -> Task:
        return self.env.tasks[self.index]


@dataclass(frozen=True)
class HeldOut:
    env: Environment
    indices: Sequence[int]


class Mixture:
    """Interleaves environments by weight. Each goes through all of its tasks, shuffled, before it repeats one."""

    def __init__(
        self,
        envs: dict[str, Environment],
        weights: dict[str, float],
        seed: int,
        held_out: dict[str, HeldOut] | None = None,
        sections: Iterable[tuple[Environment, EnvConfig]] = (),
    ) -> None:
        self._sections = {id(env): settings for env, settings in sections}
        self.envs = envs
        self.held_out = held_out or {}
        self.indices = _not_held_out(envs, self.held_out)
        """By environment, the tasks that train."""
        self._seed = seed
        self._task_order = TaskOrder.of(None, weights) if weights else None
        self._shuffled = lru_cache(maxsize=2 * len(envs))(self._shuffle)

    def follow(self, order: TasksOrdered) -> None:
        """Assign tasks by `order`, and no longer by the configured weights."""
        self._task_order = TaskOrder(order.stages)

    def assign(self, group: int) -> Assignment:
        assert self._task_order, "no environment trains"
        name, draw = self._task_order.draw(group)
        epoch, position = divmod(draw, len(self.indices[name]))
        return Assignment(name, self.envs[name], self.indices[name][self._shuffled(name, epoch)[position]])

    def settings(self, env: Environment) -> EnvConfig:
        """Return the config section of an environment, whether it is for training or for evaluation."""
        return self._sections.get(id(env)) or EnvConfig()

    def split_value(self, assignment: Assignment) -> str | None:
        """Return a task's value of its environment's `split_by`, or None. `split_name` makes a metric's name of it."""
        return split_value(assignment.task, self.settings(assignment.env).split_by)

    def _shuffle(self, name: str, epoch: int) -> NDArray[np.int64]:
        return _permutation(f"{self._seed} {name} {epoch}", len(self.indices[name]))


def load_mixture(
    training: Mapping[str, EnvConfig],
    evaluation: Mapping[str, EnvConfig],
    limits: RolloutsConfig,
    seed: int,
    *,
    trains: bool = True,
) -> Mixture:
    """Load the environments of the config's `env` and `eval.env` tables, and choose the held-out tasks."""
    if not training and (trains or not evaluation):
        raise ConfigError('the config has no environment; add a section such as [env.mine] with tasks = "tasks.jsonl"')
    envs = {name: load_environment(f"env.{name}", env, limits, seed) for name, env in training.items()}
    held_out = {
        name: HeldOut(
            envs[name], _permutation(f"{seed} {name} held out", len(envs[name].tasks))[: env.holdout].tolist()
        )
        for name, env in training.items()
        if env.holdout
    }
    sections = [(envs[name], settings) for name, settings in training.items()]
    for name, settings in evaluation.items():
        if settings.holdout or settings.weight != 1 or settings.difficulty:
            raise ConfigError(
                f"eval.env.{name} is evaluated whole, so it takes neither holdout nor weight nor difficulty"
            )
        env = load_environment(f"eval.env.{name}", settings, limits, seed)
        held_out[name] = HeldOut(env, range(len(env.tasks)))
        sections.append((env, settings))
    return Mixture(envs, {name: env.weight for name, env in training.items()}, seed, held_out, sections)


def answers_warnings(mixture: Mixture) -> list[str]:
    """Lines that warn of answers which their reward cannot read, for training and for evaluation."""
    envs = {id(env): env for env in (*mixture.envs.values(), *(part.env for part in mixture.held_out.values()))}
    return [line for env in envs.values() if isinstance(env, Prompts) for line in env.answers_warning()]


def _permutation(seed: str, count: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen, so a run resumed under another numpy keeps its order.
    return np.random.RandomState(zlib.crc32(seed.encode())).permutation(count)


def _not_held_out(envs: dict[str, Environment], held_out: dict[str, HeldOut]) -> dict[str, Sequence[int]]:
    """By environment, the tasks whose prompt is not held out.

    Prompts are compared, and not indices, since a prompt may appear twice in a file or in several files.
    """
    if not held_out:
        return {name: range(len(env.tasks)) for name, env in envs.items()}
    taken = {_prompt_key(part.env.tasks[index]) for part in held_out.values() for index in part.indices}
    indices: dict[str, Sequence[int]] = {}
    for name, env in envs.items():
        indices[name] = [index for index in range(len(env.tasks)) if _prompt_key(env.tasks[index]) not in taken]
        if not indices[name]:
            raise ConfigError(f"every prompt of env.{name} is held out for evaluation, so it has none to train on")
    return indices


def _prompt_key(task: Task) -> tuple[str, ...]:
    """A key for finding equal prompts. It ignores system messages, and treats text as a user's message."""
    if isinstance(task.prompt, str):
        return (task.prompt.strip(),)
    asked = [message for message in task.prompt if message["role"] != "system"] or task.prompt
    return tuple(str(message.get("content")).strip() for message in asked)
