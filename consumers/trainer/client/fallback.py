"""What a run does when its checkpoint is damaged."""

from schemas.errors import DamageError, RunError
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


def plan_fallback(damage: DamageError, step: int, run_dir: RunDir, mode: RunMode, every: int) -> str:
    """Tell the user where the run goes on without the checkpoint of `step`. Raises `RunError` if it should not.

    Going back to step 0 is cheap only from the first regular checkpoint, which comes after `every` steps.
    """
    problem = f"the checkpoint of step {step} cannot be used: {damage}"
    if mode.replay:
        raise RunError(f"{problem}. Replay from an earlier step, into another --out")
    if earlier := [number for number in run_dir.saved_checkpoints() if number < step]:
        return f"{problem}; the run goes on from the checkpoint of step {earlier[-1]}"
    if step <= every:
        return f"{problem}; the run goes on from step 0"
    raise RunError(
        f"{problem}. No earlier checkpoint is on the disk, and nothing has been changed. Put back a good copy of "
        f"{run_dir.checkpoint(step)} and resume, or start again with another --out"
    )
