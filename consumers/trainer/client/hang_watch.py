"""Ending a trainer whose training thread hangs. Its heartbeat comes from another thread, and would go on for ever.

The thread is alive while it waits for the rest of the run, and while it compiles. Otherwise:

- From a call of `note_progress` to the end of that step, it has to keep calling. That also catches a thread that
  spins, as one does that waits for a hung GPU.
- At other times, such as while the model loads, it only has to use the CPU now and then.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from schemas.compat.compiler_frames import is_compiling
from schemas.errors import EXIT_FAILED

_LOOKS = 20
"""The looks in one timeout. They are counted instead of seconds, which leaves out any time that the process was stopped."""


class HangWatch:
    """Watches the thread that makes it."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._thread_id = threading.get_ident()
        self._cpu_clock = time.pthread_getcpuclockid(self._thread_id) if sys.platform == "linux" else None
        self._marks = 0
        self._expects_marks = False
        self._waits = 0
        self._last_seen: object = None
        self._still_looks = 0

    def note_progress(self) -> None:
        self._marks += 1
        self._expects_marks = True

    def end_step(self) -> None:
        self._marks += 1
        self._expects_marks = False

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Let the block take any time. On another thread than the watched one, it does nothing."""
        if threading.get_ident() != self._thread_id:
            yield
            return
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self._marks += 1

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[stopped], name="rollbus-hang-watch", daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stopped.set()
            watcher.join()

    def look(self) -> int:
        """Look at the thread, and return for how many looks in a row it has made no progress."""
        seen = self._marks, None if self._expects_marks else self._cpu_time()
        is_excused = self._waits or any(map(is_compiling, sys._current_frames().values()))
        self._still_looks = 0 if is_excused or seen != self._last_seen else self._still_looks + 1
        self._last_seen = seen
        return self._still_looks

    def _cpu_time(self) -> int:
        """Where the system has no clock for another thread, the process's stands in, and hardly ever stands still."""
        return time.process_time_ns() if self._cpu_clock is None else time.clock_gettime_ns(self._cpu_clock)

    def _watch(self, stopped: threading.Event) -> None:
        while not stopped.wait(self._timeout_s / _LOOKS):
            still_looks = self.look()
            if still_looks == _LOOKS // 2:  # The other ranks' collective may time out first, and end this one too.
                os.write(2, f"the training thread has made no progress for {self._timeout_s / 2:g} s\n".encode())
                self._log_stacks()
            elif still_looks >= _LOOKS:
                self._log_stacks()
                problem = f"the training thread has made no progress for {self._timeout_s:g} s"
                os.write(2, f"error: {problem} (supervisor.hang_timeout_s); its stack is above\n".encode())
                os._exit(EXIT_FAILED)

    def _log_stacks(self) -> None:
        """Write to the descriptor itself, since the hung thread may hold the lock of a logger or of `sys.stderr`."""
        os.write(2, f"every thread's stack follows; the training thread is {self._thread_id:#018x}\n".encode())
        faulthandler.dump_traceback(2, all_threads=True)
