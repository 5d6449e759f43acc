"""Narrowing down which of a worker's tasks is to blame."""

import asyncio
import math
import os
import random
import sys

import pytest

from deploy.supervision.blame import Evidence, find_culprit, find_suspects
from producers.rollouts.task_guard import Gate, most_at_once
from producers.rollouts.task_marks import TaskMarks, _create_task
from schemas.runtime.bad_tasks import BadTasks, Incident
from schemas.runtime.task_table import TASK_ENTRY, Job, TaskTable

JOBS = [Job("env", task, False, task) for task in range(256)]
IN_A_TASK = f'Thread 1:\n  File "env.py", line 1 in f\n  File "task_marks.py", line 1 in {TASK_ENTRY}\n'
IDLE_THREAD = 'Thread 2:\n  File "/lib/concurrent/futures/thread.py", line 81 in _worker\n\n'
BUSY_THREAD = 'Thread 3:\n  File "env.py", line 9 in g\n\n'


def incident(**fields):
    return Incident(time=0, process="worker", reason="worker_killed", how="", **fields)


@pytest.mark.parametrize(
    ("ending", "suspects"),
    [
        ({"blocked": True, "stacks": IDLE_THREAD + IN_A_TASK}, JOBS[:1]),
        ({"blocked": True, "stacks": BUSY_THREAD + IN_A_TASK}, JOBS),
        ({"code": -11, "stacks": IN_A_TASK}, JOBS[:1]),
        ({"code": -11, "stacks": BUSY_THREAD}, JOBS),
        ({"out_of_memory": True}, JOBS),
        ({"code": -9}, []),
        ({"code": -15}, []),
    ],
)
def test_the_task_on_the_loop_is_the_only_suspect_only_if_the_stack_shows_it(ending, suspects):
    plain = {"stacks": "", "blocked": False, "code": -9, "out_of_memory": False}

    assert find_suspects(Evidence(JOBS, JOBS[0], **plain | ending)) == suspects


@pytest.mark.parametrize("seed", range(5))
async def test_a_culprit_that_leaves_no_trace_is_found_among_256_tasks_in_six_incidents(seed):
    rng, incidents, culprit = random.Random(seed), [], None
    guilty = rng.choice(JOBS)

    async def play(job, gate, running, deaths):
        async with gate.admit(limit := most_at_once(job, incidents)):
            running[job] = limit
            assert len(running) <= min(running.values())
            for _ in range(1 if job == guilty else rng.randrange(1, 9)):
                await asyncio.sleep(0)
            if job == guilty:
                deaths.append(list(running))
            del running[job]

    while not culprit:
        gate, running, deaths = Gate(), {}, []
        await asyncio.gather(*(play(job, gate, running, deaths) for job in rng.sample(JOBS, len(JOBS))))
        culprit = find_culprit(deaths[0], None, incidents)
        incidents.append(incident(suspects=deaths[0]))
        assert len(incidents) <= 6

    assert culprit == guilty


async def test_a_job_that_is_cancelled_at_the_gate_holds_up_no_other():
    gate = Gate()

    async def enter(limit):
        async with gate.admit(limit):
            return True

    async with gate.admit(math.inf):
        alone, behind = asyncio.create_task(enter(1)), asyncio.create_task(enter(math.inf))
        await asyncio.sleep(0)
        assert not behind.done()
        alone.cancel()
        assert await behind


async def test_the_table_names_the_job_in_every_asyncio_task_that_it_makes_and_only_there():
    async def child():
        await asyncio.sleep(0)
        return table.jobs()[table.on_loop]

    async def exits():
        sys.exit(3)

    async def work():
        with pytest.raises(RuntimeError, match=r"sys\.exit\(3\)"):
            await asyncio.create_task(exits())
        return await asyncio.create_task(child())

    loop = asyncio.get_running_loop()
    loop.set_task_factory(_create_task)
    try:
        with TaskTable.create() as table:
            marks = TaskMarks(table)
            assert await asyncio.gather(*(marks.run(job, work()) for job in JOBS[:3])) == JOBS[:3]
            assert (table.on_loop, table.jobs()) == (0, {})
    finally:
        loop.set_task_factory(None)


def test_a_verdict_holds_for_every_turn_of_its_task_until_its_file_is_deleted_or_damaged(run_dir, caplog):
    bad_tasks = BadTasks(run_dir)
    for job in JOBS[:3]:
        bad_tasks.add(incident(culprit=job))
    bad_tasks.verdict_path(JOBS[1]).write_bytes(b"\0" * 9)
    bad_tasks.refresh()
    bad_tasks.verdict_path(JOBS[2]).unlink()
    bad_tasks.refresh()

    later = [Job("env", task, held_out, 999) for held_out in (False, True) for task in range(3)]
    assert [job for job in later if bad_tasks.verdict(job)] == later[:1]
    assert caplog.text.count("env.1.json, which is damaged") == 1


def test_a_table_needs_no_memfd_create_in_python_which_condas_builds_lack(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)

    with TaskTable.create() as table:
        table.set_slot(1, JOBS[0])

        assert table.jobs() == {1: JOBS[0]}
        assert not os.get_inheritable(table.stacks_file)
