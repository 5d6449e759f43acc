"""Whether a run has finished already, and with which weights."""

from pathlib import Path

from bus.recording.reader import Recording
from schemas.errors import RunError
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


def final_weights(run_dir: RunDir, mode: RunMode) -> Path | None:
    """Return the weights of a run that has finished already, or None. Raises `RunError` if it is past its last step."""
    ledger, last = Recording(run_dir).control(), mode.last_step
    if ledger.finished_step < last and ledger.wanted and ledger.wanted.step > last:
        raise RunError(f"the run has published step {ledger.wanted.step} already, so max_steps must be at least that")
    if ledger.finished_step < last or ledger.wanted is None or ledger.wanted.path is None:
        return None
    weights = run_dir.inside(ledger.wanted.path)
    return weights if weights.is_dir() else None
