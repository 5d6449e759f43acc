"""The monitor: a summary of the log for people. Training never waits for it."""

import asyncio
from collections import deque
from contextlib import suppress

from bus.log import Entry
from bus.service import Service
from schemas.events import PauseSet, StepTrained
from schemas.live import EngineProgress, Progress, write_progress

_EVERY_S = 0.25
_RECENT_STEPS = 20


async def monitor(service: Service) -> None:
    recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_STEPS)

    def note(entry: Entry) -> None:
        if isinstance(entry.event, StepTrained):
            recent.append((entry.time, entry.event.metrics.get("tokens") or 0))
        elif isinstance(entry.event, PauseSet):
            recent.clear()

    def write() -> None:
        with suppress(OSError):
            write_progress(service.run_dir, _summarise(service, recent))

    service.observers.append(note)
    try:
        while True:
            seen = service.ledger.sequence
            write()
            await asyncio.sleep(_EVERY_S)
            await service.reach(seen + 1)
    finally:
        write()


def _summarise(service: Service, recent: deque[tuple[float, float]]) -> Progress:
    """`recent` has the time and the tokens of the latest steps."""
    ledger, max_steps = service.ledger, service.last_step
    step = ledger.trained.step if ledger.trained else 0
    seconds = recent[-1][0] - recent[0][0] if recent else 0
    return Progress(
        step=step,
        max_steps=max_steps,
        seconds_left=(max_steps - step) * seconds / (len(recent) - 1) if seconds > 0 else None,
        tokens_per_s=sum(tokens for _, tokens in list(recent)[1:]) / seconds if seconds > 0 else None,
        metrics=dict(ledger.trained.metrics) if ledger.trained else {},
        opened=ledger.opened,
        pending=ledger.pending,
        dropped=dict(ledger.dropped),
        engines=[EngineProgress(engine.name, engine.label) for engine in ledger.engines],
        paused=ledger.paused,
    )
