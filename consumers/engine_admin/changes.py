"""Waiting for a condition on the fleet, without polling it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress


class Changes:
    """Whoever changes the fleet calls `wake`, and every waiter then tries its condition again."""

    def __init__(self) -> None:
        self._changed = asyncio.Event()

    def wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        """Wait until `condition` is true, or for `timeout_s`."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._changed.wait()

    async def until_changed(self, read: Callable[[], object], before: object, timeout_s: float) -> None:
        """Wait until `read()` differs from `before`, or for `timeout_s`."""
        await self.until(lambda: read() != before, timeout_s)
