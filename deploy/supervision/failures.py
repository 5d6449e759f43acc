"""What the end of a process means: whether to start it again, and what to tell the user if not."""

import re
import signal
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from schemas.config.supervisor import SupervisorConfig
from schemas.errors import EXIT_FAILED, EXIT_REFUSED, RollbusError, RunError

_LINES_SHOWN = 25
_TORCHRUN_REPORT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank")


class ProcessFailed(RunError):
    """A process has ended the run. The launcher exits with `exit_code`."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def exit_code(error: RollbusError) -> int:
    if isinstance(error, ProcessFailed):
        return error.exit_code
    return EXIT_FAILED if error.retryable else EXIT_REFUSED


@dataclass(frozen=True)
class ProcessExit:
    """How a supervised process ended."""

    code: int
    """Negative for a signal."""
    lines: list[str]
    """The end of its log."""
    killed_for: str | None = None
    """Why the supervisor killed it, if it did."""
    written_in_go: bool = False

    def __str__(self) -> str:
        if self.killed_for:
            return f"was killed ({self.killed_for})"
        if self.code < 0:
            return f"was ended by signal {-self.code} ({signal.strsignal(-self.code)})"
        return f"exited with code {self.code}"

    @property
    def refused(self) -> bool:
        """Whether a restart would not help. A Go program crashes with the same code, and without an error of ours."""
        return self.code == EXIT_REFUSED and (not self.written_in_go or self.reason is not None)

    @property
    def reason(self) -> str | None:
        """The last error of ours that it logged."""
        return next((line.removeprefix("error: ") for line in reversed(self.lines) if line.startswith("error: ")), None)

    def of_failed_rank(self) -> "ProcessExit":
        """Extract the failed rank's exit code and log lines from torchrun's, which always exits 1 with a traceback."""
        for index, line in enumerate(self.lines):
            if report := _TORCHRUN_REPORT.search(line):
                return ProcessExit(int(report[1]), self.lines[:index], self.killed_for)
        return self

    def as_failure(self, name: str, log: Path, remark: str = "") -> ProcessFailed:
        code = 128 - self.code if self.code < 0 else self.code or EXIT_FAILED
        if code == EXIT_REFUSED and not self.refused:
            code = EXIT_FAILED
        if self.refused and self.reason:
            return ProcessFailed(f"{name}: {self.reason}", code)
        tail = "".join(f"\n  {line}" for line in self.lines[-_LINES_SHOWN:])
        evidence = f"The last lines of {log}:{tail}" if tail else f"It wrote nothing to {log}."
        return ProcessFailed(f"{name} {self}{remark}. {evidence}", code)


class RestartBudget:
    """Counts the restarts of one process.

    A restart stops counting once it is older than the window and the run has advanced, so a slow crash loop ends too.
    """

    def __init__(self, config: SupervisorConfig) -> None:
        self._config = config
        self._times: deque[tuple[float, float]] = deque()

    @property
    def spent(self) -> int:
        return len(self._times)

    def spend(self, now: float, step: float) -> bool:
        """Count a restart, if one is left. `step` is any measure of progress."""
        while self._times and self._times[0][0] <= now - self._config.restart_window_s and self._times[0][1] < step:
            self._times.popleft()
        if self.spent >= self._config.max_restarts:
            return False
        self._times.append((now, step))
        return True
