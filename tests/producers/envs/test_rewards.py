import asyncio
import json
from contextlib import AsyncExitStack

import pytest

from deploy.startup.preflight import check_inputs
from producers.envs.api import DropGroup, Reply, Task
from producers.envs.builtin_rewards import exact_match, math_verify, pattern
from producers.envs.loading import load_environment
from producers.envs.math_answers import find_unreadable
from producers.envs.rewards import Reward
from schemas.config.rollouts import EnvConfig, RolloutsConfig
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

TASK = Task("question", answer=42)


@pytest.fixture
async def reward(tmp_path):
    async def reward(code, timeout_s=60, name=f"{tmp_path}/mine.py:f", **args):
        (tmp_path / "mine.py").write_text(code)
        limits = RolloutsConfig(reward_timeout_s=timeout_s, reward_processes=2)
        made = await stack.enter_async_context(Reward(name, args, limits, key="reward"))

        def score(reply, task):
            return made.score(Reply(reply, "stop") if isinstance(reply, str) else reply, task)

        score.limits = limits
        return score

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
    score = await reward(code, timeout_s=0.2 if reason == "reward_timeout" else 60)

    async def bad_call():
        try:
            return await score("", TASK)
        finally:  # The good calls wait for this one's place in the pool, and may then take any time.
            vars(score.limits)["reward_timeout_s"] = 60

    bad, *good = await asyncio.gather(bad_call(), score("a", TASK), score("b", TASK), return_exceptions=True)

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


def thinking(reasoning, content):
    return Reply(f"<think>{reasoning}</think>{content}", "stop", reasoning=reasoning, content=content)


def cut_off(reasoning):
    return Reply(f"<think>{reasoning}", "length", reasoning=reasoning, content="", unfinished_reasoning=True)


@pytest.mark.parametrize(
    ("name", "args"), [("exact_match", {}), ("pattern", {"regex": r"(\d\d)\b(?!\.)"}), ("math_verify", {})]
)
async def test_a_built_in_reward_scores_the_content_and_not_the_reasoning(reward, name, args):
    score = await reward("", name=name, **args)
    replies = thinking("Six sevens.", "42"), thinking(r"\boxed{42}? No.", "17."), cut_off("or is it 42, wait")

    assert [await score(reply, TASK) for reply in replies] == [1, 0, 0]


async def test_a_reply_cut_off_in_its_reasoning_scores_0_even_where_empty_content_would_match(reward):
    score = await reward("", name="pattern", regex="^[^!]*$")

    assert [await score(reply, TASK) for reply in (thinking("So!", ""), cut_off("So"))] == [1, 0]


@pytest.mark.parametrize("regex", [r"(?s)<think>.*</think>\s*(\d+)", r"<\/think>\s*(\d+)"])
async def test_a_pattern_that_names_a_think_tag_is_matched_against_the_whole_text(reward, regex):
    score = await reward("", name="pattern", regex=regex)
    replies = thinking("So.", "42"), thinking("42", "17"), "42", cut_off("So.</think>42<think>")

    assert [await score(reply, TASK) for reply in replies] == [1, 0, 0, 0]


async def test_reasoning_gym_scores_the_content():
    settings = EnvConfig(type="reasoning_gym", name="chain_sum", args={"size": 1})
    async with load_environment("env.gym", settings, RolloutsConfig(reward_processes=1), 0) as env:
        [task] = env.tasks
        replies = thinking("<answer>x</answer>", task.answer), cut_off(f"<answer>{task.answer}</answer>")

        assert [await env.reward.score(reply, task) for reply in replies] == [1, 0]


@pytest.mark.parametrize(
    "code",
    [
        "def f(text, task, reply): return CHECK",
        "async def f(text, task, *, reply=None): return CHECK",
        "class F:\n def __call__(self, text, task, reply): return CHECK\nf = F()",
        "class F:\n async def __call__(self, text, task, reply): return CHECK\nf = F()",
    ],
)
async def test_a_users_reward_gets_the_whole_text_and_the_reply_if_it_asks(reward, code):
    check = "(text, reply.reasoning, reply.finish_reason) == ('<think>Hm', 'Hm', 'length')"

    assert await (await reward(code.replace("CHECK", check)))(cut_off("Hm"), TASK) == 1


@pytest.mark.parametrize(
    ("code", "args"),
    [
        ("async def f(text, task, reply): return reply == 'yes'", {"reply": "yes"}),
        ("async def f(text, task, reply='yes'): return reply == 'yes'", {}),
        ("async def f(reply, task): return reply == '<think>Hm'", {}),
        ("async def f(text, task, **more): return not more", {}),
    ],
)
async def test_a_reward_that_means_something_else_by_reply_keeps_its_meaning(reward, code, args):
    assert await (await reward(code, **args))(cut_off("Hm"), TASK) == 1


MATRIX = "\\begin{pmatrix} 1 \\\\\n 2 \\end{pmatrix}"


@pytest.mark.parametrize(
    ("answer", "equal"),
    [
        (r"\$18.90", "18.9"),
        (r"\$32,\!348", "32348"),
        ("$36", "36"),
        (MATRIX, r"\begin{pmatrix}1\\2\end{pmatrix}"),
        (f"${MATRIX}$", MATRIX),
        (r"$\frac{1}{2}$", "0.5"),
        (r"$$\frac{1}{2}$$", "0.5"),
        (r"\(x + 1\)", "1 + x"),
        (r"$\$5$", "5"),
        (r"\boxed{\frac{1}{2}}", "0.5"),
        (r"As $3 + 4 = 7$, it is $\boxed{14}$.", "14"),
        ("$1$ and $2$", "2, 1"),
        ("She sold 48 + 24 = <<48+24=72>>72 clips.\n#### 72", "72"),
        ("Each costs $2, so\n#### 72", "72"),
    ],
)
def test_math_verify_matches_an_answer_with_itself_and_its_equal_alone(answer, equal):
    task = Task("question", answer)
    itself = answer if "boxed" in answer or "####" in answer else f"The answer is \\boxed{{{answer}}}"

    assert [math_verify(text, task) for text in (itself, f"So \\boxed{{{equal}}}", r"So \boxed{99}")] == [1, 1, 0]


@pytest.mark.parametrize("section", ["env.mine", "eval.env.mine"])
def test_answers_that_math_verify_cannot_read_are_named_before_training(make_config, tmp_path, capsys, section):
    answers = [7, r"\frac{1}{2", r"\$18.90", MATRIX, r"\frac{3}{4", "$ $", r"\frac{3}{4}", r"\text{Evelyn}"]
    tasks = tmp_path / "sums.jsonl"
    tasks.write_text("\n".join(json.dumps({"prompt": "Well?", "answer": answer}) for answer in answers))
    config = make_config(f"{section}.tasks={tasks}", f"{section}.reward=math_verify")

    check_inputs(config, RunDir(tmp_path / "out"), RunMode("train", 1))

    said = capsys.readouterr()
    first, *rows = (said.out + said.err).splitlines()
    assert f"{section}: math-verify cannot read 3 of 8 answers" in first
    assert rows == [f"  {tasks}, line {line}: {answers[line - 1]!r}" for line in (2, 5, 6)]


def test_a_check_that_cannot_parse_every_answer_takes_the_odd_ones_and_counts_the_rest():
    answers = [rf"\frac{{{name}}}{{{number}}}" for name in "abc" for number in (2, 3)] + ["12", r"\frac{1}{", "1 @@"]

    assert find_unreadable(answers, max_forms=3) == ([7, 8], 4)
