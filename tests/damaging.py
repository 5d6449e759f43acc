"""Ways to damage a file."""

import os


def flip(path, offset=None, *, keep_time=False):
    """Change one bit, by default in the middle. With `keep_time` it is as a disk would do it, and not a writer."""
    before = path.stat()
    offset = before.st_size // 2 if offset is None else offset
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if keep_time else 10**9)))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)
