"""Config of the supervisor."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from schemas.config.section import Section


class SupervisorConfig(Section):
    startup_timeout_s: PositiveFloat = 1800
    """How long a process may take to become ready."""
    silence_timeout_s: PositiveFloat = 30
    """Kill and replace a process whose heartbeat or health check has been silent this long. One that is computing, or waiting for a core or a disk, gets ten times as long."""
    collective_timeout_s: PositiveFloat = 1800
    """How long a trainer rank waits for the others in a collective, before it fails and all ranks restart. It must cover the slowest rank's loading of the model and writing of a checkpoint."""
    hang_timeout_s: PositiveFloat | None = None
    """Restart a trainer whose training thread has [made no progress](training.md#a-trainer-that-hangs) for this long. It must cover one micro-batch's passes, and a rank's longest wait for another rank or for the disk. Unset: `collective_timeout_s`."""
    max_restarts: NonNegativeInt = 8
    """End the run when one process needs more restarts than this within `restart_window_s`."""
    restart_window_s: PositiveFloat = 1800
    """How long a restart counts against `max_restarts`. It goes on counting until the run has trained a later step."""
    checkpoint_timeout_s: NonNegativeFloat = 110
    """How long SIGTERM, Ctrl-C and `rollbus checkpoint` wait for the present step and its checkpoint. The default fits a notice of two minutes. At 0 a signal stops the run with no checkpoint."""
    stop_timeout_s: PositiveFloat = 15
    """How long a process may take to exit, when the run has finished or after SIGTERM."""
