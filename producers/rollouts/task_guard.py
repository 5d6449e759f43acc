"""Keeping a task that blocks or kills its worker from doing so for ever."""

import asyncio
import math
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from producers.envs.api import DropGroup
from producers.envs.mixture import Assignment
from producers.rollouts.task_marks import TaskMarks, marking_tasks
from schemas.runtime.bad_tasks import BadTasks, Incident
from schemas.runtime.run_dir import RunDir
from schemas.runtime.task_table import MAX_ENV_LENGTH, Job
from schemas.runtime.tasks import background

T = TypeVar("T")
_REFRESH_S = 2
_NARROWING = 4


class TaskGuard:
    """Refuses the tasks that supervisors have found to blame, and runs the others so that a culprit can be found."""

    def __init__(self, bad_tasks: BadTasks, marks: TaskMarks | None) -> None:
        self._bad_tasks = bad_tasks
        self._marks = marks
        self._gate = Gate()

    async def run(
        self, assignment: Assignment, number: int, work: Callable[[], Coroutine[Any, Any, T]], *, held_out: bool = False
    ) -> T:
        """Await `work()`, which runs a task. Raises `DropGroup` if the task is barred. `number` is `Job.number`."""
        job = Job(assignment.env_name[:MAX_ENV_LENGTH], assignment.index, held_out, number)
        self._refuse_if_barred(job)
        async with self._gate.admit(most_at_once(job, self._bad_tasks.unsettled)):
            return await (self._marks.run(job, work()) if self._marks else work())

    def _refuse_if_barred(self, job: Job) -> None:
        if verdict := self._bad_tasks.verdict(job):
            where = f", at {verdict.stack[1].strip()}" if len(verdict.stack) > 1 else ""
            drop = DropGroup(verdict.reason, f"{verdict.process} {verdict.how} when it ran this task{where}")
            drop.add_note("\n".join(verdict.stack))
            raise drop


@asynccontextmanager
async def guarding_tasks(run_dir: RunDir) -> AsyncIterator[TaskGuard]:
    bad_tasks, loop = BadTasks(run_dir), asyncio.get_running_loop()
    with ThreadPoolExecutor(1, "bad-tasks") as reader:  # Users' code can fill the default pool.

        async def keep_fresh() -> None:
            while True:
                await asyncio.sleep(_REFRESH_S)
                with suppress(OSError):  # A hiccup of the file system. What was read before still holds.
                    await loop.run_in_executor(reader, bad_tasks.refresh)

        await loop.run_in_executor(reader, bad_tasks.refresh)
        async with marking_tasks() as marks, background(keep_fresh()):
            yield TaskGuard(bad_tasks, marks)


def most_at_once(job: Job, incidents: Sequence[Incident]) -> float:
    """Return how many jobs the worker may run while it runs `job`, that one included.

    One incident changes nothing, since most do not recur. From the second on, each leaves a quarter as many suspects.
    """
    suspected_in = [incident for incident in incidents if job in incident.suspects]
    return math.inf if len(suspected_in) < 2 else max(len(suspected_in[-1].suspects) // _NARROWING, 1)


class Gate:
    """Admits jobs in the order that they come, so that none ever runs among more than its own limit."""

    def __init__(self) -> None:
        self._running: Counter[float] = Counter()
        """How many run with each limit."""
        self._waiting: deque[asyncio.Event] = deque()

    @asynccontextmanager
    async def admit(self, limit: float) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._waiting.append(turn)
        try:
            while self._waiting[0] is not turn or self._running.total() >= min([limit, *+self._running]):
                turn.clear()
                await turn.wait()
        finally:
            self._waiting.remove(turn)
            self._wake_next()
        self._running[limit] += 1
        try:
            yield
        finally:
            self._running[limit] -= 1
            self._wake_next()

    def _wake_next(self) -> None:
        if self._waiting:
            self._waiting[0].set()
