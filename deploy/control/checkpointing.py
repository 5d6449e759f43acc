"""Asking the trainer of a live run for a checkpoint, and waiting until that is complete."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from bus.log import Log
from bus.recording.reader import Recording
from deploy.console.status import read_status
from deploy.console.trained_steps import last_trained_step
from deploy.console.wording import step_range
from deploy.control.connecting import POLL_S, open_log
from schemas.config.bus import BusConfig
from schemas.config.loading import load_config
from schemas.config.supervisor import SupervisorConfig
from schemas.errors import BusError, RollbusError, RunError
from schemas.events import CheckpointRequested, CheckpointSaved
from schemas.runtime.live import config_in_use, read_addresses, read_heartbeats
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses
from schemas.runtime.tasks import background

_LIVENESS_POLL_S = 2

logger = logging.getLogger("rollbus")
T = TypeVar("T")


class CheckpointTimeout(RunError):
    retryable = True


async def request_checkpoint(bus: BusConfig, run_dir: RunDir, timeout_s: float) -> bool:
    """Ask for a checkpoint after the present step, and return whether it is complete within `timeout_s`."""
    trained = last_trained_step(run_dir)
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            step = max(trained, await _with_log(partial(_ask, stopping=False), bus, run_dir, timeout_s))
            return await _request_through(lambda: step, bus, run_dir, timeout_s, stopping=False)
    return False


async def save_trained_steps(bus: BusConfig, run_dir: RunDir, timeout_s: float) -> bool:
    """Get the trained steps into the last checkpoint before a stop. Return whether it is complete within `timeout_s`."""
    step = last_trained_step(run_dir)

    def still_in_memory() -> int:
        """A trainer that restarts goes back to its checkpoint, and then the later steps are not there to save."""
        nonlocal step
        step = min(step, last_trained_step(run_dir))
        return step

    return await _request_through(still_in_memory, bus, run_dir, timeout_s, stopping=True)


async def checkpoint_now(run_dir: RunDir, timeout_s: float | None, say: Callable[[str], None]) -> None:
    """`rollbus checkpoint`. Raises `RunError` unless the steps trained so far end up in a checkpoint."""
    if not read_status(run_dir).running or not run_dir.recording.exists():
        raise RunError(f"no training run is live in {run_dir.path}")
    config = load_config(config_in_use(run_dir))
    timeout_s = timeout_s or config.supervisor.checkpoint_timeout_s or SupervisorConfig().checkpoint_timeout_s
    saved, trained = await complete_step(run_dir), last_trained_step(run_dir)
    if trained <= saved:
        since = f"since the checkpoint {run_dir.checkpoint(saved)}" if saved else "yet"
        say(f"nothing to save: no step has been trained {since}")
        return

    async def fail_if_the_run_ends() -> None:
        while read_status(run_dir).running or await is_saved(run_dir, trained):
            await asyncio.sleep(_LIVENESS_POLL_S)
        raise RunError(f"the run has stopped without a checkpoint of step {trained}")

    say(f"asking the trainer to checkpoint {step_range(saved + 1, trained)} after its present step")
    async with background(fail_if_the_run_ends()):
        if not await _request_through(lambda: trained, config.bus, run_dir, timeout_s, stopping=False):
            raise CheckpointTimeout(
                f"no checkpoint came in {timeout_s:g} s (--timeout). The run goes on, and may still answer the "
                "request; `rollbus status` says what the trainer waits for"
            )
    saved = await complete_step(run_dir)
    say(f"checkpoint of step {saved}: {run_dir.checkpoint(saved)}")


async def complete_step(run_dir: RunDir) -> int:
    """The step of the last complete checkpoint, or 0. It may take a while: it reads what was recorded since then."""
    return await asyncio.to_thread(Recording(run_dir).checkpoint_step)


async def is_saved(run_dir: RunDir, step: int) -> bool:
    """Whether `step` is in a complete checkpoint. The recording is read only once such a checkpoint is on the disk."""
    forget_misses(run_dir.checkpoints, below=run_dir.path)
    with suppress(OSError):  # NFS may fail a read of a file that is being replaced.
        return max(run_dir.saved_checkpoints(), default=0) >= step and await complete_step(run_dir) >= step
    return False


async def _request_through(
    step: Callable[[], int], bus: BusConfig, run_dir: RunDir, timeout_s: float, *, stopping: bool
) -> bool:
    """Ask until a checkpoint of `step()` or later is complete. Return False once `timeout_s` has passed."""

    async def keep_asking(log: Log) -> None:
        # Any checkpoint answers a request, also one of an earlier step that was being written.
        while True:
            if await _saved_step(log) < step():
                await _ask(log, stopping=stopping)
            await asyncio.sleep(POLL_S)

    try:
        async with asyncio.timeout(timeout_s), background(_with_log(keep_asking, bus, run_dir, timeout_s)):
            while not await is_saved(run_dir, step()):
                await asyncio.sleep(POLL_S)
    except TimeoutError:
        return False
    return True


async def _with_log(work: Callable[[Log], Awaitable[T]], bus: BusConfig, run_dir: RunDir, timeout_s: float) -> T:
    """Do `work`, and begin it again after any trouble with the broker, whose refill drops a request."""
    last_problem = None
    while True:
        try:
            if _has_broker(bus, run_dir):
                async with open_log(bus, run_dir, timeout_s) as log:
                    return await work(log)
        except (RollbusError, OSError) as error:  # The caller must get to stop its run, whatever fails here.
            if str(error) != last_problem:
                logger.warning("asking for the checkpoint again: %s", error)
            last_problem = str(error)
        await asyncio.sleep(POLL_S)


def _has_broker(bus: BusConfig, run_dir: RunDir) -> bool:
    """False while a launcher has yet to place its broker. Services that were started by hand use the default URL."""
    return bool(bus.url or read_addresses(run_dir) or read_heartbeats(run_dir))


async def _ask(log: Log, *, stopping: bool) -> int:
    """Publish a request, and return the step of the checkpoint that answers it."""
    request = await log.publish(CheckpointRequested(stopping=stopping))
    while await log.end(CheckpointSaved.topic) < request:
        if await log.end(CheckpointRequested.topic) < request:
            raise BusError("the broker has lost the request")
        await asyncio.sleep(POLL_S)
    return await _saved_step(log)


async def _saved_step(log: Log) -> int:
    entry = await log.last(CheckpointSaved.topic)
    return entry.event.step if entry and isinstance(entry.event, CheckpointSaved) else 0
