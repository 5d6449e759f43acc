"""The state of a run, read from its directory."""

import msgspec

from schemas.errors import RunError
from schemas.runtime.live import (
    HeartbeatRecord,
    ProcessEntry,
    Progress,
    launcher_has_gone,
    read_addresses,
    read_heartbeats,
    read_processes,
    read_progress,
)
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import file_system_time

_STALE_HEARTBEAT_S = 60


class Status(msgspec.Struct, frozen=True, kw_only=True):
    running: bool
    url: str | None
    progress: Progress | None
    processes: list[ProcessEntry]
    waiting: dict[str, str]
    """By process name, what it waits for."""
    teachers: list[str] = []
    """The URLs at which workers ask the teacher."""


def read_status(run_dir: RunDir) -> Status:
    """Read a run's state. Services that were started by hand are found through their heartbeats."""
    if not run_dir.config.exists() and not run_dir.live.exists():
        raise RunError(f"{run_dir.path} is not a run directory")
    processes = [] if launcher_has_gone(run_dir) else read_processes(run_dir)
    addresses = read_addresses(run_dir)
    beating = _beating(run_dir)
    listed = {entry.pid for entry in processes}
    processes += [
        ProcessEntry(name, beat.role, beat.pid, None) for name, beat in beating.items() if beat.pid not in listed
    ]
    return Status(
        running=bool(processes),
        url=(addresses.url or None) if addresses else None,
        progress=read_progress(run_dir),
        processes=processes,
        waiting=_waits(beating),
        teachers=addresses.teachers if addresses else [],
    )


def read_waiting(run_dir: RunDir) -> dict[str, str]:
    return _waits(_beating(run_dir))


def _waits(beating: dict[str, HeartbeatRecord]) -> dict[str, str]:
    return {name: beat.waiting_for for name, beat in beating.items() if beat.waiting_for}


def _beating(run_dir: RunDir) -> dict[str, HeartbeatRecord]:
    if not (heartbeats := read_heartbeats(run_dir)):
        return {}
    oldest = file_system_time(run_dir.live) - _STALE_HEARTBEAT_S
    return {name: beat for name, (beat, written) in heartbeats.items() if written > oldest}
