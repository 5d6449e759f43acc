import asyncio

import pytest

from producers.rollouts.deadlines import Deadlines


async def test_a_deadline_stands_still_during_each_pause_and_keeps_the_time_it_had_left(monkeypatch):
    deadlines, now = Deadlines(paused=False), 0
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        async with deadlines.within(100) as timeout:
            seen = []
            for step_s, paused in (30, True), (500, True), (500, False), (20, False), (20, True), (1000, False):
                now += step_s
                deadlines.set_paused(paused)
                seen.append(timeout.when() and timeout.when() - now)

    assert seen == [None, None, 70, 50, None, 30]


async def test_a_deadline_set_during_a_pause_starts_when_the_pause_ends():
    deadlines = Deadlines(paused=True)

    async def wait():
        async with deadlines.within(0.01) as timeout:
            assert timeout.when() is None
            deadlines.set_paused(False)
            await asyncio.Future()

    with pytest.raises(TimeoutError):
        await wait()
