"""A synchronous reward's processes die, hang and leak."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import psutil
import pytest

from producers.envs.api import DropGroup, Reply, Task
from producers.envs.rewards import Reward
from schemas.config.rollouts import RolloutsConfig
from tests.deploy.launching import alive
from tests.waiting import eventually

REWARD = """
import multiprocessing, os, pathlib, subprocess, time
kept = []

def f(code, task):
    exec(code, globals(), {"note": pathlib.Path(task.answer)})
    return os.getpid()
"""


@pytest.fixture
def note(tmp_path):
    return tmp_path / "note"


@pytest.fixture
async def pool_of_one(tmp_path, note):
    """Gives a function that runs code in the reward's only process, and returns that process's pid."""

    async def make(**limits):
        (tmp_path / "mine.py").write_text(REWARD)
        config = RolloutsConfig(reward_processes=1, **limits)
        reward = Reward(f"{tmp_path}/mine.py:f", {}, config, key="reward")
        await stack.enter_async_context(reward)

        async def run(code=""):
            return int(await reward.score(Reply(code, "stop"), Task("", str(note))))

        run.config = config
        return run

    async with AsyncExitStack() as stack:
        yield make


async def test_a_process_that_is_killed_idle_or_busy_is_replaced_and_costs_no_group(pool_of_one, note):
    run = await pool_of_one()
    first = await run()
    os.kill(first, signal.SIGKILL)
    second = await run()

    # The fork holds the process's socket open.
    busy = asyncio.create_task(run("if not note.exists(): os.fork() and note.touch(); time.sleep(600)"))
    await eventually(note.exists)
    (fork,) = psutil.Process(second).children()
    os.kill(second, signal.SIGKILL)

    assert len({first, second, await busy}) == 3
    await eventually(lambda: not alive(fork))


@pytest.mark.parametrize("end", ["times out", "is cancelled"])
async def test_a_call_that_does_not_return_takes_its_children_with_it(pool_of_one, note, end):
    run = await pool_of_one(reward_timeout_s=600)
    start_children = """
own_session = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
child.start()
note.write_text(f"{own_session} {orphan} {child.pid}")
"""
    pid = await run(start_children)
    processes = [psutil.Process(int(each)) for each in [pid, *note.read_text().split()]]
    note.unlink()
    if end == "times out":  # Only now, since a slow machine may take any time to start the children.
        vars(run.config)["reward_timeout_s"] = 0.2

    hanging = asyncio.create_task(run("note.touch(); time.sleep(600)"))
    if end == "is cancelled":
        await eventually(note.exists)
        hanging.cancel()
    with pytest.raises(asyncio.CancelledError if end == "is cancelled" else DropGroup):
        await hanging

    await eventually(lambda: not any(map(alive, processes)))


async def test_a_process_that_leaks_memory_or_files_is_replaced_between_calls(pool_of_one, caplog):
    run = await pool_of_one(reward_leak_mb=50)
    leak = "kept.append(b'x' * 30_000_000)"

    pids = [await run(code) for code in (leak, "", leak, leak, "", "kept.extend(map(os.dup, [2] * 300))", "")]

    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 0, 4, 4, 6]
    assert "rollouts.reward_leak_mb" in caplog.text
    assert "300 open files" in caplog.text


async def test_a_rewards_error_reaches_the_log_without_its_escape_codes(pool_of_one, capfd):
    run = await pool_of_one()

    with pytest.raises(DropGroup):
        await run("raise ValueError(chr(27) + '[2J')")

    assert "ValueError: \\x1b[2J" in capfd.readouterr().err
