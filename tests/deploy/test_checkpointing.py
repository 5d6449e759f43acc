"""A request for a checkpoint, with a real broker and recorder. The test answers in the trainer's place."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from bus.recording.reader import Recording
from consumers.recorder.service import record
from deploy.console.trained_steps import last_trained_step
from deploy.control.checkpointing import request_checkpoint, save_trained_steps
from deploy.control.connecting import open_log
from schemas.events import CheckpointRequested, CheckpointSaved
from schemas.runtime.tasks import background
from tests.deploy.launching import rollbus, write_metrics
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

    def start(timeout_s=60, how=request_checkpoint):
        tasks.append(asyncio.create_task(how(make_config().bus, run_dir, timeout_s)))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_request(log, after=0):
    async with asyncio.timeout(60):
        while await log.end(CheckpointRequested.topic) <= after:
            await asyncio.sleep(0.01)


@pytest.fixture
def checkpoint(run_dir):
    def checkpoint(step):
        run_dir.checkpoint(step).mkdir(parents=True)
        return CheckpointSaved(step=step, path=run_dir.relative(run_dir.checkpoint(step)))

    return checkpoint


async def test_an_earlier_checkpoint_is_no_answer(recorder, request_one, run_dir, checkpoint):
    async with recorder() as log:
        await log.publish(checkpoint(1))
        await eventually(lambda: Recording(run_dir).ledger().checkpoint_step == 1)

        assert await request_one(timeout_s=1) is False


async def test_a_checkpoint_answers_only_once_it_is_recorded(recorder, request_one, make_config, run_dir, checkpoint):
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


async def test_the_request_is_sent_again_to_a_refilled_broker(recorder, request_one, broker, checkpoint):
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


async def test_a_checkpoint_of_an_earlier_step_that_was_being_written_is_not_enough(
    recorder, request_one, run_dir, checkpoint
):
    write_metrics(run_dir.path, 5)
    async with recorder() as log:
        saving = request_one(how=save_trained_steps)
        await wait_for_request(log)

        await wait_for_request(log, after=await log.publish(checkpoint(3)))
        assert not saving.done()
        await log.publish(checkpoint(5))

        assert await saving is True


async def test_steps_that_a_restarted_trainer_has_lost_are_not_waited_for(recorder, request_one, run_dir):
    write_metrics(run_dir.path, 5)
    async with recorder() as log:
        saving = request_one(how=save_trained_steps)
        await wait_for_request(log)

        write_metrics(run_dir.path, 0)

        assert await saving is True


@pytest.mark.parametrize("padding", [0, 100_000])
def test_the_last_trained_step_is_that_of_the_last_whole_line(run_dir, padding):
    lines = [b'{"step": %d, "note": "%s"}\n' % (step, b"x" * padding) for step in (1, 2, 3)]
    assert last_trained_step(run_dir) == 0

    for whole in range(3):
        for torn in b"", lines[whole][:-1], bytes(50_000):
            run_dir.metrics.write_bytes(b"".join(lines[:whole]) + torn)
            assert last_trained_step(run_dir) == whole


def test_the_command_refuses_a_run_that_is_not_live(run_dir):
    run_dir.live.mkdir()

    assert "no training run is live" in rollbus("checkpoint", run_dir.path, code=2)
