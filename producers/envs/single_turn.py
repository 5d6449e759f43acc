"""The environment that asks each prompt once and scores the reply."""

from collections.abc import Sequence
from typing import Self

from producers.envs.api import Chat, Score, Task
from producers.envs.rewards import Reward


class SingleTurn:
    """Holds tasks and their reward. Leaving its `async with` block stops the reward's processes."""

    rescorable = True

    def __init__(self, tasks: Sequence[Task], reward: Reward) -> None:
        self.tasks = tasks
        self.reward = reward

    async def __aenter__(self) -> Self:
        await self.reward.__aenter__()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.reward.__aexit__(*error)

    async def rollout(self, task: Task, chat: Chat) -> Score:
        reply = await chat.send(task.prompt)
        return await self.reward.score(reply, task)
