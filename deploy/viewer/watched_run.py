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
from deploy.viewer.reader import RolloutReader
from deploy.viewer.search import Searches
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.errors import RollbusError, RunError
from schemas.events import RunFinished
from schemas.runtime.live import read_heartbeats
from schemas.runtime.run_dir import RunDir

_STALE_HEARTBEAT_S = 60
_MOST_WARNINGS = 20


@dataclass
class Snapshot:
    """What could be read of a run at one moment."""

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
        self._snapshot = Snapshot()
        self._identity: object = None
        self._begin_anew()

    def warn(self, message: str) -> None:
        """Keep a warning for the page."""
        if message not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.append(message)

    def snapshot(self) -> Snapshot:
        with self._lock:
            if (stamps := self._read_stamps()) != self._stamps:
                self._snapshot, self._stamps = self._read(), stamps
            return self._snapshot

    def history(self) -> History:
        """Raises `RunError` if there is none."""
        snapshot = self.snapshot()
        if snapshot.history is None:
            raise RunError(snapshot.problem or f"{self.name} has recorded no training")
        return snapshot.history

    def summary(self) -> Json:
        """What the page needs to know of every run. It draws a view again when `version` changes."""
        snapshot = self.snapshot()
        history, config, curves = snapshot.history, snapshot.config, self.curves
        steps = history.steps if history else []
        return {
            "id": self.name,
            "name": self.name,
            "path": str(self.run_dir.path),
            "state": self._state(snapshot),
            "problem": snapshot.problem,
            "warnings": list(self._warnings),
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
        if any(written > time.time() - _STALE_HEARTBEAT_S for _, written in read_heartbeats(self.run_dir).values()):
            return "running"
        if snapshot.history is None:
            return "evaluated" if self.curves.evaluated_steps else "not started"
        ends = snapshot.history.recording.index.marks(RunFinished.topic)
        return "finished" if ends and ends[-1].step >= self.curves.last_step else "stopped"

    def _read_stamps(self) -> object:
        """Something that differs after any write which matters here."""
        run_dir = self.run_dir
        segments = Segments(run_dir)
        stamps: list[object] = []
        for path in run_dir.id_file, run_dir.config, run_dir.evaluations, segments.path(segments.last()):
            with suppress(OSError):
                status = path.stat()
                stamps.append((path, status.st_size, status.st_mtime_ns))
        return stamps

    def _read(self) -> Snapshot:
        run_dir, snapshot = self.run_dir, Snapshot()
        segment = Segments(run_dir).last()
        # A new segment may abandon earlier records, and another id is another run in the same place.
        identity = segment, run_dir.id_file.stat().st_mtime_ns if run_dir.holds_a_run else None
        if identity != self._identity:
            self._identity = identity
            self._begin_anew()
        try:
            if not run_dir.path.is_dir():
                raise RunError(f"{run_dir.path} no longer exists")
            if segment:
                snapshot.history = History(run_dir, self.warn)
                snapshot.marks = find_marks(snapshot.history, self.warn)
                snapshot.config = present_config(snapshot.history)
            elif run_dir.metrics.exists():
                raise RunError(f"{run_dir.path} has trained, but {run_dir.recording} is missing or empty")
            elif run_dir.config.exists():
                snapshot.config = load_config(run_dir.config)
        except RollbusError as error:
            snapshot.problem = str(error)
        self.curves.update(run_dir, snapshot.history, self.warn)
        snapshot.names = self.curves.names()
        return snapshot

    def _begin_anew(self) -> None:
        self._warnings: list[str] = []
        self.curves = Curves()
        self.drops = DropCounts()
        self.reader = RolloutReader(self.run_dir, self.warn, loads_tasks=self._loads_tasks)
        self.searches = Searches(self.reader)
