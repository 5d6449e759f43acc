"""The run's record of workers that blocked or died while they ran tasks, and of the tasks that were found to blame.

Supervisors write it, and workers read it. It is a file for each incident in `bad_tasks/`, and not on the log, because
it must outlive trimming, `rollbus eval` has no log, and deleting a file is how a user gives a task another chance.
"""

import logging
import secrets
from pathlib import Path
from typing import Literal

import msgspec

from schemas.runtime.files import sync, write_atomically, writing
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses
from schemas.runtime.task_table import Job

logger = logging.getLogger("rollbus")


class Incident(msgspec.Struct, frozen=True, kw_only=True):
    """One end of a worker that a task may have caused."""

    time: float
    process: str
    reason: Literal["worker_blocked", "worker_killed"]
    how: str
    """How the process ended, as the rest of a sentence that begins with its name."""
    stack: list[str] = []
    on_loop: Job | None = None
    """The job whose code the event loop was running."""
    suspects: list[Job] = []
    """One of these is to blame, if any task is. Empty if the worker may as well have been killed from outside."""
    culprit: Job | None = None
    """Set if this incident settled it. The task is dropped from then on."""


class BadTasks:
    """The incidents in a run directory, as of the last `refresh`. Its calls block."""

    def __init__(self, run_dir: RunDir) -> None:
        self._run_dir = run_dir
        self._by_path: dict[Path, Incident | None] = {}
        self._verdicts: dict[str, Incident] = {}
        self.unsettled: list[Incident] = []
        """The incidents without a culprit, oldest first."""

    def refresh(self) -> None:
        directory = self._run_dir.bad_tasks
        forget_misses(directory / "any", below=self._run_dir.path)
        known = self._by_path
        self._by_path = {path: known[path] if path in known else _read(path) for path in directory.glob("[!.]*.json")}
        incidents = sorted(filter(None, self._by_path.values()), key=lambda each: each.time)
        self._verdicts = {each.culprit.task_key: each for each in incidents if each.culprit}
        self.unsettled = [each for each in incidents if not each.culprit]

    def verdict(self, job: Job) -> Incident | None:
        """Return the incident for which the job's task is dropped, if it is."""
        return self._verdicts.get(job.task_key)

    def verdict_path(self, job: Job) -> Path:
        return self._run_dir.bad_tasks / f"{job.task_key}.json"

    def add(self, incident: Incident) -> None:
        directory = self._run_dir.bad_tasks
        path = directory / f"unsettled-{secrets.token_hex(8)}.json"
        if incident.culprit:
            path = self.verdict_path(incident.culprit)
        with writing(path):
            write_atomically(path, msgspec.json.format(msgspec.json.encode(incident)), b"\n")
            sync(path, directory, self._run_dir.path)

    def remove(self, incidents: list[Incident]) -> None:
        for path, incident in self._by_path.items():
            if incident in incidents:
                with writing(path):
                    path.unlink(missing_ok=True)


def _read(path: Path) -> Incident | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Incident)
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        logger.warning("warning: ignoring %s, which is damaged (%s)", path, error)
        return None
