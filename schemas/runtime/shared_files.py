"""Reading a file system that other nodes write to, whose caches and clock may lag behind."""

import os
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path


def forget_misses(path: Path, *, below: Path) -> None:
    """Make the next lookup of `path` see what other nodes have created under the directory `below`.

    An NFS client remembers that a name was missing until it next checks the directory, which can take a minute.
    Opening a directory makes it check at once.
    """
    with suppress(OSError):
        for parent in reversed(path.relative_to(below).parents):
            os.close(os.open(below / parent, os.O_RDONLY | os.O_DIRECTORY))


def forget_contents(path: Path) -> None:
    """Make the next read of `path` come from the file server, and not from this node's page cache.

    An NFS client tells by a file's size and time stamp that it has changed. A write into the middle of the file can
    leave both as they were, if it comes within the same tick of the server's clock as the write before.
    """
    with suppress(OSError), path.open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):  # macOS has none.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def file_system_time(directory: Path) -> float:
    """The present time by the clock that stamps the files in `directory`, which on NFS is the server's."""
    return time.time() + _clock_offset_s(directory)


@cache
def _clock_offset_s(directory: Path) -> float:
    try:
        with tempfile.TemporaryFile(dir=directory, prefix=".") as file:
            return os.fstat(file.fileno()).st_mtime - time.time()
    except OSError:  # Somebody else's run. Our own clock has to do.
        return 0
