"""Putting a run's settings back when a resume is refused after they were written.

Some refusals need the loaded model, the engines or the scheduler, and so come only after `adopt`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from deploy.console.display import say
from deploy.console.trained_steps import last_trained_step, metrics_version
from deploy.startup.prepare import LauncherLock
from deploy.supervision.failures import exit_code
from schemas.errors import EXIT_REFUSED, RollbusError
from schemas.runtime.files import write_atomically, write_durably
from schemas.runtime.run_dir import RunDir

Files = dict[str, bytes]
"""The contents of the files that a resume may write, by name."""


@contextmanager
def restoring_if_refused(run_dir: RunDir, lock: LauncherLock, *, submitted: bool = False) -> Iterator[None]:
    """Restore the settings if the block refuses a resume that has trained no step.

    A job that was `submitted` goes back to what `leave_for_job` noted.
    """
    noted = _take_submits_note(run_dir) if submitted else None
    before = noted or read_settings_files(run_dir)
    metrics, checkpoint = metrics_version(run_dir), max(run_dir.saved_checkpoints(), default=0)
    try:
        yield
    except RollbusError as error:
        with suppress(OSError):
            has_trained = metrics_version(run_dir) != metrics and last_trained_step(run_dir) > checkpoint
            if lock.is_held and exit_code(error) == EXIT_REFUSED and not has_trained:
                restore(run_dir, before)
        raise


def read_settings_files(run_dir: RunDir) -> Files:
    """Read the files. A run that has not begun has none to go back to."""
    return {path.name: path.read_bytes() for path in _existing(run_dir)} if run_dir.recording.exists() else {}


def restore(run_dir: RunDir, before: Files) -> None:
    if not before or read_settings_files(run_dir) == before:
        return
    for name, data in before.items():
        write_durably(run_dir.inside(name), data)
    for path in _existing(run_dir):
        if path.name not in before:
            path.unlink()
    say(f"{run_dir.config} is as it was before this resume")


def leave_for_job(run_dir: RunDir, before: Files) -> None:
    """Note what `submit` has replaced, for the job that it queues."""
    write_atomically(run_dir.before_submit, msgspec.msgpack.encode(before))


def _take_submits_note(run_dir: RunDir) -> Files | None:
    with suppress(FileNotFoundError, msgspec.DecodeError):
        data = run_dir.before_submit.read_bytes()
        run_dir.before_submit.unlink()  # A later attempt of the job may follow one that has trained.
        return msgspec.msgpack.decode(data, type=Files)
    return None


def _existing(run_dir: RunDir) -> list[Path]:
    kept = map(run_dir.config_until, run_dir.steps_with_kept_configs())
    paths = [run_dir.config, run_dir.identity, run_dir.task_digests, run_dir.job_script, *kept]
    return [path for path in paths if path.exists()]
