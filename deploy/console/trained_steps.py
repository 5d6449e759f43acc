"""How far the trainer has got, and how much of that is saved. Neither needs the broker or the monitor."""

import os
from collections.abc import Iterator

from bus.recording.reader import Recording
from consumers.trainer.client.metrics_file import last_step
from deploy.console.wording import step_range
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses


def last_trained_step(run_dir: RunDir) -> int:
    """The step of the last whole line of `metrics.jsonl`, or 0. A trainer that starts cuts the file back to its checkpoint."""
    forget_misses(run_dir.metrics, below=run_dir.path)
    return last_step(run_dir.metrics)


def metrics_version(run_dir: RunDir) -> tuple[int, int] | None:
    """A value that changes whenever a trainer writes to `metrics.jsonl`."""
    forget_misses(run_dir.metrics, below=run_dir.path)
    try:
        with run_dir.metrics.open("rb") as file:  # Opening makes NFS ask its server.
            stat = os.fstat(file.fileno())
    except FileNotFoundError:
        return None
    return stat.st_mtime_ns, stat.st_size


def saved_lines(run_dir: RunDir) -> Iterator[str]:
    """Say what a stopped run has saved, and which of its steps are lost."""
    saved, trained = Recording(run_dir).checkpoint_step(), last_trained_step(run_dir)
    if saved:
        yield f"saved through step {saved}: {run_dir.checkpoint(saved)}"
    if trained > saved:
        yield f"lost: the training of {step_range(saved + 1, trained)}, which a resume repeats on the recorded rollouts"
    elif not saved:
        yield "no step was trained, so there is no checkpoint"
