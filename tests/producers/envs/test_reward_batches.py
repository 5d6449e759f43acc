"""Calls that go to a reward's processes together give what each would have given alone."""

import asyncio
import os
import time

import pytest

from producers.envs.api import DropGroup, Reply, Task
from producers.envs.rewards import Reward
from schemas.config.rollouts import RolloutsConfig


def number(completion, task, *, slow=()):
    if completion in slow:
        time.sleep(0.15)  # Longer than a batch may take, so the rest of its batch is sent again.
    if completion == "die":
        os._exit(1)
    return int(completion)


async def score_all(texts, **args):
    async with Reward(f"{__name__}:number", args, RolloutsConfig(reward_processes=2), key="reward") as reward:
        reward.batch_calls()
        calls = (reward.score(Reply(text, "stop"), Task("")) for text in texts)
        return await asyncio.gather(*calls, return_exceptions=True)


async def test_each_call_gets_its_own_result_also_when_a_batch_is_cut_short():
    assert await score_all(map(str, range(1000)), slow=["40", "300", "301"]) == list(range(1000))


@pytest.mark.parametrize(("text", "detail"), [("die", "its process ended with code 1"), ("x", "ValueError")])
async def test_a_call_that_fails_in_a_batch_fails_alone(text, detail):
    scores = await score_all([*map(str, range(50)), text, *map(str, range(50, 100))])

    failure = scores.pop(50)
    assert scores == list(range(100))
    assert isinstance(failure, DropGroup)
    assert (failure.reason, detail in failure.detail) == ("reward_failed", True)
