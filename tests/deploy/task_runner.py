"""`python task_runner.py RUN_DIR HOW...`: a worker with no model or log, which runs a task for each `HOW` at once.

It writes what came of each to `outcomes.json`. A task whose `HOW` is `-` only takes a moment.
"""

import asyncio
import json
import sys

import uvloop

from producers.envs.api import DropGroup
from producers.envs.mixture import Assignment
from producers.rollouts.task_guard import guarding_tasks
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background
from tests.deploy.bad_tasks_env import misbehave
from tests.waiting import eventually


async def main(run_dir, hows):
    async def play(how):
        await asyncio.sleep(0.05 if how == "-" else 0)
        if how == "waits":
            (run_dir.path / "waiting").touch()
            await eventually((run_dir.path / "go").exists)
        elif how != "-":
            await misbehave(how)

    async def outcome(index, how):
        try:
            return await guard.run(Assignment("env", None, index), index, lambda: play(how))
        except DropGroup as drop:
            return str(drop)

    async with background(Heartbeat("rollouts", "worker", run_dir).beat()), guarding_tasks(run_dir) as guard:
        await eventually(run_dir.heartbeat("worker").exists)
        outcomes = await asyncio.gather(*map(outcome, range(len(hows)), hows))
    (run_dir.path / "outcomes.json").write_text(json.dumps(outcomes))


uvloop.run(main(RunDir(sys.argv[1]), sys.argv[2:]))
