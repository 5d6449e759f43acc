"""Whether a run has the checkpoint from which it goes on.

A fork between two checkpoints begins without it, and a fork or a resume with changes may find it damaged.
"""

from bus.recording.reader import Recording
from schemas.errors import RunError
from schemas.events import Rewound


def steps_to_catch_up(recording: Recording) -> range:
    """The steps between the last checkpoint and the last rewind. They were trained with settings other than the run's."""
    begins = max((mark.step for mark in recording.index.marks(Rewound.topic)), default=0)
    return range(recording.checkpoint_step() + 1, begins + 1)


def require_caught_up(recording: Recording) -> None:
    """Raise `RunError` if a trainer would have to train such steps again, which it would do with the wrong settings."""
    if steps := steps_to_catch_up(recording):
        # The message names no config file, since this refusal makes the launcher restore the earlier config.
        raise RunError(
            f"the run goes on from step {steps[-1]} with changes, and has no checkpoint of that step. Start it again by "
            "`rollbus run` or `submit`, with the same changes; it then first trains up to that step as it was recorded"
        )
