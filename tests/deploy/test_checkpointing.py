"""A job's request for a checkpoint, with a real broker and recorder. The test answers in the trainer's place."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from bus.recording.reader import Recording
from consumers.recorder.service import record
from deploy.control.checkpointing import request_checkpoint
from deploy.control.connecting import open_log
from schemas.events import CheckpointRequested, CheckpointSaved
from schemas.runtime.tasks import background
from tests.waiting import eventually


@pytest.fixture
def recorder(make_config, run_dir):
    """`async with recorder() as log`. The recorder stops at the end of the block."""

    @asynccontextmanager
    async def recorder():
        config = make_config()
        async with background(record(config, run_dir, None)), open_log(config.bus, run_dir, 60) as log:
            yield log

    return recorder


@pytest.fixture
async def request_one(make_config, run_dir):
    tasks = []

    def start(timeout_s=60):
        tasks.append(asyncio.create_task(request_checkpoint(make_config().bus, run_dir, timeout_s)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_request(log):
    async with asyncio.timeout(60):
        while not await log.last(CheckpointRequested.topic):
            await asyncio.sleep(0.01)


def checkpoint(step):
    return CheckpointSaved(step=step, path=f"checkpoints/{step}")


async def test_an_earlier_checkpoint_is_no_answer(recorder, request_one, run_dir):
    async with recorder() as log:
        await log.publish(checkpoint(1))
        await eventually(lambda: Recording(run_dir).ledger().checkpoint_step == 1)

        assert await request_one(timeout_s=1) is False


async def test_a_checkpoint_answers_only_once_it_is_recorded(recorder, request_one, make_config, run_dir):
    async with recorder() as log:
        request = request_one()
        await wait_for_request(log)
    async with open_log(make_config().bus, run_dir, 60) as log:
        await log.publish(checkpoint(1))

    await asyncio.wait([request], timeout=1)
    assert not request.done()
    async with recorder():
        assert await request is True
        assert Recording(run_dir).ledger().checkpoint_step == 1


async def test_the_request_is_sent_again_to_a_refilled_broker(recorder, request_one, broker):
    async with recorder() as log:
        request = request_one()
        await wait_for_request(log)
    broker.kill(lose_store=True)
    broker.start()

    async with recorder() as log:
        await wait_for_request(log)
        await log.publish(checkpoint(1))

        assert await request is True


async def test_the_wait_ends_when_the_broker_stays_away(request_one, broker):
    broker.kill()

    assert await request_one(timeout_s=0.5) is False
