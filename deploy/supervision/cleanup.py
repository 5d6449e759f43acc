"""Removing what a launcher leaves on disk, however it ends."""

import fcntl
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from schemas.errors import RunError
from schemas.runtime.run_dir import RunDir

_TIMEOUT_S = 60


@dataclass(frozen=True)
class Cleanup:
    scratch: Path
    """A private directory on this node's own disk."""
    lifeline: int
    """A descriptor for each subreaper to hold. The cleanup begins when the last holder has gone."""


@contextmanager
def cleanup_after_exit(run_dir: RunDir, *, node: str, parent: Path, leftovers: Sequence[Path]) -> Iterator[Cleanup]:
    """Remove a new directory in `parent`, and `leftovers`, once this process and everything that it started have gone."""
    with _lock(run_dir, node) as lock:
        prefix = f"rollbus-{run_dir.namespace}-{node}."
        for abandoned in parent.glob(f"{prefix}*"):  # Its cleanup process was killed too.
            shutil.rmtree(abandoned, ignore_errors=True)
        scratch = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        process = subprocess.Popen(
            [
                "/bin/sh",
                "-c",
                'trap "" HUP INT TERM; read -r _; rm -rf -- "$@"',
                "rollbus-cleanup",
                scratch,
                *leftovers,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
    assert process.stdin
    try:
        yield Cleanup(scratch, process.stdin.fileno())
    finally:
        process.stdin.close()
        with suppress(subprocess.TimeoutExpired):  # A process that will not die has been reported already.
            process.wait(_TIMEOUT_S)


def wait_for_earlier_processes(run_dir: RunDir, *, node: str) -> None:
    """Wait until the processes of a killed launcher have gone, and with them their ports and locks."""
    if _lock_file(run_dir, node).exists():
        _lock(run_dir, node).close()


def _lock_file(run_dir: RunDir, node: str) -> Path:
    # The name stays as released, so that a launcher also waits for the processes of an earlier version.
    return run_dir.lock(f"janitor-{node}")


def _lock(run_dir: RunDir, node: str) -> IO[str]:
    path = _lock_file(run_dir, node)
    lock = path.open("a")
    deadline = time.monotonic() + _TIMEOUT_S
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        time.sleep(0.05)
    lock.close()
    raise RunError(
        f"waited {_TIMEOUT_S} s for an earlier launcher's processes in {run_dir.path} to end; "
        f"if {node} has crashed since, its lock may be left over: delete {path}"
    )
