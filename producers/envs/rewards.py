"""Calls a single-turn reward, `reward(completion, task)`, with a time limit and without blocking other work."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, Self
from weakref import WeakValueDictionary

from producers.envs.api import DropGroup, Reply, Score, Task
from producers.envs.builtin_rewards import REWARDS, reads_reasoning
from producers.envs.reward_batches import BatchFailed, CallBatches
from producers.envs.reward_calls import Arguments, find_call
from producers.envs.reward_pool import RewardPool
from producers.envs.scores import plain_score, plain_scores
from schemas.config.rollouts import RolloutsConfig
from schemas.errors import ConfigError
from schemas.runtime.escaping import print_exception
from schemas.runtime.user_code import load_callable


class Reward:
    """Scores replies with a reward function.

    An async function runs on the event loop. A synchronous one runs in a pool of processes, since only killing its
    process can stop a function that hangs.

    A user's function gets the reply's whole text, and the `Reply` too if it declares a `reply` parameter. A built-in
    one, or any with `content_only`, gets the reply's content, and a reply that ended in its reasoning scores 0.
    """

    def __init__(
        self,
        name: str,
        args: dict[str, Any],
        limits: RolloutsConfig,
        *,
        key: str,
        content_only: bool = False,
        for_groups: bool = False,
    ) -> None:
        function = _load(name, key)
        try:
            self.call = find_call(function, args, "replies" if for_groups else "reply")
        except TypeError as error:
            raise ConfigError(f"{key} is called as reward(completion, task, **args), but {name}: {error}") from None
        if for_groups and (name in REWARDS or self.call.verl_keywords):
            raise ConfigError(
                f"{key}: {name} scores one reply, and score_groups needs your own reward(completions, task)"
            )
        self._name, self._limits = name, limits
        self._function = function
        self._needs_answer = content_only or name in REWARDS
        self._content_only = self._needs_answer and not reads_reasoning(name, args)
        self._in_process = name == "exact_match" or any(
            map(inspect.iscoroutinefunction, (function, type(function).__call__))
        )
        self._pool = RewardPool(name, partial(_prepare, name), limits)
        self._slots_by_task: WeakValueDictionary[int, asyncio.Semaphore] = WeakValueDictionary()
        self._batches: CallBatches | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._batches:
            await self._batches.close()
        await self._pool.close()

    def batch_calls(self) -> None:
        """From now on, send the calls that wait at the same time to the pool together, and print no tracebacks."""
        if not self._batches:
            call = partial(_call, self._name, quiet=True)
            self._batches = CallBatches(self._pool, call, self._limits.reward_processes)

    async def score(self, reply: Reply, task: Task) -> Score:
        """Return the reward of a reply. Raises `DropGroup` if the function fails or takes too long."""
        if self._needs_answer and reply.unfinished_reasoning:
            return 0.0
        completion = reply.content if self._content_only else reply.text
        score: Score = await self._run(task, self.call.arguments(completion, task, reply), plain_score)
        return score

    async def score_group(self, replies: Sequence[Reply], task: Task) -> list[Score]:
        """Return the rewards of a group's replies, from one call. Raises `DropGroup` as `score` does."""
        arguments = self.call.arguments([reply.text for reply in replies], task, list(replies))
        scores: list[Score] = await self._run(task, arguments, partial(plain_scores, size=len(replies)))
        return scores

    async def _run(self, task: Task, arguments: Arguments, read: Callable[[Any], Any]) -> Any:
        """Call the function, and return what `read` makes of its value."""
        if self._in_process:
            return read(await self._call_on_event_loop(arguments))
        if self._batches:
            with suppress(BatchFailed):
                return await self._from_pool(self._batches.call(arguments, read))
        # A task on which the reward hangs would fill the pool with its group, so one task gets half of it.
        slots = self._slots_by_task.setdefault(id(task), asyncio.Semaphore(max(self._limits.reward_processes // 2, 1)))
        async with slots:
            call = partial(_call, quiet=self._batches is not None)
            return await self._from_pool(self._pool.call(call, self._name, arguments, read))

    async def _call_on_event_loop(self, arguments: Arguments) -> Any:
        positional, keywords = arguments
        try:
            async with asyncio.timeout(self._limits.reward_timeout_s) as limit:
                result = self._function(*positional, **keywords)
                return await result if inspect.isawaitable(result) else result
        except DropGroup:
            raise
        except (Exception, SystemExit) as error:
            if limit.expired():
                raise self._timeout_drop() from None
            raise DropGroup("reward_failed", f"{type(error).__name__}: {error}") from error

    async def _from_pool(self, call: Awaitable[Any]) -> Any:
        try:
            result = await call
        except TimeoutError:
            raise self._timeout_drop() from None
        if isinstance(result, tuple):
            raise DropGroup(*result)
        return result

    def _timeout_drop(self) -> DropGroup:
        return DropGroup("reward_timeout", f"no reward after {self._limits.reward_timeout_s:g} s")


def _load(name: str, key: str = "reward") -> Callable[..., Any]:
    return load_callable(name, key=key, builtins=REWARDS)


_load_once = cache(_load)
"""For the processes of the pool. Finding a file's module again would ask the file system at every call."""


def _prepare(name: str) -> None:
    """Import the reward in a new process of the pool. If that fails, the first call fails too, and says why."""
    with suppress(ConfigError):
        _load(name)


def _call(name: str, arguments: Arguments, read: Callable[[Any], Any], *, quiet: bool) -> Any:
    """Run the reward in a process of the pool. Returns what `read` makes of its value, or a drop's reason and detail."""
    positional, keywords = arguments
    try:
        result = _load_once(name)(*positional, **keywords)
        if inspect.iscoroutine(result):  # A decorator can hide that a reward is async.
            result = asyncio.run(result)
        return read(result)
    except DropGroup as drop:
        return drop.reason, drop.detail
    except (Exception, SystemExit) as error:
        if not quiet:
            print_exception(error)
        return "reward_failed", f"{type(error).__name__}: {error}"
