"""A request for a checkpoint that comes while the trainer waits."""

import asyncio
import threading

import pytest

from consumers.trainer.client.snapshot import Snapshot
from schemas.events import CheckpointRequested, Evaluated
from tests.consumers.trainer.sessions import GROUPS, Crash, Disk, metrics, waits_for, watch, writing
from tests.groups import publish_groups
from tests.waiting import eventually

EVALUATING = "env.reverse.holdout=2", "eval.every=4", "checkpoint.every=4"


def answering_loop(saves):
    def loop(session):
        def checkpoint_if_due(step):
            if session.checkpoint_due(step):
                saves.append(step)
                session.save_checkpoint(step, writing("state"))

        session.publish_weights(0, writing("weights"))
        for step in session.steps(checkpoint_if_due):
            session.report(step, {})
            session.publish_snapshot(step.number, Disk().snapshot("weights"))
            checkpoint_if_due(step.number)

    return loop


async def test_each_request_is_answered_without_data_and_during_an_evaluation_by_one_write(running, run_dir):
    async def request(step, answers):
        await service.log.publish(CheckpointRequested())
        await eventually(lambda: seen.count(f"checkpoint {step}") == answers)

    saves = []
    async with running(*EVALUATING, groups=GROUPS[:2]) as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(answering_loop(saves)))
        await eventually(
            lambda: "step 2" in seen and waits_for(run_dir, "evaluator to finish with the weights of step 0")
        )
        await request(2, 1)
        await request(2, 2)
        assert service.ledger.wanted.step == 0

        await service.log.publish(Evaluated(label=service.ledger.wanted.label, metrics={}))
        await publish_groups(service, GROUPS[2:])
        await eventually(lambda: "checkpoint 4" in seen)
        await request(4, 2)
        await service.log.publish(Evaluated(label=service.ledger.wanted.label, metrics={}))
        await training

    assert saves == [2, 4]
    assert [each for each in seen if "weights" in each] == [f"weights {step}" for step in range(5)]
    assert metrics(run_dir)[2]["eval_wait_s"] > 0


async def test_a_regular_checkpoint_waits_for_the_evaluations_before_it_until_one_is_requested(running, run_dir):
    async with running(*EVALUATING) as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(Disk().loop))
        await eventually(lambda: run_dir.checkpoint(4).exists() and waits_for(run_dir, "evaluator"))
        assert service.ledger.checkpoint is None

        await service.log.publish(CheckpointRequested())
        await eventually(lambda: "checkpoint 4" in seen)
        for step in 0, 4:
            await eventually(lambda step=step: service.ledger.wanted.step == step)
            await service.log.publish(Evaluated(label=service.ledger.wanted.label, metrics={}))
        await training


async def test_no_step_is_reported_after_the_checkpoint_of_a_run_that_is_stopping(running, run_dir):
    stopped = threading.Event()

    def crash_when_stopped(_):
        stopped.wait(60)
        raise Crash

    def loop(session):
        def checkpoint(step):
            session.save_checkpoint(step, writing("state"))
            session.publish_snapshot(step, lambda: Snapshot(crash_when_stopped))  # In the launcher's place.

        for step in session.steps(checkpoint):
            session.report(step, {})

    async with running(groups=GROUPS[:1]) as (service, train):
        seen = watch(service)
        training = asyncio.create_task(train(loop))
        await eventually(lambda: "step 1" in seen)
        await service.log.publish(CheckpointRequested(stopping=True))
        await eventually(lambda: "checkpoint 1" in seen)

        await publish_groups(service, GROUPS[1:])
        await eventually(lambda: waits_for(run_dir, "the launcher to stop the run"))
        stopped.set()

        with pytest.raises(Crash):
            await training
    assert [line["step"] for line in metrics(run_dir)] == [1]
