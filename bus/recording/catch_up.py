"""Whether a run has the checkpoint from which it goes on. A fork at a step between two checkpoints begins without it."""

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
        run_dir = recording.run_dir
        raise RunError(
            f"the run goes on from step {steps[-1]} with changes, and has no checkpoint of that step. `rollbus run "
            f"{run_dir.config} --out {run_dir.path}`, or `submit`, first trains up to it with the recorded settings"
        )
