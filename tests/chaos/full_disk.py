"""A full disk: the run directory is on a small tmpfs of the test's own, which the test fills. Mounting it needs root."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

from tests.chaos.journal import Fault


@contextmanager
def on_a_small_disk(out):
    """Make `out` a link to a directory on a new tmpfs. Afterwards `out` is an ordinary directory with the same files."""
    disk = out.with_name("disk")
    disk.mkdir()
    mounting = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "chaos", disk], capture_output=True, text=True)
    assert mounting.returncode == 0, f"run this as root, or with `unshare --map-root-user --mount`: {mounting.stderr}"
    try:
        (disk / "run").mkdir()
        out.symlink_to(disk / "run")
        yield
    finally:
        try:
            out.unlink()
            shutil.copytree(disk / "run", out, symlinks=True)
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(target, rng, is_starting):
    """Fill the disk until the run has stopped, and then make room.

    In a run that is training some room may be left at first, so that a checkpoint or the weights are the
    first thing that does not fit.
    """
    filler = target.run_dir.path.with_name("filler")
    room = 0 if is_starting else rng.choice([0, 100 << 10, 600 << 10])

    def fill(leave):
        with filler.open("ab") as file, suppress(OSError):  # The run may have been quicker, or there is nothing to add.
            os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(filler).free - leave)

    target.descendants()
    target.within(3 if room else 0, lambda: fill(room))
    target.within(120, lambda: fill(0))
    filler.unlink(missing_ok=True)
    output = target.launch.output
    assert not target.is_running, f"the run has not stopped on a full disk:\n{output}"
    assert "Traceback" not in output, output
    assert "No space left on device" in output, output
    return Fault(f"{room >> 10} KiB left; {output.splitlines()[-1]}")
