"""The files through which the processes of a live run inform each other, even while the bus is down."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from schemas.config.deployment import EngineRole
from schemas.runtime.files import write_atomically
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses

STALE_HEARTBEAT_S = 60
"""To those who only look at a run, a service whose heartbeat is older than this has gone."""


class EngineAddress(msgspec.Struct, frozen=True):
    name: str
    url: str
    role: EngineRole = "both"


class Addresses(msgspec.Struct, frozen=True, kw_only=True):
    """Where a launcher put things. Services started without a launcher work these out from the config."""

    url: str
    """The one URL for generation."""
    engines: list[EngineAddress]
    """Every engine, for admin calls."""
    teachers: list[str] = []
    """The URL of each of the teacher's replicas, or of the user's own server."""
    own_bus_url: str | None = None
    """The broker that the launcher started, which demands the run's credential."""


class HeartbeatRecord(msgspec.Struct, frozen=True, kw_only=True):
    """A heartbeat, which a service's event loop writes each second. The file's age tells whether it is frozen."""

    role: str
    pid: int
    waiting_for: str | None = None


class ProcessEntry(msgspec.Struct, frozen=True):
    """One running process, as `processes.json` lists it."""

    name: str
    role: str
    pid: int
    url: str | None
    node: str | None = None


class EngineProgress(msgspec.Struct, frozen=True):
    name: str
    label: str | None
    """The weights that it serves, or None while it serves nothing."""
    problem: str | None = None
    is_starting: bool = False
    """Whether it has not served yet, so that a `problem` need be no fault."""


class Progress(msgspec.Struct, frozen=True, kw_only=True):
    """The monitor's summary of the log."""

    step: int = 0
    max_steps: int
    seconds_left: float | None = None
    tokens_per_s: float | None = None
    metrics: dict[str, int | float | None] = {}
    """The last step's line of `metrics.jsonl`."""
    opened: int = 0
    pending: int = 0
    dropped: dict[str, int] = {}
    engines: list[EngineProgress] = []
    paused: bool = False
    evaluation: dict[str, int | float | None] = {}
    """The metrics of the last line of `eval.jsonl`."""
    last_truncation: tuple[int, float] | None = None
    """The latest step in which samples were cut at `packer.max_tokens`, and their share of its samples."""
    straggler_share: float = 0
    """The share of the latest steps' time for which the trainer was idle because a step waited for slow groups."""
    ended_because: str = ""
    """Why the run ends before `max_steps`, if it does."""
    warnings: list[str] = []
    """The latest damaged files, engines that gave a bad reply, and steps that could not train."""
    changed_settings: list[str] = []
    """A line for each change of `rollbus set` that the next step has, or that is still to come."""


def write_addresses(run_dir: RunDir, addresses: Addresses | None) -> None:
    """Write the launcher's addresses, or remove them if `addresses` is None."""
    path = run_dir.addresses
    if addresses is None:
        path.unlink(missing_ok=True)
    else:
        write_atomically(path, msgspec.json.encode(addresses))


def launcher_has_gone(run_dir: RunDir) -> bool:
    """Whether the run's last launcher is known to have ended, however it did.

    One on another host is never known to have: not every cluster file system shows a lock to other hosts.
    """
    try:
        with run_dir.lock("launcher").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return lock.read().endswith(f" on {os.uname().nodename}")
    except (FileNotFoundError, BlockingIOError):
        return False


def read_addresses(run_dir: RunDir) -> Addresses | None:
    """Read the launcher's addresses. Returns None without a launcher, even if a killed one left its file."""
    if launcher_has_gone(run_dir):
        return None
    try:
        return msgspec.json.decode(run_dir.addresses.read_bytes(), type=Addresses)
    except FileNotFoundError:
        return None


def config_in_use(run_dir: RunDir) -> Path:
    """The config as the run's launcher adopted it, whatever has become of `config.toml`. Without a launcher, that file."""
    forget_misses(run_dir.launched_config, below=run_dir.path)
    is_launched = run_dir.launched_config.exists() and not launcher_has_gone(run_dir)
    return run_dir.launched_config if is_launched else run_dir.config


def loop_note(run_dir: RunDir) -> Path:
    """The file that names the user's training loop, once that has read the settings of a step."""
    return run_dir.live / "loop-follows-settings"


def note_loop_follows_settings(run_dir: RunDir, loop: str) -> None:
    with suppress(OSError):  # `rollbus set` then refuses, and training goes on.
        write_atomically(loop_note(run_dir), os.fsencode(loop))


def loop_follows_settings(run_dir: RunDir, loop: str) -> bool:
    forget_misses(loop_note(run_dir), below=run_dir.path)
    try:
        return loop_note(run_dir).read_bytes() == os.fsencode(loop)
    except FileNotFoundError:
        return False


def write_processes(run_dir: RunDir, entries: Sequence[ProcessEntry]) -> None:
    with suppress(OSError):  # A full disk must not keep the supervisor from stopping things.
        write_atomically(run_dir.processes, msgspec.json.format(msgspec.json.encode(entries)), b"\n")


def read_processes(run_dir: RunDir) -> list[ProcessEntry]:
    try:
        return msgspec.json.decode(run_dir.processes.read_bytes(), type=list[ProcessEntry])
    except (FileNotFoundError, msgspec.DecodeError):
        return []


def write_heartbeat(run_dir: RunDir, name: str, heartbeat: HeartbeatRecord) -> None:
    write_atomically(run_dir.heartbeat(name), msgspec.json.encode(heartbeat))


def clear_heartbeat(run_dir: RunDir, name: str) -> None:
    with suppress(OSError):  # A disk that has turned read-only must not keep anything from stopping.
        run_dir.heartbeat(name).unlink()


def read_heartbeats(run_dir: RunDir) -> dict[str, tuple[HeartbeatRecord, float]]:
    """Read each process's last heartbeat and that file's modification time, by process name."""
    heartbeats = {}
    for path in sorted(run_dir.heartbeats.glob("[!.]*.json")):
        try:
            heartbeats[path.stem] = msgspec.json.decode(path.read_bytes(), type=HeartbeatRecord), path.stat().st_mtime
        except (OSError, msgspec.DecodeError):
            continue  # Its service has just ended or is replacing it on another node, or a power cut emptied it.
    return heartbeats


def write_progress(run_dir: RunDir, progress: Progress) -> None:
    write_atomically(run_dir.progress, msgspec.json.encode(progress))


def read_progress(run_dir: RunDir) -> Progress | None:
    forget_misses(run_dir.progress, below=run_dir.live)
    try:
        return msgspec.json.decode(run_dir.progress.read_bytes(), type=Progress)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
