"""The head of a multi-node job: it starts an agent on each node, shows the run, and decides how the job ends."""

import asyncio
import secrets
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from bus.recording.reader import Recording
from deploy.console.display import PlainLines, say
from deploy.console.run_view import REFRESH_S, RunView
from deploy.console.trained_steps import saved_lines
from deploy.control.checkpointing import request_checkpoint
from deploy.control.connecting import POLL_S
from deploy.control.stopping import FinalCheckpoint
from deploy.multinode.rendezvous import NodeReport, Rendezvous, agreed_placement
from deploy.startup.closing import close_run
from deploy.startup.prepare import LauncherLock, prepare_run
from deploy.startup.rollback import restoring_if_refused
from deploy.supervision.failures import ProcessFailed
from deploy.supervision.node import live_files
from deploy.supervision.os_errors import explaining_os_errors
from deploy.supervision.unwritable import unwritable_failure
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.runtime.live import ProcessEntry, write_processes
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir

_STOPPING_PHASES = 5
"""An agent's orderly stop takes at most this many times `supervisor.stop_timeout_s`."""
_SHARE_FOR_THE_CHECKPOINT = 0.8
"""The share of `Allocation.warning_s` to wait for a checkpoint. The rest is for stopping."""


@dataclass(frozen=True, kw_only=True)
class Allocation:
    """What a scheduler's launcher tells the head about its job."""

    job_id: str
    addresses: dict[str, str]
    """Each node's address, by name and in the job's order."""
    agents_command: Callable[[Path], list[str]]
    """Given the rendezvous directory, a command that calls `run_agent` on every node.

    The command must pass the end of its standard input on to the agents, and exit once they have.
    """
    warning_s: float
    """How long before the time limit the scheduler sends SIGUSR1."""


@dataclass(frozen=True)
class OutOfTime:
    """The job has stopped an unfinished run because its time limit is near."""

    made_progress: bool
    """Whether this attempt recorded a new step or checkpoint, and so whether another attempt is worth queueing."""


def collect_signals() -> list[signal.Signals]:
    """Catch SIGTERM and SIGUSR1 from now on, and append each to the returned list. Call it first in a job."""
    signals: list[signal.Signals] = []
    for number in signal.SIGTERM, signal.SIGUSR1:
        signal.signal(number, lambda number, _: signals.append(signal.Signals(number)))
    return signals


def run_head(
    config: RunConfig, run_dir: RunDir, mode: RunMode, allocation: Allocation, signals: list[signal.Signals]
) -> int | OutOfTime:
    """Run one attempt of a job, and return its exit code or `OutOfTime`. `signals` comes from `collect_signals`."""
    started = time.monotonic()
    with explaining_os_errors(), LauncherLock(run_dir) as lock, restoring_if_refused(run_dir, lock, submitted=True):
        job = f"job {allocation.job_id} on {', '.join(allocation.addresses)}"
        if not (prepared := prepare_run(config, run_dir, mode, lock, job=job)):
            return 0
        _remove_live_files(run_dir)
        steps_before = _steps_recorded(run_dir)
        head = _Head(prepared, run_dir, mode, allocation, signals)
        try:
            finished = asyncio.run(head.run())
        finally:
            _remove_live_files(run_dir)
    if finished or signal.SIGTERM in signals:
        stopped_by = None if finished else signal.SIGTERM
        return close_run(config.bus, run_dir, mode, stopped_by, time.monotonic() - started)
    if mode.generates:
        for line in saved_lines(run_dir):
            say(line)
    if head.signalled_node:
        raise ProcessFailed(f"on {head.signalled_node}: its task got SIGTERM", 128 + signal.SIGTERM)
    return OutOfTime(made_progress=_steps_recorded(run_dir) != steps_before)


