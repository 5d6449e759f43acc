"""Finding and naming the runs that `rollbus view` was given."""

from collections.abc import Sequence
from pathlib import Path

from deploy.inspection.run_names import short_names
from schemas.errors import RunError
from schemas.runtime.run_dir import RunDir

MAX_RUNS = 64


def find_runs(directories: Sequence[Path]) -> dict[str, RunDir]:
    """Name each run. A directory that is no run stands for the runs directly inside it. Raises `RunError`."""
    paths = list(dict.fromkeys(path.resolve() for directory in directories for path in _runs_in(directory)))
    if len(paths) > MAX_RUNS:
        raise RunError(f"these are {len(paths)} runs, and at most {MAX_RUNS} can be viewed at once")
    return dict(zip(short_names(paths), map(RunDir, paths), strict=True))


def _runs_in(directory: Path) -> list[Path]:
    try:
        if not directory.is_dir():
            raise RunError(f"{directory} is not a directory" if directory.exists() else f"{directory} does not exist")
        if _is_a_run(directory):
            return [directory]
        inside = sorted(path for path in directory.iterdir() if _is_a_run(path))
    except OSError as error:
        raise RunError(f"cannot read {error.filename}: {error.strerror}") from None
    if not inside:
        raise RunError(f"{directory} holds no run; give the directory that was the run's --out")
    return inside


def _is_a_run(path: Path) -> bool:
    run_dir = RunDir(path)
    return run_dir.holds_a_run or run_dir.recording.exists() or run_dir.evaluations.exists()
