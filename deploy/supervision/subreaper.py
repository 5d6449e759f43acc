"""Runs one command, and outlives it just long enough to kill whatever it leaves behind.

As a subreaper it inherits every orphan below it, whichever session that has moved to, so it only ever signals its own
children. A byte on stdin passes SIGTERM to the command. The end of stdin, which the launcher's death also brings, kills
it. Stdout gets the command's pid, then its exit code once no descendant is left. The command writes to stderr's file.

There is one subreaper for each process, so this runs with `-I -S` and imports only the standard library.
"""

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_EXIT_REFUSED = 2
"""Equals `schemas.errors.EXIT_REFUSED`, which this script cannot import."""
SHIELDED = "--shielded"
"""Given before the command, it starts the command with SIGTERM blocked."""


def main(command: list[str]) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, a handler is not passed on to the command.
    pid = _spawn(command)
    try:
        _report(pid)
        code = _wait_for_command(pid, woken)
    finally:
        _kill_descendants()
    _report(code)


def _spawn(command: list[str]) -> int:
    if pid := os.fork():
        return pid
    try:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        os.closerange(3, 1024)
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        if command[0] == SHIELDED:
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            command = command[1:]
        os.execv(command[0], command)
    except OSError as error:
        os.write(2, f"error: cannot start {command[0]}: {error.strerror}\n".encode(errors="replace"))
    finally:
        os._exit(_EXIT_REFUSED)


def _wait_for_command(pid: int, woken: int) -> int:
    """Wait for the command, obeying stdin meanwhile, and return its exit code (negative for a signal)."""
    while True:
        if 0 in select.select([0, woken], [], [])[0]:
            if not os.read(0, 1):
                return -signal.SIGKILL
            os.kill(pid, signal.SIGTERM)
            os.kill(pid, signal.SIGCONT)
            continue
        os.read(woken, 4096)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == pid:
                return os.waitstatus_to_exitcode(ended[1])


def _kill_descendants() -> None:
    """Kill every descendant, one generation at a time, as a killed process's children become ours."""
    with suppress(ChildProcessError):
        while True:
            children = _children()
            for child in children:
                os.kill(child, signal.SIGKILL)
            os.waitpid(-1, 0 if children else os.WNOHANG)


def _children() -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # It has just ended.
            if int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.append(int(stat.name))
    return children


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), "prctl failed")


def _report(number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(1, b"%d\n" % number)


if __name__ == "__main__":
    main(sys.argv[1:])
