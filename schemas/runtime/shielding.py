"""Outliving the SIGTERM that a scheduler sends to every process of a job.

A supervisor starts a shielded process with SIGTERM blocked, and torchrun's ranks inherit the block. A process's parent
must still be able to end it, because torchrun ends the other ranks with SIGTERM when one has failed. And a user's
trainer loop must still be able to end its own helpers, which `multiprocessing` does with SIGTERM and then waits for.
"""

import multiprocessing.util
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

_TERM = [signal.SIGTERM]


def obey_parents_sigterm() -> None:
    """If SIGTERM is blocked, exit on one that comes from the parent process, and discard any other."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return
    signal.signal(signal.SIGTERM, _discard)
    threading.Thread(target=_exit_when_told, name="rollbus-sigterm", daemon=True).start()
    # Python has a hook for a fork, and none for the start of a program.
    os.register_at_fork(before=_block, after_in_child=_drop_shield)
    subprocess.Popen.__init__ = _unblocked(subprocess.Popen.__init__)  # type: ignore[method-assign]
    multiprocessing.util.spawnv_passfds = _unblocked(multiprocessing.util.spawnv_passfds)


def _exit_when_told() -> None:
    while signal.sigwaitinfo(_TERM).si_pid != os.getppid():
        pass
    os._exit(128 + signal.SIGTERM)


def _discard(*_: object) -> None:
    """Handle a SIGTERM that comes to a thread which has it unblocked. A new program does not inherit a handler."""


def _block() -> None:
    if signal.getsignal(signal.SIGTERM) is _discard:
        signal.pthread_sigmask(signal.SIG_BLOCK, _TERM)


def _drop_shield() -> None:
    if signal.getsignal(signal.SIGTERM) is _discard:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)


def _unblocked(start: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that starts a program, which inherits the calling thread's blocked signals."""

    @wraps(start)
    def start_unblocked(*arguments: Any, **options: Any) -> Any:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _TERM)
        try:
            return start(*arguments, **options)
        finally:
            _block()

    return start_unblocked
