import asyncio
from contextlib import AsyncExitStack

import pytest

from producers.envs.api import DropGroup, Task
from producers.envs.builtin_rewards import exact_match, pattern
from producers.envs.rewards import Reward
from schemas.config.rollouts import RolloutsConfig

TASK = Task("question", answer=42)


@pytest.fixture
async def reward(tmp_path):
    async def reward(code, timeout_s=60, name=f"{tmp_path}/mine.py:f", **args):
        (tmp_path / "mine.py").write_text(code)
        limits = RolloutsConfig(reward_timeout_s=timeout_s, reward_processes=2)
        return (await stack.enter_async_context(Reward(name, args, limits, key="reward"))).score

    async with AsyncExitStack() as stack:
        yield reward


def test_exact_match_ignores_only_white_space_at_the_ends():
    assert [exact_match(text, TASK) for text in (" 42\n", "4 2", "420")] == [1, 0, 0]
    assert exact_match("42", Task("question", answer=42.0)) == 1
    assert exact_match("100", Task("question", answer=100.0)) == exact_match("0.00001", Task("question", 1e-5)) == 1


def test_a_pattern_must_be_found_and_its_last_group_must_be_the_answer():
    texts = ("so: 41, no, so: 42.", "so: 42, no, so: 41", "42")

    assert [pattern(text, TASK, regex=r"so: (\d+)") for text in texts] == [1, 0, 0]
    assert [pattern(text, TASK, regex="so:") for text in texts] == [1, 1, 0]


async def test_math_verify_compares_values(reward):
    score, task = await reward("", name="math_verify"), Task("half", answer="\\frac{1}{2}")

    assert [await score(text, task) for text in ("It is $\\boxed{0.5}$.", "The answer is 2/3", "")] == [1, 0, 0]


@pytest.mark.parametrize(
    "code",
    [
        "def f(text, task, k): return k * len(text)",
        "async def f(text, task, k): return k * len(text)",
        "class F:\n async def __call__(self, text, task, k): return k * len(text)\nf = F()",
        "async def g(n): return n\ndef f(text, task, k): return g(k * len(text))",
    ],
)
async def test_a_reward_is_plain_or_async_and_gets_its_args(reward, code):
    assert await (await reward(code, k=2))("abc", TASK) == 6


@pytest.mark.parametrize("kind", ["def", "async def"])
async def test_a_reward_that_raises_drops_its_group(reward, kind):
    score = await reward(f"{kind} f(text, task): raise eval(text)")

    for error in "ValueError", "TimeoutError", "SystemExit", "StopIteration":
        with pytest.raises(DropGroup, match=f"reward_failed: .*{error}"):
            await score(error, TASK)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import re\ndef f(text, task): return 1 if text else re.match('(a+)+$', 'a' * 99 + 'b')", "reward_timeout"),
        ("import asyncio\nasync def f(text, task): return 1 if text else await asyncio.Future()", "reward_timeout"),
        (
            "import os\ndef f(text, task): return 1 if text else os._exit(3)",
            "reward_failed: its process ended with code 3",
        ),
        ("def f(text, task): return 1 if text else (lambda: 0)", "reward_invalid"),
    ],
    ids=["spins and holds the interpreter", "waits", "dies", "returns no number"],
)
async def test_a_bad_call_drops_its_group_and_no_other(reward, code, reason):
    score = await reward(code, timeout_s=2)

    bad, *good = await asyncio.gather(*(score(text, TASK) for text in ("", "a", "b")), return_exceptions=True)

    assert str(bad).startswith(reason)
    assert [*good, await score("c", TASK)] == [1, 1, 1]


async def test_a_task_that_hangs_in_its_whole_group_leaves_processes_for_the_others(reward):
    score = await reward("import time\ndef f(completion, task):\n    time.sleep(task.answer)\n    return 1", 600)
    stuck = Task("hangs", answer=600)
    group = [asyncio.create_task(score("", stuck)) for _ in range(4)]
    await asyncio.sleep(0)

    assert await asyncio.wait_for(score("", Task("sound", answer=0)), 120) == 1
    for call in group:
        call.cancel()
