"""Background tasks whose failures reach their owner."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from schemas.errors import first_error


@asynccontextmanager
async def background(*coroutines: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `coroutines` for the length of the block. If one fails, so does the block, with that error.

    If the block's task is cancelled at the same time, the cancellation wins. `asyncio.TaskGroup` alone drops it before
    Python 3.13, and a loop that retries after the error would then never end.
    """
    owner = asyncio.current_task()
    assert owner
    cancellations = owner.cancelling()
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            try:
                yield
            except Exception:
                # The block has already seen any earlier cancellation, and has answered it with this error.
                cancellations = owner.cancelling()
                raise
            for task in tasks:
                task.cancel()
            if tasks:
                # Left to the group's exit, a task that fails now would count as a cancellation of the owner.
                await asyncio.wait(tasks)
    except ExceptionGroup as errors:
        first = first_error(errors)
        if owner.cancelling() > cancellations:
            raise asyncio.CancelledError from first
        raise first from first.__cause__
