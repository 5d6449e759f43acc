"""The state of a run, read from its directory."""

from pathlib import Path

import msgspec

from deploy.console.reward_trend import read_recent_rewards
from deploy.console.waits import START_PATIENCE_S, is_still_loading, patience_after
from schemas.errors import RunError
from schemas.runtime.live import (
    STALE_HEARTBEAT_S,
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


class Status(msgspec.Struct, frozen=True, kw_only=True):
    running: bool
    url: str | None
    progress: Progress | None
    processes: list[ProcessEntry]
    waiting: dict[str, str]
    """By process name, what it waits for."""
    teachers: list[str] = []
    """The URLs at which workers ask the teacher."""
    starting: bool = False
    """Whether a launcher has started the run, which has not trained a step since, or whose engines all load."""
    quiet_s: float | None = None
    """The time since the last step or the launch, whichever is later. None if there has been neither."""
    stalled: bool = False
    """Whether that is longer than expected, or unknown, so that the waits are worth showing."""
    recent_rewards: list[float] = []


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
    progress = read_progress(run_dir)
    starting, quiet_s = _stage(run_dir, processes, progress) if processes else (False, None)
    return Status(
        running=bool(processes),
        url=(addresses.url or None) if addresses else None,
        progress=progress,
        processes=processes,
        waiting=_waits(beating),
        teachers=addresses.teachers if addresses else [],
        starting=starting,
        quiet_s=quiet_s,
        stalled=bool(processes) and _is_stalled(progress, quiet_s, starting=starting),
        recent_rewards=read_recent_rewards(run_dir),
    )


def _stage(run_dir: RunDir, processes: list[ProcessEntry], progress: Progress | None) -> tuple[bool, float | None]:
    """Find `Status.starting` and `Status.quiet_s`, from the ages of the files that a launch and a step write."""
    launched_s, stepped_s = _age_s(run_dir, run_dir.launched_config), _age_s(run_dir, run_dir.metrics)
    if launched_s is None or not any(entry.role == "trainer" for entry in processes):
        return False, stepped_s
    if stepped_s is None or launched_s < stepped_s:
        return True, launched_s
    # A trainer that resumes touches `metrics.jsonl`, perhaps while the engines still load.
    engines = progress.engines if progress else []
    return bool(engines) and all(map(is_still_loading, engines)), stepped_s


def _age_s(run_dir: RunDir, path: Path) -> float | None:
    try:
        return max(file_system_time(run_dir.live) - path.stat().st_mtime, 0)
    except OSError:
        return None


def _is_stalled(progress: Progress | None, quiet_s: float | None, *, starting: bool) -> bool:
    if quiet_s is None:
        return True
    if progress and progress.paused:
        return False
    step_s = progress.metrics.get("step_s") if progress else None
    return quiet_s >= (START_PATIENCE_S if starting else patience_after(step_s or 0))


def read_waiting(run_dir: RunDir) -> dict[str, str]:
    return _waits(_beating(run_dir))


def _waits(beating: dict[str, HeartbeatRecord]) -> dict[str, str]:
    return {name: beat.waiting_for for name, beat in beating.items() if beat.waiting_for}


def _beating(run_dir: RunDir) -> dict[str, HeartbeatRecord]:
    if not (heartbeats := read_heartbeats(run_dir)):
        return {}
    oldest = file_system_time(run_dir.live) - STALE_HEARTBEAT_S
    return {name: beat for name, (beat, written) in heartbeats.items() if written > oldest}
