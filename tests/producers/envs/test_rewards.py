import asyncio
import threading

import pytest

from producers.envs.api import DropGroup, Task
from producers.envs.rewards import Reward

TASK = Task("question", answer=42)


@pytest.fixture
def reward(tmp_path):
    def reward(code, timeout_s=60, **args):
        (tmp_path / "mine.py").write_text(code)
        return Reward(f"{tmp_path}/mine.py:f", args, key="reward", timeout_s=timeout_s)

    return reward


async def test_exact_match_ignores_only_white_space_at_the_ends():
    exact = Reward("exact_match", {}, key="reward", timeout_s=60)

    assert [await exact(text, TASK) for text in (" 42\n", "4 2", "420")] == [1, 0, 0]


@pytest.mark.parametrize(
    "code",
    [
        "def f(text, task, k): return k * len(text)",
        "async def f(text, task, k): return k * len(text)",
        "class F:\n async def __call__(self, text, task, k): return k * len(text)\nf = F()",
    ],
)
async def test_a_reward_is_plain_or_async_and_gets_its_args(reward, code):
    assert await reward(code, k=2)("abc", TASK) == 6


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize("error", ["ValueError", "TimeoutError", "SystemExit", "StopIteration"])
async def test_a_reward_that_raises_drops_its_group(reward, kind, error):
    with pytest.raises(DropGroup, match=f"reward_failed: .*{error}"):
        await reward(f"{kind} f(text, task): raise {error}")("", TASK)


@pytest.mark.parametrize(
    ("code", "event"),
    [
        ("def f(text, task, event): event.wait()", threading.Event),
        ("async def f(text, task, event): await event.wait()", asyncio.Event),
    ],
)
async def test_a_reward_that_hangs_drops_its_group_and_blocks_nothing(reward, code, event):
    event = event()
    with pytest.raises(DropGroup, match="reward_timeout"):
        await reward(code, timeout_s=0.05, event=event)("", TASK)
    event.set()
