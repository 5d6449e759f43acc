"""Telling whether a process failed because the run directory takes no more writes, which its log then cannot say."""

import tempfile

from schemas.errors import RunError
from schemas.runtime.files import write_failure
from schemas.runtime.run_dir import RunDir


def unwritable_failure(run_dir: RunDir) -> RunError | None:
    """Try a small write, and return the error that ends the run if the disk is full or read-only."""
    try:
        with tempfile.TemporaryFile(dir=run_dir.path, prefix=".") as file:
            file.write(bytes(16 << 10))
    except OSError as error:
        return write_failure(error, run_dir.path)
    return None
