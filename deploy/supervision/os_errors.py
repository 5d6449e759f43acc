"""Reporting a command's trouble with the file system in one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from schemas.errors import RunError
from schemas.runtime.files import write_failure


@contextmanager
def explaining_os_errors(doing: str = "set up the run") -> Iterator[None]:
    """Turn an `OSError`, such as a full or read-only directory, into a `RunError`, which needs no traceback."""
    try:
        yield
    except OSError as error:
        raise write_failure(error) or RunError(f"cannot {doing}: {error}") from None
