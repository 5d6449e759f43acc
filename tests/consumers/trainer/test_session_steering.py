"""A session under `rollbus set`."""

import asyncio
import threading

import pytest

from schemas.errors import RunError
from schemas.events import SettingChange, SettingsChanged
from schemas.runtime.live import loop_follows_settings
from tests.consumers.trainer.sessions import Crash, loop

RATE = SettingChange(step=2, key="trainer.lr", value=0.5, configured=0.002)


async def change(service, *changes):
    await service.reach(await service.log.publish(SettingsChanged(changes=list(changes))))


@pytest.mark.parametrize(("configured", "steered"), [(4, 3), (2, 4)])
async def test_every_rank_has_each_steps_settings_and_ends_at_the_changed_last_step(running, configured, steered):
    # In place of a step's collectives. Without it rank 0 could end the run before rank 1's last share is built.
    barrier = threading.Barrier(2, timeout=60)

    def rates(session):
        seen = []
        for step in session.steps():
            seen.append(session.step_config.trainer.lr)
            barrier.wait()
            session.report(step, {})
        return seen

    async with running(f"max_steps={configured}", "trainer.ranks=2") as (service, train):
        await change(service, RATE, SettingChange(step=2, key="max_steps", value=steered, configured=configured))
        seen = await asyncio.gather(train(rates, rank=0), train(rates, rank=1))

    assert seen == 2 * [[0.002] + [0.5] * (steered - 1)]
    assert (service.ledger.finished_step, service.ledger.finished_early) == (steered, False)
    assert service.run_finished()


async def test_a_trainer_restarts_from_a_checkpoint_past_the_configured_last_step(running):
    async with running("max_steps=1") as (service, train):
        await change(service, SettingChange(step=1, key="max_steps", value=4, configured=1))
        with pytest.raises(Crash):
            await train(lambda session: loop(session, crash_after=3))
        assert not service.run_finished()

        assert [step.number for step in await train(loop)] == [3, 4]
    assert service.run_finished()


async def test_a_loop_that_ignores_a_changed_rate_is_stopped_and_one_that_reads_it_says_so(running, run_dir):
    async with running("trainer.loop=mine:train") as (service, train):
        await change(service, RATE)
        with pytest.raises(RunError, match=r"for step 2, and trainer\.loop has ignored that"):
            await train(loop)
        assert not loop_follows_settings(run_dir, "mine:train")

        await train(lambda session: session.step_config and loop(session))

    assert loop_follows_settings(run_dir, "mine:train")
