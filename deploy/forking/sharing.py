"""Giving a fork its parent's files. They are hard links: the fork never writes to one, and the parent only adds to them."""

import os
from contextlib import suppress
from pathlib import Path

from bus.recording.evaluations import read_summaries, write_summaries
from schemas.payload import GROUPS_PER_BUCKET, bucket_groups
from schemas.runtime.files import link_or_copy, sync
from schemas.runtime.run_dir import RunDir


def why_no_links(file: Path, fork: RunDir) -> str | None:
    """Try a hard link to one of the parent's files, and return the reason if it cannot be made."""
    trial = fork.path / ".link"
    try:
        os.link(file, trial)
    except OSError as error:
        return error.strerror
    trial.unlink()
    return None


def share_directory(source: Path, target: Path) -> None:
    """Link every file of `source` into `target`. A file that a live parent deletes meanwhile is left out.

    The directories are the fork's own, so that it can delete from them even if the parent is read-only.
    """
    for folder, _, names in os.walk(source, onerror=_raise_unless_deleted):
        copy = target / Path(folder).relative_to(source)
        copy.mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):
                link_or_copy(Path(folder, name), copy / name)


def share_payloads(parent: RunDir, fork: RunDir, *, opened: int, most_groups_per_step: int) -> None:
    """Share every bucket that may hold one of the first `opened` groups."""
    if not opened:
        return
    last_bucket = (opened + bucket_groups(most_groups_per_step)) // GROUPS_PER_BUCKET
    for bucket in (parent.payloads / "groups").glob("[0-9]*"):
        if bucket.name.isdecimal() and int(bucket.name) <= last_bucket:
            share_directory(bucket, fork.inside(parent.relative(bucket)))


def share_evaluations(parent: RunDir, fork: RunDir, step: int) -> None:
    """Share the evaluations through `step`."""
    summaries = [summary for summary in read_summaries(parent) if summary.step <= step]
    for summary in summaries:
        share_directory(parent.evaluation(summary.step), fork.evaluation(summary.step))
    write_summaries(fork, summaries)


def sync_directory(directory: Path) -> None:
    """Flush everything under `directory`, also what a live parent has not synced yet."""
    for folder, _, names in os.walk(directory):
        sync(*(Path(folder, name) for name in names), Path(folder))


def _raise_unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
