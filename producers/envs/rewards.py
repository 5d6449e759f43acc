"""Rewards for single-turn tasks: `reward(completion, task) -> float`, plain or async."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from producers.envs.api import DropGroup, Task
from schemas.errors import ConfigError
from schemas.user_code import load_callable


def exact_match(completion: str, task: Task) -> float:
    """1 if the completion is the answer, white space at the ends aside."""
    return float(completion.strip() == str(task.answer).strip())


class Reward:
    """A reward from the config, called so that it can neither block the worker nor take for ever."""

    def __init__(self, name: str, args: dict[str, Any], *, key: str, timeout_s: float) -> None:
        function = load_callable(name, key=key, builtins={"exact_match": exact_match})
        try:
            inspect.signature(function).bind("completion", "task", **args)
        except TypeError as error:
            raise ConfigError(f"{key} is called as reward(completion, task, **args), but {name}: {error}") from None
        self._function = partial(function, **args)
        self._timeout_s = timeout_s

    async def __call__(self, completion: str, task: Task) -> float:
        call = partial(self._function, completion, task)
        try:
            async with asyncio.timeout(self._timeout_s) as limit:
                result = call() if inspect.iscoroutinefunction(self._function) else await _on_own_thread(call)
                # A decorator or a callable object can hide that a reward is async.
                reward: float = await result if inspect.isawaitable(result) else result
        except DropGroup:
            raise
        except (Exception, SystemExit) as error:
            if limit.expired():
                raise DropGroup("reward_timeout", f"no reward after {self._timeout_s:g} s") from None
            raise DropGroup("reward_failed", f"{type(error).__name__}: {error}") from error
        return reward


async def _on_own_thread(call: Callable[[], Any]) -> Any:
    """Not a pool's thread: one that hangs would take a place in the pool, and keep the process from ending."""
    future: Future[tuple[Any, BaseException | None]] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result((call(), None))
            except BaseException as error:  # As a result, since an asyncio future cannot hold a StopIteration.
                future.set_result((None, error))

    threading.Thread(target=run, daemon=True).start()
    result, error = await asyncio.wrap_future(future)
    if error is not None:
        raise error
    return result
