import asyncio
import math

import pytest
from msgspec.structs import replace

from consumers.trainer.client.divergence import Diverged, NonFiniteReplies, explain
from schemas.engine_api import NOT_FINITE
from schemas.errors import RunError
from schemas.events import EngineState, GroupDropped, SettingChange
from tests.consumers.trainer.sessions import writing
from tests.groups import fake_group
from tests.waiting import eventually

NAN_REPLY = GroupDropped(group=9, env="e", task=0, reason="bad_reply", detail=f"its logits are {NOT_FINITE}")


def skipping(steps, metrics):
    def loop(session):
        for step in session.steps():
            session.report(step, metrics if step.number in steps else {"grad_norm": 1.0})
            if session.checkpoint_due(step.number):
                session.save_checkpoint(step.number, writing("state"))

    return loop


@pytest.mark.parametrize("metrics", [{"update_skipped": 1}, {"grad_norm": math.nan}])
async def test_skips_in_a_row_stop_the_run_and_displace_no_checkpoint(running, run_dir, metrics):
    async with running("checkpoint.every=1", "trainer.max_skipped_updates=2") as (service, train):
        with pytest.raises(RunError, match="diverged: the gradients of 2 updates in a row, from step 3") as raised:
            await train(skipping({3, 4}, metrics))

    assert list(run_dir.saved_checkpoints()) == [1, 2]
    assert f"last good checkpoint is {run_dir.checkpoint(1)}." in str(raised.value)
    assert f"delete {run_dir.checkpoint(2)}, and resume" in str(raised.value)
    assert not raised.value.retryable
    assert not service.run_finished()


async def test_a_single_skip_only_puts_a_checkpoint_off(running, run_dir):
    async with running("trainer.max_skipped_updates=2") as (service, train):
        await train(skipping({2, 4}, {"update_skipped": 1}))

    assert list(run_dir.saved_checkpoints()) == [3, 4]
    assert service.run_finished()


async def test_engines_that_compute_only_nan_stop_a_trainer_that_waits_for_data(running):
    async with running(groups=[]) as (service, train):
        training = asyncio.create_task(train(lambda session: next(session.steps())))
        await eventually(lambda: service.ledger.model)
        for _ in range(32):
            await service.log.publish(NAN_REPLY)

        with pytest.raises(RunError, match=r"diverged: the engines' logits .* There is no good checkpoint"):
            await training


def test_a_task_that_overflows_by_itself_is_no_divergence(run_dir):
    replies, finished = NonFiniteReplies(), fake_group(0).unstored()
    for event in ([NAN_REPLY] * 31 + [finished]) * 3 + [NAN_REPLY] * 31:
        replies.note(event, 7)

    with pytest.raises(Diverged) as raised:
        replies.note(NAN_REPLY, 8)

    run_dir.checkpoint(5).mkdir(parents=True)
    assert str(explain("NaN", raised.value.step, run_dir)).endswith("; then resume the run")
    raised_rate = [SettingChange(step=6, key="trainer.lr", value=0.5, configured=0.002)]
    assert "has made trainer.lr = 0.5 from step 6" in str(explain("NaN", 7, run_dir, raised_rate))


def test_engines_that_give_nan_are_no_divergence_until_most_of_the_runs_own_do():
    names = ["engine-0", "engine-1", "engine-2", *(f"joined-1-{rank}" for rank in range(4))]
    engines = [EngineState(name, "7-0000abcd", joined="joined" in name) for name in names]
    replies = NonFiniteReplies()

    def nan_from(name):  # Each group has had answers from every engine, as under round robin.
        return replace(NAN_REPLY, engines=names, detail=f"{name}: {NAN_REPLY.detail}")

    for name in names[2:] * 20:
        replies.note(nan_from(name), 7, engines)

    with pytest.raises(Diverged):
        replies.note(nan_from("engine-0"), 7, engines)
