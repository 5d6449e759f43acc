"""Variants of the demo's environment, in which some groups fail, hang, are slow or have no signal."""

import asyncio

from producers.envs.reverse_digits import ReverseDigits
from rollbus import DropGroup


class HalfDropped(ReverseDigits):
    async def rollout(self, task, chat):
        reward = await super().rollout(task, chat)
        if int(task.answer[0]) % 2:
            raise DropGroup("odd")
        return reward


class HalfStuck(ReverseDigits):
    async def rollout(self, task, chat):
        return await (asyncio.Future() if int(task.answer[0]) % 2 else super().rollout(task, chat))


class QuarterSlow(ReverseDigits):
    async def rollout(self, task, chat):
        reward = await super().rollout(task, chat)
        if int(task.prompt) % 4 == 0:
            await asyncio.sleep(2)
        return reward


class SoonSolved(ReverseDigits):
    """Each worker's first 64 rollouts differ in their rewards, and all later ones get 1."""

    rollouts = 0

    async def rollout(self, task, chat):
        self.rollouts = count = self.rollouts + 1
        await chat.send(task.prompt)
        return count % 2 if count <= 64 else 1


class HalfTrivial(ReverseDigits):
    """The even tasks always get 1, and the rollouts of an odd one get 0.25 and 0.75 in turn."""

    rollouts = 0

    async def rollout(self, task, chat):
        self.rollouts = count = self.rollouts + 1
        await chat.send(task.prompt)
        return 1 if int(task.prompt) % 2 == 0 else 0.25 + count % 2 / 2
