"""Scoring recorded groups as a worker would: the environment's rollout, its group's reward, and then the shaping."""

import asyncio
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Literal, TypeVar

from bus.recording.history import History
from deploy.rescoring.environments import Environments
from deploy.rescoring.recorded_groups import RecordedGroup
from deploy.rescoring.replay_chat import Diverged, OutOfReplies, ReplayChat, ReplayTemplate
from deploy.rescoring.transcripts import Transcript, read_transcripts
from producers.chat.messages import Normal
from producers.envs.api import DropGroup, Environment, Task
from producers.envs.mixture import Assignment
from producers.envs.scores import plain_score
from producers.rollouts.groups import group_scores, with_reward
from producers.rollouts.prompts import Prompt
from producers.rollouts.shaping import ShapedGroup, shape
from schemas.config.rollouts import SamplingConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, PayloadError
from schemas.events import GroupDropped

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Scored:
    shaped: ShapedGroup
    task: Task | None = None
    texts: Sequence[str] = ()
    """Each rollout's last reply."""
    is_whole: bool = True
    """False for a dropped group with rollouts that had not finished."""
    has_earlier_tasks: bool = False


@dataclass(frozen=True, slots=True)
class Failed:
    """A worker would drop the group."""

    reason: str
    detail: str


@dataclass(frozen=True, slots=True)
class Unscored:
    why: Literal["deleted", "unreadable", "other_task", "incomplete"]
    detail: str = ""


Score = Scored | Failed | Unscored


