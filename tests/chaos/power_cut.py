"""A power cut: every process dies at once, the broker's store is lost, and so may be whatever was never synced.

What was synced is known from the calls of `fsync` that `site/sitecustomize.py` has noted. A file keeps as many bytes as
it had at its last sync, and a directory keeps the names that it had at its last sync. Renames are never undone.
"""

import json
import os
import shutil
from collections import Counter
from contextlib import suppress

import psutil

from bus.recording.segments import Segments, segment_and_offset
from tests.chaos.flips import recording_tail
from tests.chaos.journal import Fault
from tests.chaos.site.sitecustomize import describe
from tests.deploy.launching import alive
from tests.waiting import wait_until

PAGE_BYTES = 4096
FATES = ["kept", "lost", "cut", "zeroed", "holed"]


def cut_power(target, rng, spares_a_record=False):
    """A run that has just stopped is struck too: what it wrote last is not on the disk yet.

    With `spares_a_record`, the kernel has by chance written the first record after the checkpoint's, for a flip to strike.
    """
    if was_running := target.is_running:
        _kill_everything(target)
    step = target.furthest_step()
    for scratch in target.launch.tmp.glob("rollbus-*"):
        shutil.rmtree(scratch, ignore_errors=True)
    written_back = {}
    if spares_a_record and (tail := recording_tail(target.run_dir)):
        segment, offset = segment_and_offset(tail[0].end)
        written_back[Segments(target.run_dir).path(segment)] = offset
    fates = lose_unsynced(target.run_dir.path, target.notes / "fsyncs", rng, written_back)
    target.damaged |= {path.parent for path in fates if path.is_relative_to(target.run_dir.weights)}
    recording = [f"{path.name} {fate}" for path, fate in fates.items() if path.parent == target.run_dir.recording]
    when = "at" if was_running else "after the stop at"
    return Fault(f"{when} step {step}; unsynced files: {dict(Counter(fates.values()))}, of the recording {recording}")


def lose_unsynced(directory, fsyncs, rng, written_back=None):
    """Draw a fate for each file that has unsynced bytes, and return the fates. What is left then counts as synced.

    `written_back` says how many bytes of some files have reached the disk without a sync.
    """
    synced = dict(map(json.loads, fsyncs.read_text().splitlines())) if fsyncs.exists() else {}
    for path, size in (written_back or {}).items():
        identity, _ = _describe(path)
        synced[identity] = max(size, synced.get(identity, 0))
    fates, seen = {}, set()
    for path in sorted(path for path in directory.rglob("*") if path.is_file()):
        identity, size = _describe(path)
        if size > synced.get(identity, 0) and identity not in seen:
            seen.add(identity)  # It may have several names.
            fates[path] = rng.choice(FATES)
            has_its_name = identity in synced or path.name in synced.get(_describe(path.parent)[0], [])
            if fates[path] == "lost" and not has_its_name:
                path.unlink()
            else:
                _damage(path, synced.get(identity, 0), size, fates[path], rng)
    fsyncs.write_text("".join(json.dumps(_describe(path)) + "\n" for path in [directory, *directory.rglob("*")]))
    return fates


def _damage(path, start, end, fate, rng):
    """Let `fate` befall the bytes from `start` to `end`."""
    with path.open("r+b") as file:
        if fate == "lost":
            file.truncate(start)
        elif fate == "cut":
            file.truncate(rng.randrange(start, end))
        elif fate == "zeroed":
            file.write(bytes(end - file.seek(start)))
        elif fate == "holed":
            pages = range(start // PAGE_BYTES * PAGE_BYTES, end, PAGE_BYTES)
            for page in rng.sample(pages, rng.randint(1, -(-len(pages) // 3))):
                file.write(bytes(min(page + PAGE_BYTES, end) - file.seek(max(page, start))))


def _describe(path):
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return describe(descriptor)
    finally:
        os.close(descriptor)


def _kill_everything(target):
    """Stop every process before killing any, so that none can react to another's death."""
    stopped, found = set(), [psutil.Process(target.launch.process.pid)]
    while found:
        for process in found:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        stopped.update(found)
        found = [process for process in target.descendants() if process not in stopped]
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    target.launch.wait()
    wait_until(lambda: not any(map(alive, stopped)), what="the killed processes to end")
