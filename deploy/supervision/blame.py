"""Deciding from a worker's end whether a task is to blame, and which.

No task is dropped for one incident, which may have had any cause. Its job runs again, and the task is the culprit when
it is the only suspect of a later incident. Workers narrow several suspects down by running fewer at once.
"""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass

from schemas.runtime.bad_tasks import Incident
from schemas.runtime.task_table import TASK_ENTRY, Job

_CRASH_SIGNALS = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP}
_TIMES_ON_LOOP = 3
"""A job that was on the event loop at this many ends is to blame, though each alone could have had another cause."""
_IDLE_FRAME = re.compile(r'/(threading|queue|selectors|concurrent/futures/thread)\.py"')
_FRAMES_KEPT = 20
_THREADS_KEPT = 4


@dataclass(frozen=True)
class Evidence:
    """What is known of a worker that ended while it ran tasks."""

    jobs: list[Job]
    on_loop: Job | None
    stacks: str
    """As `faulthandler` writes them: of every thread if the worker was blocked, and otherwise of the one that ended it."""
    blocked: bool
    """Whether its event loop stood still, though no signal had stopped it, until the supervisor killed it."""
    code: int
    out_of_memory: bool


def find_suspects(evidence: Evidence) -> list[Job]:
    """Return the jobs of which one is to blame, or none if the worker may have been ended from outside."""
    crashed = evidence.code >= 0 or -evidence.code in _CRASH_SIGNALS
    if not (evidence.blocked or crashed or evidence.out_of_memory):
        return []
    # Another thread can hold the GIL, or crash, while the loop is in the middle of an innocent task's code.
    threads = _busy_threads(evidence.stacks)
    if evidence.on_loop and len(threads) == 1 and any(map(_enters_task, threads[0])):
        return [evidence.on_loop]
    return evidence.jobs


def find_culprit(suspects: Sequence[Job], on_loop: Job | None, earlier: Sequence[Incident]) -> Job | None:
    if len(suspects) == 1 and any(suspects[0] in incident.suspects for incident in earlier):
        return suspects[0]
    if on_loop and sum(incident.on_loop == on_loop for incident in earlier) + 1 >= _TIMES_ON_LOOP:
        return on_loop
    return None


def stack_lines(stacks: str) -> list[str]:
    """Return the stacks of the threads that were doing something, less the frames that lead up to a task's code."""
    lines = []
    for frames in _busy_threads(stacks)[-_THREADS_KEPT:]:
        end = next((index for index, frame in enumerate(frames) if _enters_task(frame)), len(frames))
        lines += ["Stack (most recent call first):", *frames[: min(end, _FRAMES_KEPT)]]
    return lines


def _busy_threads(stacks: str) -> list[list[str]]:
    """Return the frames of each thread, innermost first, but for the threads that only wait for work."""
    threads = [[line for line in block.splitlines() if line.startswith("  File ")] for block in stacks.split("\n\n")]
    return [
        frames for frames in threads if frames and (any(map(_enters_task, frames)) or not _IDLE_FRAME.search(frames[0]))
    ]


def _enters_task(frame: str) -> bool:
    return frame.endswith(f" in {TASK_ENTRY}")
