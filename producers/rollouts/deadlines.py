"""Deadlines that stand still while an operator has the run paused."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class Deadlines:
    def __init__(self, *, paused: bool) -> None:
        self._paused = paused
        self._left_s: dict[asyncio.Timeout, float] = {}
        """Every open deadline, with the time that it had left when it last stopped."""

    @asynccontextmanager
    async def within(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(None if self._paused else seconds) as timeout:
            self._left_s[timeout] = seconds
            try:
                yield timeout
            finally:
                del self._left_s[timeout]

    def set_paused(self, paused: bool) -> None:
        if paused == self._paused:
            return
        self._paused, now = paused, asyncio.get_running_loop().time()
        for timeout, left_s in self._left_s.items():
            if not timeout.expired():
                if (when := timeout.when()) is not None:
                    self._left_s[timeout] = when - now
                timeout.reschedule(None if paused else now + left_s)
