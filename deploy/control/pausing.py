"""`rollbus pause` and `rollbus resume`."""

import asyncio
import time

from bus.recording.reader import Recording
from deploy.console.status import read_status
from deploy.control.connecting import POLL_S, open_log
from schemas.config.loading import load_config
from schemas.errors import RunError
from schemas.events import EnginesReported, PauseSet
from schemas.runtime.live import config_in_use
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir

_TIMEOUT_S = 60


async def set_paused(run_dir: RunDir, paused: bool) -> str:
    """Pause or resume a run, wait for the engines and the recorder to follow, and return a line for the user."""
    if not read_status(run_dir).running or not run_dir.recording.exists():
        raise RunError(f"no training run is live in {run_dir.path}")
    config = load_config(config_in_use(run_dir))
    if not resolve_mode(run_dir, config.max_steps).generates:
        raise RunError("a replay generates nothing, so there is nothing to pause")
    word = "paused" if paused else "resumed"
    deadline = time.monotonic() + _TIMEOUT_S
    async with open_log(config.bus, run_dir, _TIMEOUT_S) as log:
        await log.publish(PauseSet(paused=paused))
        while time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
            report = await log.last(EnginesReported.topic)
            engines = report.event.engines if report and isinstance(report.event, EnginesReported) else []
            followed = all(engine.paused == paused for engine in engines if engine.label)
            if followed and await asyncio.to_thread(_is_recorded, run_dir, paused):
                return word
    return f"{word}, though an engine or the recorder has not followed yet; `rollbus status` says who waits for what"


def _is_recorded(run_dir: RunDir, paused: bool) -> bool:
    """Only a recorded pause outlasts the broker."""
    return Recording(run_dir).control().paused == paused
