"""Notes every `os.fsync` of each Python process that has this folder on its path, for `power_cut.py`.

Each is a line of `$CHAOS_NOTES/fsyncs`, written once the call has returned, with what the file held before the call.
"""

import fcntl
import json
import os
import stat

_FS_IOC_GETVERSION = 0x80087601


def identity(descriptor):
    """Name an open file, whatever it is renamed to. ext4 reuses an inode's number at once, but with a new generation."""
    try:
        generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8)).hex()
    except OSError:
        generation = ""
    found = os.fstat(descriptor)
    return f"{found.st_dev}-{found.st_ino}-{generation}"


def describe(descriptor):
    """The identity of an open file with its size, or of a directory with its names."""
    found = os.fstat(descriptor)
    if stat.S_ISDIR(found.st_mode):
        return [identity(descriptor), [entry.name for entry in os.scandir(descriptor)]]
    return [identity(descriptor), found.st_size]


def noting(sync, notes):
    def sync_and_note(file):
        description = describe(file if isinstance(file, int) else file.fileno())
        sync(file)
        with open(notes, "ab", buffering=0) as output:  # noqa: PTH123
            output.write(json.dumps(description).encode() + b"\n")

    return sync_and_note


if __name__ == "sitecustomize":
    os.fsync = noting(os.fsync, os.environ["CHAOS_NOTES"] + "/fsyncs")
    os.fdatasync = noting(os.fdatasync, os.environ["CHAOS_NOTES"] + "/fsyncs")
