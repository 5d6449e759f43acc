"""SIGTERM, as a scheduler sends it to a job that it preempts."""

import signal

from tests.chaos.journal import Fault


def terminate(target, rng):
    target.descendants()
    target.launch.process.terminate()
    assert target.launch.wait() == 128 + signal.SIGTERM, target.launch.output
    assert "Traceback" not in target.launch.output, target.launch.output
    return Fault(f"at step {target.furthest_step()}")
