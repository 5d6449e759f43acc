"""What happens in vLLM's process before its API server starts."""

import subprocess
import sys

import pytest

SCRIPT = """
import multiprocessing, signal, sys
from producers.vllm.entry import keep_sigterm_blocked

if sys.argv[1] == "True":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
keep_sigterm_blocked()
with multiprocessing.get_context("spawn").Pool(1) as pool:
    masks = signal.pthread_sigmask(signal.SIG_BLOCK, []), pool.apply(signal.pthread_sigmask, (signal.SIG_BLOCK, []))
    pool.close()
    pool.join()
print(*(signal.SIGTERM in mask for mask in masks))
"""


@pytest.mark.parametrize("blocked", ["True", "False"])
def test_sigterm_stays_as_the_supervisor_set_it_in_the_server_and_in_the_processes_that_it_spawns(blocked):
    done = subprocess.run([sys.executable, "-c", SCRIPT, blocked], capture_output=True, text=True, timeout=120)

    assert done.stdout.split() == [blocked, blocked], done.stderr
