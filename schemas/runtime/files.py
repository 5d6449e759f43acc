"""Writing files so that a crash leaves the old one or the new one."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from schemas.errors import RunError


def write_atomically(path: Path, *parts: bytes | memoryview) -> None:
    """Replace `path`, so that readers see the old file or the whole new one. Surviving a power cut also takes `sync`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        with draft.open("wb", buffering=128 << 10) as file:
            file.writelines(parts)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        error.filename = error.filename or str(path)  # A failed write names no file.
        raise


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path`, so that even a power cut leaves the old file or the whole new one. The same file is left alone."""
    with suppress(FileNotFoundError):
        if path.read_bytes() == data:
            sync(path, path.parent)
            return
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(data)
        sync(draft)
        draft.replace(path)
    except OSError as error:
        draft.unlink(missing_ok=True)
        error.filename = error.filename or str(path)  # A failed write names no file.
        raise
    sync(path.parent)


def move_into_place(draft: Path, final: Path) -> None:
    """Make the finished directory `draft` appear as `final`, in place of any leftover of that name."""
    shutil.rmtree(final, ignore_errors=True)
    draft.rename(final)


def copy_durably(source: Path, final: Path) -> None:
    """Make `final` a copy of a directory whose files never change. Whenever a crash comes, `final` is whole or absent.

    The files are hard links where the file system has them, so the copy takes no room while `source` exists.
    """
    draft, old = final.with_name(f".new-{final.name}"), final.with_name(f".old-{final.name}")
    for leftover in draft, old:
        shutil.rmtree(leftover, ignore_errors=True)
    shutil.copytree(source, draft, copy_function=link_or_copy)
    sync(*draft.rglob("*"), draft)
    if final.exists():
        final.rename(old)
    draft.rename(final)
    sync(final.parent, final.parent.parent)
    shutil.rmtree(old, ignore_errors=True)


def link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def sync(*paths: Path) -> None:
    """Flush files, or the entries of directories, to the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_failure(error: BaseException, path: Path | None = None) -> RunError | None:
    """Return a one-line error if `error` says that a disk is full or read-only. `path` is what was being written."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
        return RunError(f"cannot write to {path or error.filename or 'a file'}: {error.strerror}")
    return None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full or failing disk in one line."""
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write to {path}: {error.strerror or error}") from None
