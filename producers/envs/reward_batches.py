"""Sending many calls to a reward's process at once, for a caller that has thousands of replies waiting.

For a quick reward, the exchange with its process costs many times what the call does.
"""

import asyncio
import pickle
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from producers.envs.api import DropGroup
from producers.envs.reward_pool import RewardPool

_LARGEST_BATCH = 256
_BATCH_TIME_S = 0.1
"""A process begins no further call of a batch after this long, so that slow calls spread over the pool."""


class BatchFailed(Exception):
    """The call's batch hung or ended its process. Only a call by itself can show whether it was the cause."""


class CallBatches:
    """Gathers the calls that wait at the same time. Each gives what it would have given alone."""

    def __init__(self, pool: RewardPool, function: Callable[..., Any], processes: int) -> None:
        self._pool = pool
        self._function = function
        self._processes = processes
        self._waiting: deque[tuple[bytes, asyncio.Future[Any]]] = deque()
        self._senders: set[asyncio.Task[None]] = set()
        self._size = 1

    def call(self, *arguments: Any) -> asyncio.Future[Any]:
        """Return the future of `function(*arguments)`, which may raise `BatchFailed`."""
        future = asyncio.get_running_loop().create_future()
        # Pickled one by one, so that a reward which changes its task changes only its own copy.
        self._waiting.append((pickle.dumps(arguments), future))
        if len(self._senders) < self._processes:
            self._senders.add(asyncio.create_task(self._send_batches()))
        return future

    async def close(self) -> None:
        senders = list(self._senders)
        for sender in senders:
            sender.cancel()
        await asyncio.gather(*senders, return_exceptions=True)
        self._senders.clear()

    async def _send_batches(self) -> None:
        try:
            while self._waiting:
                taken = (self._waiting.popleft() for _ in range(min(self._size, len(self._waiting))))
                if batch := [(request, future) for request, future in taken if not future.done()]:
                    await self._send(batch)
        finally:
            self._senders.discard(asyncio.current_task())

    async def _send(self, batch: list[tuple[bytes, asyncio.Future[Any]]]) -> None:
        try:
            results = await self._pool.call(_call_each, self._function, [request for request, _ in batch])
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    is_the_cause = len(batch) == 1 or not isinstance(error, TimeoutError | DropGroup)
                    future.set_exception(error if is_the_cause else BatchFailed())
            return
        self._waiting.extendleft(reversed(batch[len(results) :]))
        if len(results) < len(batch):
            self._size = len(results)
        elif len(batch) >= self._size:
            self._size = min(2 * len(batch), _LARGEST_BATCH)
        for (_, future), result in zip(batch, results, strict=False):
            if not future.done():
                future.set_result(result)


def _call_each(function: Callable[..., Any], requests: list[bytes]) -> list[Any]:
    """Run in a process of the pool. Returns the results of the first calls, and of one at least."""
    results, end = [], time.monotonic() + _BATCH_TIME_S
    for request in requests:
        results.append(function(*pickle.loads(request)))
        if time.monotonic() > end:
            break
    return results
