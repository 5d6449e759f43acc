"""Reporting a damaged file to the recorder, which mends the run by replacing the log."""

import asyncio
import logging
from pathlib import Path
from typing import NoReturn

from bus.ledger import LedgerPart
from bus.service import Service
from schemas.errors import RunError
from schemas.events import DamageFound

logger = logging.getLogger("rollbus")
_LOOK_AGAIN_S = 0.5


async def report_damage(service: Service[LedgerPart], path: Path, problem: str, timeout_s: float) -> NoReturn:
    """Publish `DamageFound`, and raise `LogReplaced` once the recorder has answered, or `RunError` after `timeout_s`."""
    logger.error("%s", problem)
    await service.log.publish(DamageFound(path=service.run_dir.relative(path), problem=problem))
    deadline = asyncio.get_running_loop().time() + timeout_s
    with service.heartbeat.waiting_for("the recorder to work round a damaged file"):
        while asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_LOOK_AGAIN_S)
            await service.log.streams.last_sequence()
    raise RunError(f"{problem}; waited {timeout_s:g} s (supervisor.startup_timeout_s) for the recorder to mend that")
