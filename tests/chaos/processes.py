"""Kills and freezes of one process, and the loss of the broker's store."""

import json
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from schemas.errors import DamageError
from schemas.runtime.checksums import verify_directory
from tests.chaos.journal import Fault


def kill(target, rng, name):
    return Fault(name) if _signal(target, rng, name, psutil.Process.kill) else None


def freeze(target, rng, name):
    """Stop a process for good, so that its supervisor has to replace it."""
    return Fault(name) if _signal(target, rng, name, psutil.Process.suspend) else None


def hiccup(target, rng, name):
    """Stop a process for less than the supervisor's patience, and at times for more than a worker's."""
    if process := _signal(target, rng, name, psutil.Process.suspend):
        return Fault(f"{name} for {_thaw_soon(process, rng):.1f} s")
    return None


def lose_store(target, rng):
    if not (broker := _signal(target, rng, "nats", psutil.Process.suspend)):
        return None
    for store in target.launch.tmp.glob("*/jetstream"):
        shutil.rmtree(store, ignore_errors=True)
    with suppress(psutil.NoSuchProcess):
        broker.kill()
    return Fault("and the broker is killed")


def hiccup_in_a_write(target, rng):
    if not (stopped := _stop_in_a_write(target, rng, "weights")):
        return None
    rank, draft = stopped
    return Fault(f"a rank for {_thaw_soon(rank, rng):.1f} s, in {target.run_dir.relative(draft)}")


def tear_a_write(target, rng, folder, patience_s=60):
    """Kill or freeze a rank in the middle of a draft, and leave half of one of the draft's files."""
    if not (stopped := _stop_in_a_write(target, rng, folder, patience_s)):
        return None
    rank, draft = stopped
    with suppress(FileNotFoundError):
        own_files = [path for path in draft.iterdir() if path.is_file() and path.stat().st_nlink == 1]
        if largest := max(own_files, key=lambda path: path.stat().st_size, default=None):
            os.truncate(largest, largest.stat().st_size // 2)
    if is_killed := rng.random() < 0.7:
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    return Fault(f"a rank is {'killed' if is_killed else 'frozen'} in {target.run_dir.relative(draft)}")


def thaw_after(process, seconds):
    def thaw():
        with suppress(psutil.Error):
            process.resume()

    threading.Timer(seconds, thaw).start()


def _signal(target, rng, name, send):
    """Signal a process that is neither gone nor stopped, and return it. For the trainer that is one of its ranks."""
    rank = rng.randrange(target.config.trainer.ranks)
    process = target.rank(rank) if name == "trainer" else target.process(name)
    with suppress(psutil.Error):
        if process and process.status() != psutil.STATUS_STOPPED:
            send(process)
            return process
    return None


def _thaw_soon(process, rng):
    seconds = rng.uniform(0.2, 2.5)
    thaw_after(process, seconds)
    return seconds


def _stop_in_a_write(target, rng, folder, patience_s=60):
    """Have a rank stop in its next draft in `folder`, and check that the newest weights are whole all the same."""
    request = target.notes / f"stop-rank-{rng.randrange(target.config.trainer.ranks)}-in-{folder}"
    answer = target.notes / "stopped"
    answer.unlink(missing_ok=True)
    request.touch()
    target.within(patience_s, answer.exists)
    with suppress(FileNotFoundError):  # A rank has taken the request.
        request.unlink()
        return None
    if not target.within(60, answer.exists):
        return None
    stopped = json.loads(answer.read_text())
    rank = next((process for process in target.descendants() if process.pid == stopped["pid"]), None)
    with suppress(psutil.NoSuchProcess):
        if rank and target.within(60, lambda: rank.status() == psutil.STATUS_STOPPED):
            _assert_newest_weights_are_whole(target)
            return rank, Path(stopped["draft"])
    return None


def _assert_newest_weights_are_whole(target):
    newest = target.newest_weights()
    if newest and newest not in target.damaged:
        try:
            verify_directory(newest, "")
        except DamageError:
            if newest == target.newest_weights():  # Otherwise they were replaced, and deleted under the check.
                raise
