"""The table in which a worker notes the tasks that it is running, for its supervisor to read if it blocks or dies.

The table is in memory that the supervisor owns, so it outlives the worker and costs no disk. It has two files. One has
a header and then a slot for each job. In the other, `faulthandler` writes the worker's stacks.
"""

import ctypes
import mmap
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Self

import msgspec

TABLE_VARIABLE = "ROLLBUS_TASK_TABLE"
"""The environment variable in which a supervisor gives a worker the paths of the two files."""
STACK_SIGNAL = signal.SIGRTMIN + 7
"""Has a worker write the stacks of its threads, even while one of them holds the GIL."""
TASK_ENTRY = "step_task_code"
"""The name of the function through which the event loop runs a task's code, by which a stack shows that it does."""
MAX_ENV_LENGTH = 200

_ON_LOOP, _TURNED_AT = 0, 1
_HEADER_BYTES = 16
_SLOT_BYTES = 512
_MOST_STACK_BYTES = 4 << 20
_MFD_CLOEXEC = 1


class Job(msgspec.Struct, frozen=True):
    """One use of a task: a group, or a held-out task in one evaluation."""

    env: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_-]+\Z")]
    task: int
    held_out: bool
    number: int
    """The group's id, or the evaluation's step."""

    @property
    def task_name(self) -> str:
        return f"{'held-out ' if self.held_out else ''}task {self.task} of the environment {self.env}"

    @property
    def task_key(self) -> str:
        """The same for every job of the task. It is safe as a file's name."""
        return f"{self.env}.{'held-out.' if self.held_out else ''}{self.task}"


class TaskTable:
    """Slots are numbered from 1."""

    def __init__(self, table: int, stacks: int) -> None:
        self.stacks_file = stacks
        self._file = table
        self._memory = mmap.mmap(table, _HEADER_BYTES)
        self._header = memoryview(self._memory).cast("q")

    @classmethod
    @contextmanager
    def create(cls) -> Iterator[Self]:
        file = _file_in_memory("rollbus-tasks")
        os.ftruncate(file, _HEADER_BYTES)
        table = cls(file, _file_in_memory("rollbus-stacks"))
        try:
            yield table
        finally:
            table._header.release()
            table._memory.close()
            os.close(file)
            os.close(table.stacks_file)

    @classmethod
    def open(cls, address: str) -> Self:
        """Open another process's table, for the rest of this one's life."""
        return cls(*(os.open(path, os.O_RDWR) for path in address.split(os.pathsep)))

    @property
    def address(self) -> str:
        return os.pathsep.join(f"/proc/{os.getpid()}/fd/{file}" for file in (self._file, self.stacks_file))

    def set_slot(self, slot: int, job: Job | None) -> None:
        data = msgspec.json.encode(job) if job else b""
        os.pwrite(self._file, data.ljust(_SLOT_BYTES, b"\0"), slot * _SLOT_BYTES)

    def set_on_loop(self, slot: int) -> int:
        """Note whose code the event loop runs now, or 0 for nobody's. Returns the value before."""
        before, self._header[_ON_LOOP] = self._header[_ON_LOOP], slot
        return before

    def note_turn(self) -> None:
        """Note that the event loop turns."""
        self._header[_TURNED_AT] = time.monotonic_ns()

    def clear(self) -> None:
        os.ftruncate(self._file, _HEADER_BYTES)

    @property
    def on_loop(self) -> int:
        return self._header[_ON_LOOP]

    @property
    def seconds_since_turn(self) -> float:
        return (time.monotonic_ns() - self._header[_TURNED_AT]) / 1e9

    def jobs(self) -> dict[int, Job]:
        """Read the jobs, by slot."""
        data, jobs = os.pread(self._file, os.fstat(self._file).st_size, 0), {}
        for slot in range(1, len(data) // _SLOT_BYTES):
            with suppress(msgspec.DecodeError):  # The slot is empty.
                entry = data[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES].rstrip(b"\0")
                jobs[slot] = msgspec.json.decode(entry, type=Job)
        return jobs

    def stacks(self) -> str:
        return os.pread(self.stacks_file, _MOST_STACK_BYTES, 0).decode(errors="replace")


def _file_in_memory(name: str) -> int:
    """Call the C library itself: a Python that was built against an old one, as conda's is, has no `os.memfd_create`."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    return file
