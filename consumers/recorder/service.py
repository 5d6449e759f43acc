"""The recorder: it opens the log, copies every event and payload to the run directory, and trims the broker."""

import asyncio
import logging
from contextlib import aclosing

from bus.connection import Connection, connect
from bus.ledger import Ledger
from bus.log import Entry, Log
from bus.payloads import PayloadFiles
from bus.recording.segments import FORMAT, Record, Recording, SegmentWriter
from bus.service import Service
from bus.streams import Streams, create_streams, find_streams
from bus.task_rewards import TaskRewards
from consumers.recorder.payload_keeper import PayloadKeeper
from consumers.recorder.refill import plan_refill
from consumers.recorder.trimming import Retention, trim
from schemas.config.loading import dump_config, dump_shareable_config
from schemas.config.run import RunConfig
from schemas.events import BatchesBuilt, CheckpointSaved, PauseSet, RunConfigured, RunFinished
from schemas.runtime.files import write_atomically, writing
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.recorder")


async def record(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    heartbeat = Heartbeat("recorder", name, run_dir)
    run_dir.create()
    async with background(heartbeat.beat()), connect(config.bus, run_dir) as connection:
        if not run_dir.config.exists():
            with writing(run_dir.config):
                write_atomically(run_dir.config, dump_config(config).encode())
        streams, writer, recorded = await _open_log(
            connection, run_dir, RunConfigured(toml=dump_shareable_config(config))
        )
        service = Service(
            Ledger(holds_steps=False), streams, run_dir, resolve_mode(run_dir, config.max_steps), heartbeat
        )
        retention = Retention(config.recording.keep_steps, config.checkpoint.keep)
        task_rewards = TaskRewards(config.difficulty)
        task_rewards.load(run_dir)
        await _Recorder(service, writer, recorded, retention, task_rewards).run()


async def _open_log(
    connection: Connection, run_dir: RunDir, config: RunConfigured
) -> tuple[Streams, SegmentWriter, int]:
    """Continue the broker's log or refill it, and make `config` its config.

    Returns the streams, the segment to append to, and the last sequence that the recording already has.
    """
    recording = Recording(run_dir)
    streams = await find_streams(connection, run_dir.namespace)
    if tail := await asyncio.to_thread(recording.reopen):
        writer, header, last = tail
        sequence, digest = (last.sequence, last.digest) if last else (header.sequence, None)
        if streams and streams.epoch == header.epoch and await Log(streams).holds(sequence, digest):
            if header.format < FORMAT:
                writer = recording.begin_segment(streams.epoch, sequence)
            await _publish_if_new(Log(streams), config)
            return streams, writer, sequence

    # Planned first: if the recording cannot be read, what the broker still has is left alone.
    refill = await asyncio.to_thread(plan_refill, recording, PayloadFiles(run_dir))
    streams, sequence = await create_streams(connection, run_dir.namespace), 0
    log = Log(streams)
    for event in refill.events:
        sequence = await log.publish(event)
    writer = recording.begin_segment(streams.epoch, sequence, refill.abandoned)
    await _publish_if_new(log, config)
    await streams.open()
    logger.info("opened the log with %d recorded events", len(refill.events))
    if refill.abandoned:
        logger.warning("left out %d events whose payloads were lost; their groups run again", len(refill.abandoned))
    return streams, writer, sequence


async def _publish_if_new(log: Log, config: RunConfigured) -> None:
    last = await log.last(config.subject)
    if last is None or last.event != config:
        await log.publish(config)


class _Recorder:
    def __init__(
        self,
        service: Service[Ledger],
        writer: SegmentWriter,
        recorded: int,
        retention: Retention,
        task_rewards: TaskRewards,
    ) -> None:
        self._task_rewards = task_rewards
        self._service = service
        self._writer = writer
        self._recorded = recorded
        self._retention = retention
        self._payloads = PayloadKeeper(service.payloads, service.run_dir)

    async def run(self) -> None:
        async with aclosing(self._service.log.follow()) as batches:
            async for batch in batches:
                await self._record(batch)
                if self._service.run_finished():
                    logger.info("the run finished at step %d", self._service.ledger.finished_step)
                    return

    async def _record(self, batch: list[Entry]) -> None:
        service = self._service
        new = [
            entry for entry in batch if entry.sequence > self._recorded and not isinstance(entry.event, BatchesBuilt)
        ]
        self._payloads.note_recorded([entry.event for entry in batch if entry.sequence <= self._recorded])
        events = await self._payloads.keep([entry.event for entry in new])
        records = [
            Record(entry.time, event, entry.sequence, entry.digest) for entry, event in zip(new, events, strict=True)
        ]
        for entry in batch:
            service.ledger.apply(entry.sequence, entry.subject, entry.event)
            self._retention.note(entry.event)
            self._task_rewards.note(entry.event)
        if any(isinstance(entry.event, CheckpointSaved | RunFinished | PauseSet) for entry in batch):
            await asyncio.to_thread(self._append_durably, records)
            await trim(service, self._retention)
        elif records:
            self._writer.append(records)

    def _append_durably(self, records: list[Record]) -> None:
        """Sync the records last, so that a checkpoint is never on disk without what it rests on."""
        self._payloads.sync()
        self._task_rewards.save(self._service.run_dir)
        self._writer.append(records, durably=True)
