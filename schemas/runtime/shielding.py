"""Outliving the SIGTERM that a scheduler sends to every process of a job.

A supervisor starts a shielded process with SIGTERM blocked, and whatever that process starts inherits the block. Its
parent must still be able to end it, because torchrun ends the other ranks with SIGTERM when one has failed.
"""

import os
import signal
import threading


def obey_parents_sigterm() -> None:
    """If SIGTERM is blocked, exit on one that comes from the parent process, and discard any other."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, []):
        return
    threading.Thread(target=_exit_when_told, name="rollbus-sigterm", daemon=True).start()
    # `multiprocessing` ends its workers with SIGTERM, and a fork has no copy of that thread.
    os.register_at_fork(after_in_child=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM]))


def _exit_when_told() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(128 + signal.SIGTERM)
