"""One run directory, read again whenever it has changed."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from bus.recording.history import History
from bus.recording.segments import Segments
from deploy.inspection.config_table import present_config
from deploy.inspection.curves import Curves
from deploy.inspection.marks import CurveMark, find_marks
from deploy.inspection.views import Json
from deploy.viewer.drops import DropCounts
from deploy.viewer.group_table import Previews
from deploy.viewer.reader import RolloutReader
from deploy.viewer.search import Searches
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.errors import RollbusError, RunError
from schemas.events import RunFinished
from schemas.runtime.live import STALE_HEARTBEAT_S, read_heartbeats
from schemas.runtime.run_dir import RunDir

_RETRY_S = 10
_MOST_WARNINGS = 20


class Caches:
    """What has been worked out from one history. It holds for as long as that history only grows."""

    def __init__(self, run_dir: RunDir, *, loads_tasks: bool) -> None:
        self.warnings: list[str] = []
        self.curves = Curves()
        self.drops = DropCounts()
        self.reader = RolloutReader(run_dir, self.warn, loads_tasks=loads_tasks)
        self.searches = Searches(self.reader)
        self.previews = Previews(self.reader)

    def warn(self, message: str) -> None:
        """Keep a warning for the page."""
        if message not in self.warnings and len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(message)


@dataclass
class Snapshot:
    """What could be read of a run at one moment."""

    caches: Caches
    history: History | None = None
    """None before the run has recorded anything, and in a directory of `rollbus eval`."""
    config: RunConfig | None = None
    marks: list[CurveMark] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    problem: str = ""
    """Why the history or the config is missing, if that is a fault."""


class WatchedRun:
    """Any thread may use it."""

    def __init__(self, name: str, run_dir: RunDir, *, loads_tasks: bool) -> None:
        self.name, self.run_dir = name, run_dir
        self._loads_tasks = loads_tasks
        self._lock = threading.Lock()
        self._stamps: object = None
        self._identity: object = None
        self._read_at = 0.0
        self._snapshot = Snapshot(Caches(run_dir, loads_tasks=loads_tasks))

    def snapshot(self) -> Snapshot:
        """A run that could not be read is tried again now and then, since a file server's faults pass."""
        with self._lock:
            stamps = self._read_stamps()
            if stamps != self._stamps or (self._snapshot.problem and time.monotonic() >= self._read_at + _RETRY_S):
                self._snapshot, self._stamps, self._read_at = self._read(), stamps, time.monotonic()
            return self._snapshot

    def recorded(self) -> tuple[History, Caches]:
        """The two come together, so that no older history fills the caches of a newer. Raises `RunError` without one."""
        snapshot = self.snapshot()
        if snapshot.history is None:
            raise RunError(snapshot.problem or f"{self.name} has recorded no training")
        return snapshot.history, snapshot.caches

    def summary(self) -> Json:
        """What the page needs to know of every run. It draws a view again when `version` changes."""
        snapshot = self.snapshot()
        history, config, curves = snapshot.history, snapshot.config, snapshot.caches.curves
        steps = history.steps if history else []
        return {
            "id": self.name,
            "name": self.name,
            "path": str(self.run_dir.path),
            "state": self._state(snapshot),
            "problem": snapshot.problem,
            "warnings": list(snapshot.caches.warnings),
            "model": config and config.model.name,
            "envs": list(config.env) if config else [],
            "max_steps": config and config.max_steps,
            "trained_step": curves.last_step,
            "first_step": steps[0] if steps else 1,
            "last_step": steps[-1] if steps else 0,
            "evaluated_steps": curves.evaluated_steps,
            "marks": [mark._asdict() for mark in snapshot.marks],
            "version": str([self._identity, steps[-1:], curves.last_step, curves.evaluated_steps, snapshot.marks]),
        }

    def _state(self, snapshot: Snapshot) -> str:
        if snapshot.problem:
            return "unreadable"
        # `rollbus status` is surer, but it takes the launcher's lock and writes a file to learn the file server's time.
        if any(written > time.time() - STALE_HEARTBEAT_S for _, written in read_heartbeats(self.run_dir).values()):
            return "running"
        curves = snapshot.caches.curves
        if snapshot.history is None:
            return "evaluated" if curves.evaluated_steps else "not started"
        ends = snapshot.history.recording.index.marks(RunFinished.topic)
        return "finished" if ends and ends[-1].step >= curves.last_step else "stopped"

    def _read_stamps(self) -> object:
        """Something that differs after any write which matters here."""
        run_dir = self.run_dir
        paths, segments = [run_dir.id_file, run_dir.config, run_dir.evaluations], Segments(run_dir)
        with suppress(OSError):
            paths.append(segments.path(segments.last()))
        stamps: list[object] = [run_dir.path.is_dir()]
        for path in paths:
            with suppress(OSError):
                status = path.stat()
                stamps.append((path, status.st_size, status.st_mtime_ns))
        return stamps

    def _read(self) -> Snapshot:
        snapshot = Snapshot(self._snapshot.caches)
        try:
            self._read_into(snapshot)
        except RollbusError as error:
            snapshot.problem = str(error)
        except OSError as error:
            snapshot.problem = f"cannot read {error.filename}: {error.strerror}"
        caches = snapshot.caches
        try:
            caches.curves.update(self.run_dir, snapshot.history, caches.warn)
        except RollbusError as error:
            snapshot.problem = snapshot.problem or str(error)
        snapshot.names = caches.curves.names()
        return snapshot

    def _read_into(self, snapshot: Snapshot) -> None:
        """What was read before an error stays in `snapshot`."""
        run_dir = self.run_dir
        segment = Segments(run_dir).last()
        # A new segment may abandon earlier records, and another id is another run in the same place.
        identity = segment, run_dir.id_file.stat().st_mtime_ns if run_dir.holds_a_run else None
        if identity != self._identity:
            self._identity, snapshot.caches = identity, Caches(run_dir, loads_tasks=self._loads_tasks)
        if not run_dir.path.is_dir():
            raise RunError(f"{run_dir.path} no longer exists")
        if segment:
            snapshot.history = History(run_dir, snapshot.caches.warn)
            snapshot.marks = find_marks(snapshot.history, snapshot.caches.warn)
            snapshot.config = present_config(snapshot.history)
        elif run_dir.metrics.exists():
            raise RunError(f"{run_dir.path} has trained, but {run_dir.recording} is missing or empty")
        elif run_dir.config.exists():
            snapshot.config = load_config(run_dir.config)