class GroupScorer:
    def __init__(self, history: History, config: RunConfig, envs: Environments) -> None:
        self._files = history.files
        self._max_positions = history.model.max_positions if history.model else None
        self._config = config
        self._envs = envs
        self._templates: dict[str, ReplayTemplate] = {}
        if envs.present:
            self._template(config.sampling)

    async def score(self, groups: Sequence[RecordedGroup], *, backwards: bool = False) -> list[Score]:
        """Score `groups` side by side, or with `backwards` from the last rollout to the first. Raises `ConfigError`."""
        groups = groups[::-1] if backwards else groups
        read = [self._read(group) for group in groups]
        replies: dict[ReplayTemplate, list[list[int]]] = {}
        for group, transcripts in zip(groups, read, strict=True):
            if isinstance(transcripts, list):
                sampled = [turn.reply for transcript in transcripts for turn in transcript]
                replies.setdefault(self._template(group.config.sampling), []).extend(sampled)
        with ExitStack() as stack:
            for template, sampled in replies.items():
                stack.enter_context(template.decoded_ahead(sampled))
            scores = await _all_or_none(
                [asyncio.create_task(self._score(*pair, backwards)) for pair in zip(groups, read, strict=True)]
            )
        return scores[::-1] if backwards else scores

    def _template(self, sampling: SamplingConfig) -> ReplayTemplate:
        if (key := repr(sampling.chat_template_args)) not in self._templates:
            model = self._config.model.without_missing_snapshot()
            self._templates[key] = ReplayTemplate(model, sampling, self._config.sampling.reply_format)
        return self._templates[key]

    def _read(self, group: RecordedGroup) -> list[Transcript] | Score:
        result = group.result
        if result.env not in self._envs.present:
            if isinstance(result, GroupDropped):
                return Unscored("incomplete")
            rewards = [rollout.reward for rollout in result.rollouts]
            return Scored(ShapedGroup(rewards, result.masked, result.turn_returns, result.tie))
        try:
            return read_transcripts(self._files, result, self._template(group.config.sampling).backend_tokenizer)
        except PayloadError as error:
            is_gone = error.path is not None and not error.path.exists()
            trims = self._config.recording.keep_steps is not None or group.config.recording.keep_steps is not None
            return Unscored("deleted" if is_gone and trims else "unreadable", str(error))

    async def _score(self, group: RecordedGroup, transcripts: list[Transcript] | Score, backwards: bool) -> Score:
        if not isinstance(transcripts, list):
            return transcripts
        if not (transcripts := [transcript for transcript in transcripts if transcript]):
            return Unscored("incomplete")
        name = group.result.env
        score = await self._score_in(self._envs.present[name], group, transcripts, backwards)
        if not (isinstance(score, Unscored) and score.why == "other_task"):
            return score
        if (earlier := await self._envs.earlier(name, group.config)) is not None:
            return await self._score_in(earlier, group, transcripts, backwards)
        if self._envs.has_new_tasks(name):
            raise ConfigError(
                f"with these settings, {score.detail}. Rescore needs the recorded prompts in their order. "
                "To go on from a step with other tasks, use `rollbus fork`"
            )
        return score

    async def _score_in(
        self, env: Environment, group: RecordedGroup, transcripts: list[Transcript], backwards: bool
    ) -> Score:
        name, index = group.result.env, group.result.task
        if index >= len(env.tasks):
            return Unscored("other_task", f"env.{name} has {len(env.tasks)} tasks, and the run sampled task {index}")
        try:
            async with asyncio.timeout(self._config.rollouts.timeout_s):
                return await self._roll_out(Assignment(name, env, index), group, transcripts, backwards)
        except DropGroup as drop:
            return Failed(drop.reason, drop.detail)
        except TimeoutError:
            return Failed("timeout", f"not finished after {self._config.rollouts.timeout_s:g} s")
        except Diverged as diverged:
            if diverged.turn == 1:
                return Unscored("other_task", f"task {index} of env.{name} is not the recorded one: {diverged}")
            if isinstance(group.result, GroupDropped):
                return Unscored("incomplete")
            raise ConfigError(
                f"env.{name} cannot be rescored: given the replies of group {group.result.group} (step {group.step}), "
                f"it does not hold the recorded conversation. At turn {diverged.turn}, {diverged}. Either its prompts "
                "rest on more than the task and the replies, or the change alters the rollouts, which takes `rollbus fork`. "
                "If the run changed this environment at a later step, begin there with --from"
            ) from None

    async def _roll_out(
        self, assignment: Assignment, group: RecordedGroup, transcripts: list[Transcript], backwards: bool
    ) -> Score:
        """Raises `DropGroup` or `Diverged`."""
        then, template = group.config, self._template(group.config.sampling)
        limit = then.inference.max_model_len or self._max_positions
        was_dropped = isinstance(group.result, GroupDropped)
        openings: list[tuple[list[Normal], Prompt]] = []
        chats = [ReplayChat(template, then.sampling, limit, transcript, openings) for transcript in transcripts]
        order = -1 if backwards else 1
        rollouts = [asyncio.create_task(_rollout(assignment, chat, was_dropped)) for chat in chats[::order]]
        results = await _all_or_none(rollouts[::order])
        if was_dropped:
            chats = [chat for chat in chats if not chat.diverged]
            results = [result for result in results if result is not _UNFINISHED]
        is_whole = not was_dropped or len(chats) == then.rollouts.group_size
        if not chats or (not is_whole and hasattr(assignment.env, "score_group")):
            return Unscored("incomplete")
        scores = await group_scores(assignment, results)
        scored = [with_reward(score, chat.trajectory) for score, chat in zip(scores, chats, strict=True)]
        shaped = shape(scored, self._config.env[assignment.env_name], then.sampling.max_tokens)
        is_earlier = assignment.env is not self._envs.present[assignment.env_name]
        return Scored(shaped, assignment.task, [chat.last_text for chat in chats], is_whole, is_earlier)


_UNFINISHED = object()


async def _rollout(assignment: Assignment, chat: ReplayChat, may_be_unfinished: bool) -> object:
    """Run one rollout on its recorded replies, and return its result. Raises `DropGroup` or `Diverged`."""
    try:
        result = await assignment.env.rollout(assignment.task, chat)
    except (Exception, SystemExit) as error:
        if chat.refusal:
            raise chat.refusal from None
        if not chat.diverged:
            raise error if isinstance(error, DropGroup) else _env_failed(error) from None
    if may_be_unfinished and isinstance(chat.diverged, OutOfReplies):
        return _UNFINISHED
    chat.check_all_was_asked()
    return result if hasattr(assignment.env, "score_group") else plain_score(result)


def _env_failed(error: BaseException) -> DropGroup:
    return DropGroup("env_failed", f"{type(error).__name__}: {error}")


async def _all_or_none(tasks: list[asyncio.Task[_T]]) -> list[_T]:
    """Return the tasks' results, or cancel them all and raise the first error, as it is and not in a group."""
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
