"""What the training thread hands to a background writer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from schemas.runtime.checksums import Checksums


@dataclass(frozen=True)
class Snapshot:
    """A copy of some of the trainer's state in host memory, and how to write it to a directory.

    Its functions run on another thread while training goes on. So they must not read the live model, nor use a
    process group that training uses.
    """

    write: Callable[[Path], object]
    """Writes this rank's files. Every rank calls it, once, with the same directory."""
    finish: Callable[[Path], object] | None = None
    """Called on rank 0 when every rank has written, for a file that describes the others."""
    checksums: Callable[[Path], Checksums] | None = None
    """Hashes the files that this rank wrote, once every rank has written. Without it the ranks share out all files."""
