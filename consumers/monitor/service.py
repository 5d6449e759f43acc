"""The monitor: a summary of the log for people. Training never waits for it."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from bus.ledger import Ledger
from bus.log import Entry
from bus.service import Service
from consumers.monitor.feed import Feed, Point
from consumers.monitor.run_warnings import RunWarnings
from consumers.monitor.sinks import Sink
from schemas.config.run import RunConfig
from schemas.config.steering import changes_at, describe_change, standing_changes
from schemas.events import DamageFound, EnginesReported, Evaluated, PauseSet, Rewound, StepTrained
from schemas.runtime.live import EngineProgress, Progress, write_progress
from schemas.runtime.run_dir import RunDir

logger = logging.getLogger("rollbus.monitor")

_WRITE_INTERVAL_S = 0.25
_COMING_CHANGES_SHOWN = 5
_RECENT_STEPS = 20
_LONG_ENOUGH_TO_JUDGE_S = 5


@contextmanager
def feeding_sinks(
    sinks: Mapping[str, Callable[[], Sink]], run_dir: RunDir, stop_timeout_s: float
) -> Iterator[Callable[[Service[Ledger], Entry], None]]:
    """Yield an observer that sends the log's metrics to `sinks`. On exit they get most of the timeout to catch up."""
    feeds = {
        name: Feed(name, open_sink, None if name == "prometheus" else run_dir.sink_cursor(name))
        for name, open_sink in sinks.items()
    }

    def observe(service: Service[Ledger], entry: Entry) -> None:
        event = entry.event
        if isinstance(event, StepTrained | Evaluated):
            metrics = {name: value for name, value in event.metrics.items() if value is not None and name != "step"}
            if isinstance(event, StepTrained):
                metrics |= {f"dropped/{reason}": count for reason, count in service.ledger.dropped.items()}
            for feed in feeds.values():
                feed.put(Point(event.topic, event.step, metrics))
        elif isinstance(event, Rewound):
            for feed in feeds.values():
                feed.rewind(event)

    try:
        yield observe
    finally:
        deadline = time.monotonic() + 0.9 * stop_timeout_s
        for feed in feeds.values():
            feed.finish()
        for name, feed in feeds.items():
            if not feed.join(max(deadline - time.monotonic(), 0)):
                logger.warning("%s has not taken the last metrics; metrics.jsonl has them all", name)


async def monitor(service: Service[Ledger], config: RunConfig) -> None:
    """Keep the run's progress file up to date with the log, until cancelled."""
    recent: deque[Entry] = deque(maxlen=_RECENT_STEPS)

    last_truncation = _truncation(service.ledger.trained)
    warnings = RunWarnings()
    have_served = {engine.name for engine in service.ledger.engines if engine.label}

    def track_steps(entry: Entry) -> None:
        nonlocal last_truncation
        warnings.note(entry.event)
        if isinstance(entry.event, StepTrained):
            last_truncation = _truncation(entry.event) or last_truncation
            recent.append(entry)
        elif isinstance(entry.event, PauseSet):
            recent.clear()
        elif isinstance(entry.event, EnginesReported):
            have_served.update(engine.name for engine in entry.event.engines if engine.label)

    def write() -> None:
        with suppress(OSError):
            progress = _summarise(service, recent, last_truncation, have_served)
            changed = _changed_settings(service.ledger, config)
            write_progress(service.run_dir, replace(progress, warnings=warnings.lines(), changed_settings=changed))

    service.observers.append(track_steps)
    try:
        async for entry in service.log.read(DamageFound.topic):  # A refill has put these there before anybody joined.
            warnings.note(entry.event)
        while True:
            seen = service.ledger.sequence
            write()
            await asyncio.sleep(_WRITE_INTERVAL_S)
            await service.reach(seen + 1)
    finally:
        write()


def _changed_settings(ledger: Ledger, config: RunConfig) -> list[str]:
    """Describe the changes that the next step to be trained has, and the first of those that are still to come."""
    step = (ledger.trained.step if ledger.trained else 0) + 1
    to_come = [change for change in standing_changes(config, ledger.settings) if change.step > step]
    soonest = sorted(to_come, key=lambda change: change.step)[:_COMING_CHANGES_SHOWN]
    return [describe_change(change) for change in (*changes_at(config, ledger.settings, step), *soonest)]


def _truncation(trained: StepTrained | None) -> tuple[int, float] | None:
    """The step and the share of its samples that were cut, if any were."""
    if trained and (share := trained.metrics.get("truncated")):
        return trained.step, share
    return None


def _summarise(
    service: Service[Ledger], recent: deque[Entry], last_truncation: tuple[int, float] | None, have_served: set[str]
) -> Progress:
    """Summarise the run's progress. `recent` has the entries of the latest trained steps."""
    ledger, max_steps = service.ledger, service.last_step()
    step = ledger.trained.step if ledger.trained else 0
    seconds = recent[-1].time - recent[0].time if recent else 0
    since_the_first = [entry.event.metrics for entry in list(recent)[1:] if isinstance(entry.event, StepTrained)]
    tokens = sum(metrics.get("tokens") or 0 for metrics in since_the_first)
    # A step also waits while the trainer is still busy with the one before, which costs nothing.
    idle_s = sum(min(each.get("straggler_wait_s") or 0, each.get("data_wait_s") or 0) for each in since_the_first)
    return Progress(
        step=step,
        max_steps=max_steps,
        seconds_left=(max_steps - step) * seconds / (len(recent) - 1) if seconds > 0 else None,
        tokens_per_s=tokens / seconds if seconds > 0 else None,
        metrics=dict(ledger.trained.metrics) if ledger.trained else {},
        opened=ledger.opened,
        pending=ledger.pending,
        dropped=dict(ledger.dropped),
        engines=[
            EngineProgress(engine.name, engine.label, engine.problem, engine.name not in have_served)
            for engine in ledger.engines
        ],
        paused=ledger.paused,
        straggler_share=idle_s / seconds if seconds >= _LONG_ENOUGH_TO_JUDGE_S else 0,
        ended_because=ledger.ends_run,
        last_truncation=last_truncation,
        evaluation={"step": ledger.evaluated.step, **ledger.evaluated.metrics} if ledger.evaluated else {},
    )
