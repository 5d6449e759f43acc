"""Config of the supervisor."""

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from schemas.config.section import Section


class SupervisorConfig(Section):
    startup_timeout_s: PositiveFloat = 1800
    """How long a process may take from its start until it is ready."""
    silence_timeout_s: PositiveFloat = 30
    """Kill and restart a process that has written no heartbeat, or answered no health check, for this long. A process that is computing, or waiting for a CPU core or a disk, gets ten times as long."""
    collective_timeout_s: PositiveFloat = 1800
    """The timeout of the trainer's `torch.distributed` collectives, after which all ranks restart. Set it above the time that the slowest rank takes to load the model, or to write a checkpoint."""
    hang_timeout_s: PositiveFloat | None = None
    """Restart a trainer that has [made no progress](training.md#a-trainer-that-hangs) for this long. Set it above one micro-batch's forward and backward pass, and above a rank's longest wait for another rank or for the disk. Unset: `collective_timeout_s`."""
    max_restarts: NonNegativeInt = 8
    """End the run when one process needs more restarts than this within `restart_window_s`."""
    restart_window_s: PositiveFloat = 1800
    """A restart stops counting towards `max_restarts` once this much time has passed and the run has also trained a later step."""
    checkpoint_timeout_s: NonNegativeFloat = 110
    """How long SIGTERM, Ctrl-C and `rollbus checkpoint` wait for the current step to finish and its checkpoint to be written. The default fits a preemption notice of two minutes. With 0, a signal stops the run without a checkpoint."""
    stop_timeout_s: PositiveFloat = 15
    """How long a process gets to exit, after the run has finished or after SIGTERM, before it is killed."""
