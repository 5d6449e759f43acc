"""Running one group, from its task to its result."""

import asyncio
import inspect
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from bus.payloads import PayloadStore
from producers.envs.api import DropGroup
from producers.envs.mixture import Assignment, Mixture
from producers.envs.scores import plain_score, plain_scores, read_score
from producers.rollouts.attempt import Attempt
from producers.rollouts.chat import RecordingChat
from producers.rollouts.deadlines import Deadlines
from producers.rollouts.prefixes import find_prefixes
from producers.rollouts.sampler import GroupSampler
from producers.rollouts.shaping import shape
from producers.rollouts.task_guard import TaskGuard
from producers.rollouts.teacher import Teacher
from producers.rollouts.template import Template
from producers.rollouts.trajectory import Trajectory
from router.generate import GenerateClient, Session
from schemas.config.inference import InferenceConfig
from schemas.config.rollouts import RolloutsConfig, SamplingConfig
from schemas.events import (
    MAX_EVENT_BYTES,
    GroupDropped,
    GroupFinished,
    ModelAnnounced,
    Rollout,
    encode_event,
    label_step,
)
from schemas.group_payload import SampleArrays, encode_group
from schemas.payload import group_bucket

logger = logging.getLogger("rollbus.rollouts")


@dataclass(frozen=True)
class GroupRunner:
    config: RolloutsConfig
    sampling: SamplingConfig
    inference: InferenceConfig
    model: ModelAnnounced
    mixture: Mixture
    template: Template
    client: GenerateClient
    deadlines: Deadlines
    guard: TaskGuard
    store: PayloadStore | None
    """None without a log, where only `rollouts` can be used."""
    teacher: Teacher | None = None
    groups_per_step: int = 1
    """It decides how many groups' payloads share a file."""

    def __post_init__(self) -> None:
        self.template.max_tokens = self.inference.max_model_len or self.model.max_positions

    async def roll_out(self, group: int, attempt: Attempt) -> GroupFinished | GroupDropped:
        """Run a group and store its payload. One bad rollout drops it: keeping the rest would favour what never fails."""
        assert self.store is not None
        assignment = self.mixture.assign(group)
        try:
            with self.client.session(f"group-{group}") as session:
                work = partial(self.rollouts, assignment, session, self.config.group_size, attempt)
                results = await self.guard.run(assignment, group, work)
            shaped = shape(results, self.mixture.settings(assignment.env), self.sampling.max_tokens)
            arrays = await self._arrays([trajectory for _, trajectory in results])
        except DropGroup as drop:
            return await self.dropped(group, drop, attempt)
        rollouts = [
            Rollout(reward, trajectory.finish_reason, trajectory.samples())
            for reward, (_, trajectory) in zip(shaped.rewards, results, strict=True)
        ]
        columns, extents = encode_group(arrays)
        token_prefixes, route_prefixes = find_prefixes(arrays)
        labels = {span.label for rollout in rollouts for sample in rollout.samples for span in sample.sampled}
        finished = GroupFinished(
            group=group,
            env=assignment.env_name,
            task=assignment.index,
            oldest_step=min(map(label_step, labels)),
            rollouts=rollouts,
            payload=await self.store.put(group_bucket(group, self.groups_per_step), extents),
            columns=columns,
            metrics=metrics_by_name([trajectory for _, trajectory in results]),
            split=self.mixture.split_value(assignment),
            masked=shaped.masked,
            turn_returns=shaped.turn_returns,
            tie=shaped.tie,
            token_prefixes=token_prefixes,
            route_prefixes=route_prefixes,
        )
        return _with_engines(finished, [trajectory.engines for _, trajectory in results])

    async def _arrays(self, trajectories: list[Trajectory]) -> list[SampleArrays]:
        """Return every sample's arrays, with the teacher's logprobs if the run has a teacher."""
        arrays = [each for trajectory in trajectories for each in trajectory.arrays()]
        if self.teacher is None:
            return arrays
        return await self.teacher.score([each for trajectory in trajectories for each in trajectory.samples()], arrays)

    async def dropped(self, group: int, drop: DropGroup, attempt: Attempt) -> GroupDropped:
        """Log a drop, store the group's task and its transcripts so far, and return the event."""
        assert self.store is not None
        assignment = self.mixture.assign(group)
        env, task = assignment.env_name, assignment.index
        logger.warning("dropped group %d, %s task %d: %r", group, env, task, str(drop)[:500], exc_info=drop.__cause__)
        record = await asyncio.to_thread(attempt.record, assignment, drop, self.template.decode)
        payload = await self.store.put(group_bucket(group, self.groups_per_step), [[np.frombuffer(record, np.uint8)]])
        reason, detail = recordable(drop)
        return GroupDropped(
            group=group, env=env, task=task, reason=reason, detail=detail, payload=payload, engines=attempt.engines
        )

    async def rollouts(
        self, assignment: Assignment, session: Session, size: int, attempt: Attempt
    ) -> list[tuple[float, Trajectory]]:
        """Run `size` rollouts of a task, and return each with its reward. Raises `DropGroup` or `ConfigError`."""
        attempt.session = session
        sampler = GroupSampler(
            self.client, session, self.model, self.template.backend_tokenizer, self.sampling, self.inference
        )
        timeout_s = self.config.timeout_s
        try:
            async with self.deadlines.within(timeout_s):
                async with asyncio.TaskGroup() as tasks:
                    rollouts = [tasks.create_task(self._rollout(assignment, sampler, attempt)) for _ in range(size)]
                scores = await group_scores(assignment, [rollout.result()[0] for rollout in rollouts])
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        except TimeoutError:
            cause = f"; last, {session.last_error}" if session.last_error else ""
            raise DropGroup("timeout", f"not finished after {timeout_s:g} s{cause}") from None
        finally:
            sampler.close()
        return [with_reward(score, rollout.result()[1]) for score, rollout in zip(scores, rollouts, strict=True)]

    async def _rollout(
        self, assignment: Assignment, sampler: GroupSampler, attempt: Attempt
    ) -> tuple[object, Trajectory]:
        chat = RecordingChat(self.template, sampler, self.sampling.stop)
        attempt.trajectories.append(chat.trajectory)
        try:
            result = await assignment.env.rollout(assignment.task, chat)
        except DropGroup as drop:
            failure = chat.refusal or sampler.failure or drop
            raise failure from failure.__cause__
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if _was_asked_to_cancel(error):
                raise
            if chat.refusal:
                raise chat.refusal from None
            raise sampler.failure or DropGroup("env_failed", f"{type(error).__name__}: {error}") from error
        if kept := chat.refusal or sampler.failure:
            raise kept
        if not chat.trajectory.tokens:
            raise DropGroup("env_failed", "the rollout returned before the model had finished a reply")
        if hasattr(assignment.env, "score_group"):
            return result, chat.trajectory
        # Read it now, so that a bad reward stops the other rollouts, and a dict that the environment reuses is copied.
        return plain_score(result), chat.trajectory


