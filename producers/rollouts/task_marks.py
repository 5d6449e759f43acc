"""Noting in the supervisor's table which tasks this process runs, and whose code the event loop is in."""

import asyncio
import faulthandler
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from schemas.errors import RunError
from schemas.runtime.task_table import STACK_SIGNAL, TABLE_VARIABLE, Job, TaskTable
from schemas.runtime.tasks import background

T = TypeVar("T")
_TURN_PERIOD_S = 0.1


@dataclass
class _Place:
    table: TaskTable
    slot: int
    """0 once the job is over. An asyncio task that it began may live on, and is then nobody's."""


_place: ContextVar[_Place | None] = ContextVar("rollbus_task_place", default=None)
"""A context variable, so that asyncio hands it down to every task that an environment's code creates."""


class TaskMarks:
    def __init__(self, table: TaskTable) -> None:
        self._table = table
        self._slots = 0
        self._free_slots: list[int] = []

    async def run(self, job: Job, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, with `job` in the table meanwhile."""
        if not self._free_slots:
            self._slots += 1
            self._free_slots.append(self._slots)
        place = _Place(self._table, self._free_slots.pop())
        self._table.set_slot(place.slot, job)
        token = _place.set(place)
        try:
            result: T = await _Marked(work, place)
            return result
        finally:
            self._table.set_slot(place.slot, None)
            self._free_slots.append(place.slot)
            place.slot = 0
            _place.reset(token)


@asynccontextmanager
async def marking_tasks() -> AsyncIterator[TaskMarks | None]:
    """Give `TaskMarks`, or None in a process that no supervisor started."""
    if not (address := os.environ.pop(TABLE_VARIABLE, None)):  # The table is not for this process's children.
        yield None
        return
    try:
        table = TaskTable.open(address)
    except OSError as error:
        raise RunError(f"cannot open the supervisor's table of tasks: {error}") from None
    _write_stacks_to(table.stacks_file)
    asyncio.get_running_loop().set_task_factory(_create_task)
    try:
        async with background(_note_turns(table)):
            yield TaskMarks(table)
    finally:
        table.clear()  # The process is ending in good order, so no task is to blame.


class _Marked(Coroutine[Any, Any, Any]):
    """A coroutine that has the table name its job from each time that it resumes until it next waits."""

    def __init__(self, coroutine: Any, place: _Place) -> None:
        self._coroutine = coroutine
        self._place = place

    def send(self, value: Any) -> Any:
        return self.step_task_code(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self.step_task_code(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __next__(self) -> Any:
        return self.send(None)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # asyncio and anyio look at a task's frame and name.

    def step_task_code(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """Run the coroutine until it next waits. The supervisor looks for this name, `TASK_ENTRY`, in stacks."""
        table = self._place.table
        before = table.set_on_loop(self._place.slot)
        try:
            return step(*arguments)
        except SystemExit as error:  # asyncio would stop the whole loop for it.
            raise RuntimeError(f"the task's code called sys.exit({error.code!r})") from error
        finally:
            table.set_on_loop(before)


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
    context: Context | None = options.get("context")
    place = _place.get() if context is None else context.get(_place)
    if place and place.slot and asyncio.iscoroutine(coroutine):
        coroutine = _Marked(coroutine, place)
    return asyncio.Task(coroutine, loop=loop, **options)


async def _note_turns(table: TaskTable) -> None:
    while True:
        table.note_turn()
        await asyncio.sleep(_TURN_PERIOD_S)


def _write_stacks_to(file: int) -> None:
    """Have the stack written when the process crashes or calls `os._exit`, and every thread's on `STACK_SIGNAL`."""
    faulthandler.enable(file, all_threads=False)
    faulthandler.register(STACK_SIGNAL, file, all_threads=True)
    exit_at_once, pid = os._exit, os.getpid()

    def _exit(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(file, all_threads=False)
        exit_at_once(status)

    def leave_the_file_alone() -> None:
        faulthandler.disable()
        faulthandler.unregister(STACK_SIGNAL)

    os._exit = _exit  # Python has no hook for it.
    os.register_at_fork(after_in_child=leave_the_file_alone)
