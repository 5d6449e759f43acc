"""What the training thread hands to a background writer."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from schemas.runtime.checksums import Checksums


@dataclass(frozen=True)
class Snapshot:
    """A copy of weights or of a checkpoint in host memory, given as the functions that write the copy to a directory.

    The functions run on a background thread while training goes on. So they must not read the live model, nor use a
    process group that training uses.
    """

    write: Callable[[Path], object]
    """Writes this rank's files. Every rank calls it, once, with the same directory."""
    finish: Callable[[Path], object] | None = None
    """Called on rank 0 once every rank has written, to add a file such as an index of the ranks' files."""
    checksums: Callable[[Path], Checksums] | None = None
    """Returns the checksums of the files that this rank wrote, once every rank has written.

    `Exporter.snapshot` sets it. Leave it None, and the ranks divide the hashing of all files among themselves.
    """
