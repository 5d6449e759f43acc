"""Waiting on a condition, with a deadline that a loaded machine meets."""

import asyncio
import time


def wait_until(condition, timeout_s=120, what="a condition"):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(0.05)
    return value


async def eventually(condition, timeout_s=60):
    """The same, letting the event loop turn."""
    async with asyncio.timeout(timeout_s):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value
