"""Asking the trainer of a live run for a checkpoint, as a job does near its time limit."""

import asyncio
import logging

from bus.log import Log
from bus.recording.reader import Recording
from deploy.control.connecting import open_log
from schemas.config.bus import BusConfig
from schemas.errors import BusError, RollbusError
from schemas.events import CheckpointRequested, CheckpointSaved
from schemas.runtime.live import read_addresses
from schemas.runtime.run_dir import RunDir

_POLL_S = 0.25

logger = logging.getLogger("rollbus")


async def request_checkpoint(bus: BusConfig, run_dir: RunDir, timeout_s: float) -> bool:
    """Ask for a checkpoint, and return whether a new one is in the recording on disk within `timeout_s`.

    A refill of the broker drops the request, so it is sent again after any trouble with the broker.
    """
    try:
        async with asyncio.timeout(timeout_s):
            while not bus.url and not read_addresses(run_dir):  # The launcher has not placed its broker yet.
                await asyncio.sleep(_POLL_S)
            await _request_until_recorded(bus, run_dir, timeout_s)
    except TimeoutError:
        return False
    return True


async def _request_until_recorded(bus: BusConfig, run_dir: RunDir, timeout_s: float) -> None:
    last_problem = None
    while True:
        try:
            async with open_log(bus, run_dir, timeout_s) as log:
                request = await log.publish(CheckpointRequested())
                await _wait_for_answer(log, request, run_dir)
            return
        except (RollbusError, OSError) as error:  # The caller must get to requeue its job, whatever fails here.
            if str(error) != last_problem:
                logger.warning("asking for the checkpoint again: %s", error)
            last_problem = str(error)
        await asyncio.sleep(_POLL_S)


async def _wait_for_answer(log: Log, request: int, run_dir: RunDir) -> None:
    """Wait until a checkpoint after the sequence `request` is recorded. The disk is read only once the log has one."""
    while True:
        saved = await log.last(CheckpointSaved.topic)
        if saved and isinstance(saved.event, CheckpointSaved) and saved.sequence > request:
            if await asyncio.to_thread(Recording(run_dir).checkpoint_step) >= saved.event.step:
                return
        elif await log.end(CheckpointRequested.topic) < request:
            raise BusError("the broker has lost the request")
        await asyncio.sleep(_POLL_S)