class _Head:
    def __init__(
        self, config: RunConfig, run_dir: RunDir, mode: RunMode, allocation: Allocation, signals: list[signal.Signals]
    ) -> None:
        self.signalled_node: str | None = None
        """The first node whose task got SIGTERM. A preempted job's tasks may get it long before its head does."""
        self._config = config
        self._checkpoint = FinalCheckpoint(config, run_dir, mode)
        self._run_dir = run_dir
        self._mode = mode
        self._allocation = allocation
        self._signals = signals
        self._rendezvous = Rendezvous(run_dir.job_attempt(secrets.token_hex(4)))
        self._nodes = list(allocation.addresses)
        self._view: RunView | None = None
        self._processes: list[ProcessEntry] = []
        self._began = time.monotonic()

    async def run(self) -> bool:
        """Start the agents and watch them. Once they have all ended, return whether the run has finished."""
        self._rendezvous.write_addresses(self._allocation.addresses)
        command = self._allocation.agents_command(self._rendezvous.directory)
        agents = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.PIPE)
        assert agents.stdin
        stops = [
            asyncio.create_task(each) for each in (self._checkpoint_on_sigterm(), self._checkpoint_at_time_limit())
        ]
        try:
            while True:
                code = agents.returncode  # Read before the reports, which may then explain it.
                if await self._check_reports():
                    return True
                if code is not None:
                    lost = ProcessFailed(f"a node's task was lost, and {command[0]} exited with code {code}", code or 1)
                    raise unwritable_failure(self._run_dir) or lost  # No agent can post its failure to such a disk.
                done, _ = await asyncio.wait(stops, timeout=REFRESH_S, return_when=asyncio.FIRST_COMPLETED)
                if done:
                    done.pop().result()
                    return False
        except ProcessFailed as failure:
            if signal.SIGTERM not in self._signals and not self.signalled_node:
                raise
            say(f"stopping now: {failure}")  # The signal ends the job, and gives it its exit code.
            return False
        finally:
            for task in stops:
                task.cancel()
            agents.stdin.close()
            await self._wait_for_agents(agents)

    async def _checkpoint_on_sigterm(self) -> None:
        while signal.SIGTERM not in self._signals and not self.signalled_node:
            await asyncio.sleep(POLL_S)
        await self._checkpoint.take(say)

    async def _checkpoint_at_time_limit(self) -> None:
        """Wait for the scheduler's warning, and then for a new checkpoint as long as there is time."""
        while signal.SIGUSR1 not in self._signals:
            await asyncio.sleep(REFRESH_S)
        if not self._mode.trains:
            return
        say("the time limit is near; asking the trainer for a checkpoint")
        timeout_s = _SHARE_FOR_THE_CHECKPOINT * self._allocation.warning_s
        if not await request_checkpoint(self._config.bus, self._run_dir, timeout_s):
            say("no checkpoint came in time")

    async def _wait_for_agents(self, agents: asyncio.subprocess.Process) -> None:
        timeout_s = _STOPPING_PHASES * self._config.supervisor.stop_timeout_s
        try:
            await asyncio.wait_for(agents.wait(), timeout_s)
        except TimeoutError:
            say(f"waited {timeout_s:g} s for every node's task to end; leaving the rest to the scheduler")
            agents.kill()

    async def _check_reports(self) -> bool:
        """Show the agents' reports, and return whether the run has finished. Raises if a node failed or is missing."""
        reports = self._rendezvous.reports()
        for name, report in reports.items():
            if report.signalled:
                self.signalled_node = self.signalled_node or name
            if report.failure:
                raise ProcessFailed(f"on {name}: {report.failure}", report.exit_code)
        if missing := [name for name in self._nodes if name not in reports]:
            if time.monotonic() - self._began > (timeout_s := self._config.supervisor.startup_timeout_s):
                raise RunError(
                    f"waited {timeout_s:g} s (supervisor.startup_timeout_s) to hear from {', '.join(missing)}"
                )
            return False
        await self._show([reports[name] for name in self._nodes])
        return any(report.finished for report in reports.values())

    async def _show(self, reports: list[NodeReport]) -> None:
        if self._view is None:
            placement = agreed_placement(self._config, self._mode, reports)
            self._view = RunView(self._run_dir, placement, PlainLines(), self._config.supervisor.startup_timeout_s)
        if (processes := [entry for report in reports for entry in report.processes]) != self._processes:
            write_processes(self._run_dir, processes)
            self._processes = processes
        starting: dict[str, str] = {}
        for report in reports:
            starting |= {report.node.name: "starting"} if report.starting is None else report.starting
        await self._view.refresh(starting)


def _steps_recorded(run_dir: RunDir) -> tuple[int, int]:
    """The last committed step and the last checkpoint's step in the recording."""
    recording = Recording(run_dir)
    return recording.committed_step(), recording.checkpoint_step()


def _remove_live_files(run_dir: RunDir) -> None:
    for path in [*live_files(run_dir), run_dir.rendezvous]:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
