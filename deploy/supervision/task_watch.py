"""Watching which tasks a worker runs, so that a task which blocks or kills it is dropped, and the run goes on."""

import asyncio
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress

from msgspec.structs import replace

from deploy.planning.process_spec import ProcessSpec
from deploy.supervision.blame import Evidence, find_culprit, find_suspects, stack_lines
from deploy.supervision.child import Child
from deploy.supervision.failures import ProcessExit
from deploy.supervision.out_of_memory import KernelKills
from schemas.config.supervisor import SupervisorConfig
from schemas.runtime.bad_tasks import BadTasks, Incident
from schemas.runtime.run_dir import RunDir
from schemas.runtime.task_table import STACK_SIGNAL, TABLE_VARIABLE, TaskTable

_FREE_RESTARTS_FACTOR = 8
"""Times `supervisor.max_restarts`, without the run advancing. If there are more, the fault is not in a few tasks."""
_UNSETTLED_KEPT = 128
_STACK_POLL_S = 0.2
_STACK_POLLS = 25


class TaskWatch:
    """Follows one process through all of its restarts. It does nothing for one that is no worker or evaluator."""

    def __init__(self, spec: ProcessSpec, run_dir: RunDir, config: SupervisorConfig, kills: KernelKills) -> None:
        self.env: dict[str, str] = {}
        """The environment variables for the process's present start."""
        self._name = spec.name
        self._runs_tasks = spec.role == "rollouts"
        self._bad_tasks = BadTasks(run_dir)
        self._silence_timeout_s = config.silence_timeout_s
        self._most_free_restarts = _FREE_RESTARTS_FACTOR * config.max_restarts
        self._kills = kills
        self._table: TaskTable | None = None
        self._blocked = False
        self._free_restarts = 0
        self._progress = 0.0

    @contextmanager
    def one_life(self) -> Iterator[None]:
        """Hold a new table for one start of the process. `examine` and `explain` are for inside the block."""
        with TaskTable.create() if self._runs_tasks else nullcontext() as self._table:
            self._blocked = False
            self.env = {TABLE_VARIABLE: self._table.address} if self._table else {}
            yield

    async def examine(self, child: Child) -> None:
        """Before a silent process is killed: find out whether it is blocked, and if so, where."""
        if not (table := self._table) or not table.jobs():
            return
        # A heartbeat also goes silent when the file system hangs, and the loop then still turns.
        if table.seconds_since_turn < self._silence_timeout_s / 2 or child.is_stopped():
            return
        self._blocked, written = True, ""
        with suppress(ProcessLookupError):
            os.kill(child.pid, STACK_SIGNAL)
        for _ in range(_STACK_POLLS):
            await asyncio.sleep(_STACK_POLL_S)
            before, written = written, table.stacks()
            if written and written == before:
                return

    async def explain(self, ended: ProcessExit) -> list[str]:
        """If a task may have ended the process, record that, and return lines for the user. Otherwise return none."""
        if not self._table or not (jobs := self._table.jobs()) or (ended.killed_for and not self._blocked):
            return []
        was_killed = ended.code == -signal.SIGKILL and not ended.killed_for
        evidence = Evidence(
            jobs=list(jobs.values()),
            on_loop=jobs.get(self._table.on_loop),
            stacks=self._table.stacks(),
            blocked=self._blocked,
            code=ended.code,
            out_of_memory=was_killed and self._kills.recently(),
        )
        suspects = find_suspects(evidence)
        if not suspects and not (was_killed and evidence.on_loop):
            return []
        incident = Incident(
            time=time.time(),
            process=self._name,
            reason="worker_blocked" if self._blocked else "worker_killed",
            how="was killed by the kernel for lack of memory" if evidence.out_of_memory else str(ended),
            stack=stack_lines(evidence.stacks),
            on_loop=evidence.on_loop,
            suspects=suspects,
        )
        return self._describe(await asyncio.to_thread(self._record, incident))

    def restarts_for_free(self, progress: float) -> bool:
        """Count a restart that `explain` has accounted for, and return whether it is spared the restart budget."""
        if progress > self._progress:
            self._progress, self._free_restarts = progress, 0
        self._free_restarts += 1
        return self._free_restarts <= self._most_free_restarts

    def _record(self, incident: Incident) -> Incident:
        """Store the incident, with its culprit if it has one, and forget the earlier ones which that explains."""
        self._bad_tasks.refresh()
        earlier = self._bad_tasks.unsettled
        culprit = find_culprit(incident.suspects, incident.on_loop, earlier)
        # Another worker may have taken the job over before it was found to blame.
        culprit = culprit or next(filter(self._bad_tasks.verdict, incident.suspects), None)
        if culprit:
            incident = replace(incident, culprit=culprit, suspects=[culprit])
        if not (culprit and self._bad_tasks.verdict(culprit)):
            self._bad_tasks.add(incident)
        explained = [each for each in earlier if culprit and culprit in (each.on_loop, *each.suspects)]
        self._bad_tasks.remove([*explained, *earlier[:-_UNSETTLED_KEPT]])
        return incident

    def _describe(self, incident: Incident) -> list[str]:
        stack = [f"  {line}" for line in incident.stack]
        if culprit := incident.culprit:
            verb = "blocks" if incident.reason == "worker_blocked" else "kills"
            return [
                f"dropping {culprit.task_name}, which {verb} its worker: {self._name} {incident.how}",
                *stack,
                f"  It is dropped whenever its turn comes. To try it again, delete {self._bad_tasks.verdict_path(culprit)}",
            ]
        if len(incident.suspects) > 1:
            running = f"{len(incident.suspects)} tasks, which will run again"
        else:
            job = incident.suspects[0] if incident.suspects else incident.on_loop
            assert job
            running = f"{job.task_name}, which will run again"
        return [f"{self._name} {incident.how} while it ran {running}", *stack]
