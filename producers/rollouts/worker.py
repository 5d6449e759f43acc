"""The rollout worker: open groups as the pace allows, run them, and publish the results."""

import asyncio
import secrets

from bus.ledger import Ledger
from bus.log import Entry, EventTooLarge
from bus.presence import Presence
from bus.service import Service
from bus.steering import has_open_request
from producers.envs.api import DropGroup
from producers.rollouts.attempt import Attempt
from producers.rollouts.difficulty import DifficultySampler
from producers.rollouts.groups import GroupRunner
from producers.rollouts.pacing import follow_weights, groups_to_open
from producers.rollouts.published_labels import PublishedLabels
from producers.rollouts.starting import ready_runner
from schemas.config.rollouts import check_temperatures
from schemas.config.run import RunConfig
from schemas.events import GroupDropped, GroupFinished, GroupsOpened, StepCommitted, TasksOrdered
from schemas.model.teacher import check_teacher_is_used
from schemas.runtime.tasks import background


async def work(service: Service[Ledger], config: RunConfig) -> None:
    check_temperatures(config.sampling, config.eval)
    check_teacher_is_used(config, scores=True)
    async with ready_runner(service, config) as runner:
        difficulty = DifficultySampler(config.difficulty, config.seed)
        await difficulty.follow(service)
        await _Worker(service, runner, config, difficulty).run()


class _Worker:
    def __init__(
        self, service: Service[Ledger], runner: GroupRunner, config: RunConfig, difficulty: DifficultySampler
    ) -> None:
        self._difficulty = difficulty
        self._config = config
        self._packer = config.packer
        self._service = service
        self._ledger = service.ledger
        self._runner = runner
        self._id = f"{service.heartbeat.name}-{secrets.token_hex(3)}"
        timeout_s = runner.config.worker_timeout_s
        self._presence = Presence(service.log.streams, self._id, timeout_s, on_beat=service.wake)
        self._labels = PublishedLabels(service)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._sampling: dict[int, Attempt] = {}
        """The attempt at each running group that has no result yet."""

    async def run(self) -> None:
        if self._ledger.task_order:
            self._runner.mixture.follow(self._ledger.task_order)
        self._service.observers += [self._stop_if_settled, self._give_up_stale, self._follow_task_order]
        async with background(self._presence.run()), asyncio.TaskGroup() as tasks:
            while True:
                for group in await self._open(await self._next_groups()):
                    if group not in self._running:
                        self._running[group] = tasks.create_task(self._run_group(group))
                        await asyncio.sleep(0)  # A thousand requests begun in one turn would stall the loop.

    async def _open(self, groups: list[int]) -> list[int]:
        """Try to open `groups`, and return those won. The log says which, also when the broker's answer was lost."""
        await self._service.propose(GroupsOpened(worker=self._id, groups=groups, served_step=self._ledger.served_step))
        return [group for group in groups if self._ledger.running.get(group) == self._id]

    async def _next_groups(self) -> list[int]:
        service, presence = self._service, self._presence
        while True:
            match follow_weights(self._ledger, self._config, service.last_step()):
                case TasksOrdered() as order:
                    await service.propose(order)
                    continue
                case last_step:
                    groups = groups_to_open(
                        self._ledger,
                        self._packer,
                        max_steps=last_step,
                        max_in_flight=self._runner.config.max_groups_in_flight,
                        held=len(self._running),
                        workers=presence.workers,
                        is_alive=presence.is_alive,
                    )
            if groups:
                return groups
            with service.heartbeat.waiting_for(self._obstacle(), routine=True):
                await service.changed()

    def _obstacle(self) -> str:
        if self._ledger.paused:
            return "rollbus resume"
        if has_open_request(self._ledger):
            return "a packer to answer rollbus set"
        if self._ledger.served_step is None:
            return "an engine that serves"
        return "the engines to finish groups" if self._running else "newer weights"

    async def _run_group(self, group: int) -> None:
        while True:
            attempt, task = Attempt(), self._task_of(group)
            result = await self._roll_out(group, attempt)
            # Another worker may have changed the order of tasks just as this one opened the group.
            if self._task_of(group) == task:
                break
        try:
            await self._service.log.publish(result)
        except EventTooLarge as error:
            drop = DropGroup("too_large", f"{error}; lower rollouts.group_size, or the turns of a rollout")
            await self._service.log.publish(await self._runner.dropped(group, drop, attempt))

    def _task_of(self, group: int) -> tuple[str, int]:
        assignment = self._runner.mixture.assign(group)
        return assignment.env_name, assignment.index

    async def _roll_out(self, group: int, attempt: Attempt) -> GroupFinished | GroupDropped:
        """Run a group unless it is skipped, and drop it if any of its tokens came from weights that are not this run's."""
        if skipped := self._difficulty.skip(group, self._runner.mixture.assign(group)):
            return skipped
        self._sampling[group] = attempt
        try:
            result = await self._runner.roll_out(group, attempt)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            # Another cancellation may have come too: the group has a result, or the worker is ending.
            if not (attempt.given_up and task) or task.uncancel():
                raise
            return await self._runner.dropped(group, attempt.given_up, attempt)
        finally:
            self._sampling.pop(group, None)
        if isinstance(result, GroupFinished):
            labels = {span.label for sample in result.samples() for span in sample.sampled}
            if foreign := await self._labels.foreign(labels):
                cause = f"the engine sampled from weights labelled {min(foreign)!r}, which this run did not publish"
                drop = DropGroup("bad_reply", f"{cause}; does another run use it?")
                return await self._runner.dropped(group, drop, attempt)
        return result

    def _follow_task_order(self, entry: Entry) -> None:
        if isinstance(entry.event, TasksOrdered):
            self._runner.mixture.follow(entry.event)

    def _give_up_stale(self, entry: Entry) -> None:
        """Stop sampling the groups that have a reply from weights too old for the next step, and so for any step."""
        if not isinstance(entry.event, StepCommitted):
            return
        step = entry.event.step + 1
        for group, attempt in self._sampling.items():
            # After a freeze, another worker may hold the group, with newer weights.
            if (
                attempt.given_up
                or self._ledger.running.get(group) != self._id
                or (oldest := attempt.oldest_step) is None
            ):
                continue
            if (lag := step - 1 - oldest) > self._packer.lag_limit:
                attempt.given_up = DropGroup("stale", f"{lag} steps behind at step {step}, and not finished")
                self._running[group].cancel()

    def _stop_if_settled(self, entry: Entry) -> None:
        """Cancel the groups that have a result, whether this worker's or, after a freeze, another's."""
        match entry.event:
            case GroupFinished(group=group) | GroupDropped(group=group):
                ended = self._running.keys() & {group}
            case StepCommitted():  # A worker that was behind by a checkpoint finds their results trimmed away.
                ended = self._running.keys() - self._ledger.running.keys()
            case _:
                return
        for group in ended:
            self._running.pop(group).cancel()
