"""Whether a run has finished already, and whether its final weights are still whole."""

from dataclasses import dataclass
from pathlib import Path

from bus.recording.reader import Recording
from schemas.errors import DamageError, RunError
from schemas.runtime.checksums import verify_directory
from schemas.runtime.files import sync, writing
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


@dataclass(frozen=True)
class FinalWeights:
    step: int
    path: Path
    damage: str | None
    """What is wrong with them. The run then has to start once more, to export them from its checkpoint."""


def final_weights(run_dir: RunDir, mode: RunMode, *, goes_back_to: int | None = None) -> FinalWeights | None:
    """Find and verify the weights of a run that has finished already, or return None. It changes no file.

    Raises `RunError` if the run is past its last step, if they are damaged and cannot be exported again, or if the run
    is a replay, which nothing would make go on. `goes_back_to` is the step that a resume with changes will begin from.
    """
    ledger = Recording(run_dir).control()
    last = mode.steered_last_step(ledger.settings)
    reached = ledger.wanted.step if ledger.wanted else 0
    if goes_back_to is not None:
        reached = min(reached, goes_back_to)
    if ledger.finished_step < last < reached:
        raise RunError(f"the run has published step {reached} already, so max_steps must be at least that")
    if ledger.finished_step < last or ledger.wanted is None or ledger.wanted.path is None:
        return None
    path = run_dir.inside(ledger.wanted.path)
    try:
        if not verify_directory(path, ledger.wanted.checksum):
            _require_no_empty_file(path)
    except DamageError as damage:
        if not run_dir.saved_checkpoints():
            raise RunError(
                f"the run has finished, but its final weights cannot be used: {damage}. {run_dir.checkpoints} has no "
                "checkpoint to export them from again"
            ) from None
        return FinalWeights(ledger.wanted.step, path, str(damage))
    except OSError as error:
        raise RunError(f"cannot read the final weights {path}: {error}") from None
    if mode.replay:
        raise RunError(
            f"{run_dir.path} holds a replay, which has ended at step {last} and cannot go on, since it samples nothing. "
            f"To go on from a step, fork the run that was replayed: `rollbus fork DIR --step {last} --out NEW`. "
            f"The replay's final weights are {path}"
        )
    return FinalWeights(ledger.wanted.step, path, None)


def set_aside(weights: FinalWeights) -> str:
    """Move damaged weights out of the way, so that the run exports them again, and return what to tell the user.

    They are not deleted, since the user may have edited them on purpose.
    """
    notice = f"warning: the final weights are exported again from the checkpoint: {weights.damage}"
    if not weights.path.exists():
        return notice
    aside = weights.path.with_name(f"damaged-{weights.path.name}")
    with writing(aside):
        weights.path.rename(aside)
        sync(aside.parent)
    return f"{notice}. What was left of them is in {aside}"


def _require_no_empty_file(directory: Path) -> None:
    """Look for what a power cut leaves of weights from before they were synced and had checksums."""
    for path in [*directory.rglob("*.json"), *directory.rglob("*.safetensors")]:
        if path.stat().st_size == 0:
            raise DamageError(f"{path} is empty")