def _with_engines(finished: GroupFinished, engines: list[list[str]]) -> GroupFinished:
    """Add each rollout's engines to `finished`, unless no reply named one or the event would then be too large."""
    if not any(engines):
        return finished
    named = replace(finished, engines=engines)
    if len(encode_event(named)) > MAX_EVENT_BYTES:
        logger.warning("group %d has no room in its event for the names of its engines", finished.group)
        return finished
    return named


async def group_scores(assignment: Assignment, results: list[object]) -> Sequence[object]:
    """Return the rollouts' scores: what they returned, or what the environment's `score_group` makes of that."""
    score_group = getattr(assignment.env, "score_group", None)
    if score_group is None:
        return results
    size = len(results)
    try:
        scores = score_group(assignment.task, results)
        return plain_scores(await scores if inspect.isawaitable(scores) else scores, size)
    except DropGroup:
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if _was_asked_to_cancel(error):
            raise
        raise DropGroup("reward_failed", f"{type(error).__name__}: {error}") from error


def _was_asked_to_cancel(error: BaseException) -> bool:
    """A cancellation that nobody asked of this task is the environment's own, and would leave the group open."""
    task = asyncio.current_task()
    return isinstance(error, asyncio.CancelledError) and task is not None and task.cancelling() > 0


def with_reward(score: object, trajectory: Trajectory) -> tuple[float, Trajectory]:
    reward, parts = read_score(score)
    trajectory.metrics |= parts
    return reward + sum(trajectory.credits.values()), trajectory


def metrics_by_name(trajectories: Sequence[Trajectory]) -> dict[str, list[float | None]]:
    """Return each figure's value in every rollout, with None where a rollout has none."""
    names = sorted({name for each in trajectories for name in each.metrics})
    return {name: [each.metrics.get(name) for each in trajectories] for name in names}


def recordable(drop: DropGroup) -> tuple[str, str]:
    """Return a drop's reason and detail, short and in valid Unicode, which a user's error message need not be."""
    return drop.reason[:64].encode(errors="replace").decode(), drop.detail[:500].encode(errors="replace").decode()
