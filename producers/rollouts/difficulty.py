"""Sampling by difficulty: skipping most of the turns of tasks that were last found easy or hard.

A group's id still decides its task. A skipped group is recorded as a drop, so a replay needs nothing from here.
"""

from collections.abc import Mapping

from xxhash import xxh3_64_intdigest

from bus.ledger import Ledger
from bus.service import Service
from bus.task_rewards import TaskRewards
from producers.envs.mixture import Assignment
from schemas.config.rollouts import DifficultyConfig
from schemas.events import SKIPPED_EASY, SKIPPED_HARD, GroupDropped, GroupFinished, Rewound


class DifficultySampler:
    def __init__(self, settings: Mapping[str, DifficultyConfig], seed: int) -> None:
        """`settings` has the environments that sample by difficulty."""
        self.rewards = TaskRewards(settings)
        self._settings = settings
        self._seed = seed

    async def follow(self, service: Service[Ledger]) -> None:
        """Learn the rewards that the run has had so far, and keep them up to date from now on."""
        if not self._settings:
            return
        service.observers.append(lambda entry: self.rewards.note(entry.event))
        for topic in GroupFinished.topic, Rewound.topic:
            async for entry in service.log.read(topic):
                self.rewards.note(entry.event)
        # Last, because the recorder saves whatever it trims from the log before it does so.
        self.rewards.load(service.run_dir)

    def skip(self, group: int, assignment: Assignment) -> GroupDropped | None:
        """Return the record of a skipped group, or None if the group is to be sampled."""
        env, task = assignment.env_name, assignment.index
        settings = self._settings.get(env)
        if settings is None or (reward := self.rewards.mean_reward(env, task)) is None:
            return None
        if reward >= settings.easy_reward:
            reason, weight = SKIPPED_EASY, settings.easy_weight
        elif reward <= settings.hard_reward:
            reason, weight = SKIPPED_HARD, settings.hard_weight
        else:
            return None
        draw = xxh3_64_intdigest(f"{self._seed} {group}".encode()) / 2**64
        if draw < weight:
            return None
        return GroupDropped(
            group=group, env=env, task=task, reason=reason, detail=f"its last mean reward was {reward:g}"
        )
