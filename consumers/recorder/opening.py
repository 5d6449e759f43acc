"""Opening the run's log: going on with the broker's, or refilling the broker from the recording."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator

from bus.connection import Connection
from bus.log import Log
from bus.payload_files import PayloadFiles
from bus.recording.catch_up import require_caught_up
from bus.recording.reader import Recording
from bus.recording.writer import RecordingWriter
from bus.streams import Streams, create_streams, find_streams
from consumers.recorder.refill import plan_refill
from schemas.events import Event, RunConfigured
from schemas.runtime.run_dir import RunDir

logger = logging.getLogger("rollbus.recorder")
Observe = Callable[[int, Event], None]


async def open_log(
    connection: Connection, run_dir: RunDir, config: RunConfigured, on_refilled: Observe, *, must_refill: bool = False
) -> tuple[Streams, RecordingWriter]:
    """Open the log, with `config` as its config. Returns its streams, and the writer that goes on recording them.

    `on_refilled` gets each event that a refill puts on the log, with its sequence, so that none has to be read back.
    """
    recording = Recording(run_dir)
    index = await asyncio.to_thread(lambda: recording.index)
    progress = index.progress
    streams = None if must_refill or index.lost_tail else await find_streams(connection, run_dir.namespace)
    if streams and streams.epoch == progress.epoch and await Log(streams).holds(progress.sequence, progress.digest):
        writer = RecordingWriter(recording)
        if not writer.can_append:
            writer.begin_segment(streams.epoch, progress.sequence)
        await _publish_if_new(Log(streams), config)
        return streams, writer
    return await _refill(connection, recording, config, on_refilled)


async def _refill(
    connection: Connection, recording: Recording, config: RunConfigured, observe: Observe
) -> tuple[Streams, RecordingWriter]:
    # Planned first: if the recording cannot be read, what the broker still has is left alone.
    refill = await asyncio.to_thread(plan_refill, recording, PayloadFiles(recording.run_dir))
    streams = await create_streams(connection, recording.run_dir.namespace)
    log = Log(streams)
    sequence = await log.fill(_observed(refill.events(), observe))
    writer = RecordingWriter(recording).begin_segment(streams.epoch, sequence, refill.abandoned)
    require_caught_up(recording)  # Only now, so that the next launcher knows of a checkpoint that was given up.
    await _publish_if_new(log, config)
    for damage in refill.damage:
        logger.warning("%s", damage.problem)
        await log.publish(damage)
    await streams.open()
    logger.info("opened the log with %d recorded events", sequence)
    return streams, writer


def _observed(events: Iterable[Event], observe: Observe) -> Iterator[Event]:
    for sequence, event in enumerate(events, start=1):
        observe(sequence, event)
        yield event


async def _publish_if_new(log: Log, config: RunConfigured) -> None:
    last = await log.last(config.subject)
    if last is None or last.event != config:
        await log.publish(config)
