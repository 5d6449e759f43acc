"""Executes one node's part of a plan: starts its processes, keeps them alive, and stops them."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence

import httpx

from bus.streams import LogReplaced
from deploy.planning.process_spec import STOP_ORDER, Lifetime, ProcessSpec
from deploy.supervision.child import Child
from deploy.supervision.failures import ProcessExit, RestartBudget
from deploy.supervision.missing_package import missing_package_failure
from deploy.supervision.out_of_memory import KernelKills, out_of_memory_cause, out_of_memory_failure
from deploy.supervision.prober import Fault, Prober
from deploy.supervision.restart_groups import Membership
from deploy.supervision.task_watch import TaskWatch
from deploy.supervision.unwritable import unwritable_failure
from schemas.config.supervisor import SupervisorConfig
from schemas.errors import EXIT_FAILED, RunError
from schemas.runtime.files import write_atomically
from schemas.runtime.live import ProcessEntry, read_progress
from schemas.runtime.run_dir import RunDir

_STARTING_POLL_S = 0.2
_RUNNING_POLL_S = 1.0
_LONGEST_TICK_S = 5.0
"""The most silence to count between two probes. A longer gap means that the supervisor itself was suspended."""
_WORKING_ALLOWANCE = 10
"""A process that is computing may be silent this many times as long."""
_BAD_ANSWERS = 3
_KILL_TIMEOUT_S = 60
_LONGEST_BACKOFF_S = 2.0
_GROUP_BACKOFF_S = 3 * _RUNNING_POLL_S
"""The wait before restarting a member of a restart group, so that no new member meets an old one."""
_ONE_REFILL_S = 30
"""Restarts for a refill that are less than this apart are taken to be for the same refill."""
_GROUP_ENDED = "another process of its restart group ended"
_CHECKPOINTING_ROLES = ("trainer", "recorder", "nats")
"""The processes without which no checkpoint is completed."""
_SHIELDED_ROLES = ("trainer", "recorder")
"""nats-server unblocks SIGTERM, so it cannot be shielded. It is restarted on its store instead."""


class Supervisor:
    def __init__(
        self,
        specs: Sequence[ProcessSpec],
        config: SupervisorConfig,
        run_dir: RunDir,
        *,
        lifeline: int,
        say: Callable[[str], None],
        on_change: Callable[[list[ProcessEntry]], None],
        shields: bool = False,
    ) -> None:
        """Prepare to run `specs`. `say` gets lines for the user, and `on_change` gets the running processes.

        Set `shields` under a scheduler, which may send SIGTERM to every process. The trainer, the recorder and
        engines that drain outlive it.
        """
        self.starting = {spec.name: "starting" for spec in specs}
        """The processes that are not healthy yet, and why."""
        self._specs = specs
        self._config = config
        self._run_dir = run_dir
        self._lifeline = lifeline
        self._say = say
        self._on_change = on_change
        self._shielded = {spec.name for spec in specs if shields and (spec.role in _SHIELDED_ROLES or spec.drains)}
        self._retired: set[str] = set()
        self._winding_down = False
        self._refill_told_until = 0.0
        self._children: dict[str, Child] = {}
        self._unfinished = {spec.name for spec in specs if spec.lifetime is Lifetime.REQUIRED}
        self._finished = asyncio.Event()
        # A fresh connection for each probe: one that the server has just timed out would look like a fault.
        self._client = httpx.AsyncClient(trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
        self._prober = Prober(run_dir, self._client)
        self._kernel_kills = KernelKills()

    async def run(self, stop: asyncio.Event) -> bool:
        """Run the processes, and return True once the run has finished, or False if `stop` is set first.

        Raises `RunError` if a process fails for good. No process is left running in any case.
        """
        tasks = [asyncio.create_task(self._keep_alive(spec)) for spec in self._specs]
        tasks.append(asyncio.create_task(self._watch_kernel_kills()))
        ends = [asyncio.create_task(event.wait()) for event in (stop, self._finished)]
        try:
            pending = {*tasks, *ends}
            while not any(end.done() for end in ends):
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            for task in (*tasks, *ends):
                task.cancel()
            await asyncio.gather(*tasks, *ends, return_exceptions=True)
            await self._stop_all()
            await self._client.aclose()
        return self._finished.is_set()

    def wind_down(self) -> None:
        """From now on, keep alive only what a last checkpoint needs. Any other process may end, and stays ended."""
        self._winding_down = True

    def retire(self, name: str) -> None:
        """Kill the process `name`, if it is on this node, and do not start it again."""
        self._retired.add(name)
        if child := self._children.get(name):
            child.kill()

    def kill_all(self) -> None:
        """Kill every process at once, without the orderly stop."""
        for child in self._children.values():
            child.kill()

    async def _watch_kernel_kills(self) -> None:
        while True:
            await asyncio.sleep(_RUNNING_POLL_S)
            self._kernel_kills.poll()

    async def _keep_alive(self, spec: ProcessSpec) -> None:
        """Run one process, restarting it until it has done its job. Raises `RunError` if it cannot."""
        budget = RestartBudget(self._config)
        tasks = TaskWatch(spec, self._run_dir, self._config, self._kernel_kills)
        while True:
            await self._wait_for_prerequisites(spec)
            if spec.name in self._retired:
                return
            with tasks.one_life():
                ended = await self._run_once(spec, tasks)
                if spec.name in self._retired or (self._winding_down and spec.role not in _CHECKPOINTING_ROLES):
                    return
                await self._require_writable(ended)
                blame = [] if _follows_refill(ended) else await tasks.explain(ended)
            if blame:
                self._say("\n".join(blame))
                if tasks.restarts_for_free(self._progress()):
                    continue
            elif ended.code == 0 and spec.lifetime is not Lifetime.UNTIL_STOPPED:
                break
            log = self._run_dir.log(spec.name)
            if cause := out_of_memory_cause(spec.role, ended, self._kernel_kills):
                raise out_of_memory_failure(spec.name, cause, spec.memory_advice, log)
            if failure := missing_package_failure(spec.name, ended, log):
                raise failure
            if ended.refused:
                raise ended.as_failure(spec.name, log)
            # Only the member that failed first is charged a restart, so a crash loop names that member.
            if ended.killed_for != _GROUP_ENDED and not budget.spend(time.monotonic(), self._progress()):
                raise ended.as_failure(spec.name, log, f" after {budget.spent} restarts (supervisor.max_restarts)")
            self.starting[spec.name] = "restarting"
            await asyncio.sleep(
                _GROUP_BACKOFF_S if spec.restart_group else min(0.1 * 2 ** min(budget.spent, 10), _LONGEST_BACKOFF_S)
            )
            if _follows_refill(ended):
                self._tell_of_refill()
            else:
                self._say(f"{spec.name} {ended}; restart {budget.spent} of {self._config.max_restarts}, see {log}")
        self.starting.pop(spec.name, None)
        if spec.lifetime is Lifetime.REQUIRED:
            self._unfinished.remove(spec.name)
            if not self._unfinished:
                self._finished.set()

    def _tell_of_refill(self) -> None:
        """Every service restarts after a refill, and one line stands for them all."""
        if time.monotonic() >= self._refill_told_until:
            self._say("the log is being refilled from the recording, and the services rejoin it")
        self._refill_told_until = time.monotonic() + _ONE_REFILL_S

    async def _require_writable(self, ended: ProcessExit) -> None:
        """Raise `RunError` if the disk explains a failure that the process has not explained itself."""
        is_unexplained = ended.code != 0 and not (ended.refused and ended.reason)
        if is_unexplained and (failure := await asyncio.to_thread(unwritable_failure, self._run_dir)):
            raise failure

    def _progress(self) -> float:
        """Measure the run's progress for the restart budget: its step, or the time if it only serves."""
        try:
            progress = read_progress(self._run_dir)
        except OSError:
            return 0
        if progress:
            return progress.step
        return 0 if self._unfinished else time.monotonic()

    async def _wait_for_prerequisites(self, spec: ProcessSpec) -> None:
        deadline = time.monotonic() + self._config.startup_timeout_s
        earlier: dict[str, Fault] = {}
        while True:
            answers = await asyncio.gather(*map(self._prober.check, spec.after.values()))
            faults = {name: fault for name, fault in zip(spec.after, answers, strict=True) if fault}
            if not faults:
                return
            self.starting[spec.name] = f"waiting for {', '.join(faults)}"
            if time.monotonic() > deadline:
                # A prerequisite is killed at about this time too, and its silence would then hide what was wrong.
                faults = {name: earlier.get(name, fault) for name, fault in faults.items()}
                raise RunError(
                    f"{spec.name} waited {self._config.startup_timeout_s:g} s (supervisor.startup_timeout_s) for "
                    + ", ".join(f"{name} ({fault.text})" for name, fault in faults.items())
                )
            earlier = faults
            await asyncio.sleep(_STARTING_POLL_S)

    async def _run_once(self, spec: ProcessSpec, tasks: TaskWatch) -> ProcessExit:
        self.starting[spec.name] = "starting"
        self._prober.forget(spec.probe)
        env = {name: value for name, value in spec.default_env.items() if name not in os.environ} | dict(spec.env)
        env |= tasks.env
        log = self._run_dir.log(spec.name)
        for path, text in spec.files.items():
            write_atomically(path, text.encode())
        member = Membership(self._run_dir, spec.restart_group) if spec.restart_group else None
        child = await Child.start(spec.command, env, log, lifeline=self._lifeline, shielded=spec.name in self._shielded)
        self._children[spec.name] = child
        if spec.name in self._retired:  # While it was being started.
            child.kill()
        self._announce()
        late = await self._watch_start(spec, child, member)
        killed_for = late or await self._watch_health(spec, child, member)
        if killed_for:
            await tasks.examine(child)
        code = await self._reap(spec)
        if member and (code or spec.lifetime is Lifetime.UNTIL_STOPPED):
            killed_for = killed_for or (_GROUP_ENDED if member.is_over else None)  # It died of a broken collective.
            member.end()
        ended = ProcessExit(code, child.last_lines(), killed_for, spec.written_in_go)
        if late:
            raise ended.as_failure(spec.name, log)
        return ended.of_failed_rank() if spec.under_torchrun else ended

    async def _watch_start(self, spec: ProcessSpec, child: Child, member: Membership | None) -> str | None:
        """Wait until the process is healthy or has ended. Past the deadline, say what it lacks."""
        timeout_s = self._config.startup_timeout_s
        deadline = time.monotonic() + timeout_s
        look_at = time.monotonic() + self._config.silence_timeout_s
        while await child.wait(_STARTING_POLL_S) is None:
            fault = await self._prober.check(spec.probe)
            if time.monotonic() > look_at:
                look_at += self._config.silence_timeout_s
                if child.is_stopped():  # It is not slow but frozen, which the watch over its health deals with.
                    break
            if fault is None or _has_given_up(spec, fault) or (member and member.is_over):
                break
            if time.monotonic() > deadline:
                return f"not ready within supervisor.startup_timeout_s = {timeout_s:g}: {fault.text}"
            self.starting[spec.name] = f"not ready yet ({fault.text}), see {self._run_dir.log(spec.name)}"
        return None

    async def _watch_health(self, spec: ProcessSpec, child: Child, member: Membership | None) -> str | None:
        """Wait until the process has ended, or say why it has to be killed."""
        silence_s, bad_answers = 0.0, 0
        healthy_at = checked_at = time.monotonic()
        if await child.wait(0) is None:
            del self.starting[spec.name]
        while await child.wait(_RUNNING_POLL_S) is None:
            if member and member.is_over:
                return _GROUP_ENDED
            fault = await self._prober.check(spec.probe)
            now = time.monotonic()
            tick_s, checked_at = min(now - checked_at, _LONGEST_TICK_S), now
            if fault is None:
                silence_s, bad_answers, healthy_at = 0.0, 0, now
                continue
            if fault.status is not None:
                bad_answers += 1
            silence_s += tick_s / _WORKING_ALLOWANCE if child.is_working() else tick_s
            if bad_answers >= _BAD_ANSWERS or silence_s > self._config.silence_timeout_s:
                return f"{fault.text} for {now - healthy_at:.0f} s"
        return None

    async def _reap(self, spec: ProcessSpec) -> int:
        """Kill the process if it still runs, and return its exit code once nothing of it is left."""
        child = self._children[spec.name]
        child.kill()
        code = await child.wait(_KILL_TIMEOUT_S)
        del self._children[spec.name]
        if code is None:
            raise RunError(f"waited {_KILL_TIMEOUT_S} s for {spec.name} (pid {child.pid}) to die after SIGKILL")
        self._prober.forget(spec.probe)
        self._announce()
        return code

    async def _stop_all(self) -> None:
        timeout_s = self._config.stop_timeout_s
        try:
            if self._finished.is_set():
                following = [child for spec, child in self._running() if spec.lifetime is Lifetime.ENDS_WITH_RUN]
                await asyncio.gather(*(child.wait(timeout_s) for child in following))
            for roles in STOP_ORDER:
                await asyncio.gather(
                    *(self._stop(spec, child) for spec, child in self._running() if spec.role in roles)
                )
        finally:
            self.kill_all()

    async def _stop(self, spec: ProcessSpec, child: Child) -> None:
        if spec.name in self._shielded:
            child.kill()  # A shielded torchrun never sees SIGTERM, and these services do nothing on it but exit.
        else:
            child.terminate()
        if await child.wait(self._config.stop_timeout_s) is None:
            self._say(f"{spec.name} is still running {self._config.stop_timeout_s:g} s after SIGTERM; killing it")
        await self._reap(spec)

    def _running(self) -> list[tuple[ProcessSpec, Child]]:
        return [(spec, self._children[spec.name]) for spec in self._specs if spec.name in self._children]

    def _announce(self) -> None:
        self._on_change(
            [ProcessEntry(spec.name, spec.role, child.pid, spec.url, spec.node) for spec, child in self._running()]
        )


def _follows_refill(ended: ProcessExit) -> bool:
    """Whether a service ended only because its log was replaced, as every service does then."""
    return ended.code == EXIT_FAILED and ended.reason == str(LogReplaced())


def _has_given_up(spec: ProcessSpec, fault: Fault) -> bool:
    """Whether an engine reports a failed reload. It does not answer while it first loads, so any 503 means that."""
    return spec.role == "engine" and fault.status == httpx.codes.SERVICE_UNAVAILABLE
