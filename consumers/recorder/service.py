"""The recorder: it opens the log, copies every event and payload to the run directory, and trims the broker."""

import asyncio
import logging
import time
from contextlib import aclosing

from bus.connection import connect
from bus.ledger import Ledger
from bus.log import Entry
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.service import Service
from bus.task_rewards import TaskRewards
from consumers.recorder.opening import open_log
from consumers.recorder.payload_keeper import PayloadKeeper
from consumers.recorder.trimming import Retention, trim
from schemas.config.loading import dump_config, dump_shareable_config
from schemas.config.run import RunConfig
from schemas.events import BatchesBuilt, CheckpointSaved, DamageFound, PauseSet, RunConfigured, RunFinished
from schemas.runtime.files import write_atomically, writing
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.recorder")
_SYNC_GAP_S = 1
"""The recording is synced after each step, but not more often than this."""


async def record(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    heartbeat = Heartbeat("recorder", name, run_dir)
    run_dir.create()
    async with background(heartbeat.beat()), connect(config.bus, run_dir) as connection:
        if not run_dir.config.exists():
            with writing(run_dir.config):
                write_atomically(run_dir.config, dump_config(config).encode())
        configured, must_refill = RunConfigured(toml=dump_shareable_config(config)), False
        while True:
            streams, writer = await open_log(connection, run_dir, configured, must_refill=must_refill)
            service = Service(
                Ledger(holds_steps=False), streams, run_dir, resolve_mode(run_dir, config.max_steps), heartbeat
            )
            retention = Retention(writer.recording, config.recording.keep_steps, config.checkpoint.keep)
            task_rewards = TaskRewards(config.difficulty)
            task_rewards.load(run_dir)
            await _Recorder(service, writer, retention, task_rewards).run()
            if service.run_finished():
                logger.info("the run finished at step %d", service.ledger.finished_step)
                return
            must_refill = True


class _Recorder:
    def __init__(
        self, service: Service[Ledger], writer: RecordingWriter, retention: Retention, task_rewards: TaskRewards
    ) -> None:
        self._task_rewards = task_rewards
        self._service = service
        self._writer = writer
        self._recorded = writer.recording.index.progress.sequence
        """The last entry that an earlier recorder recorded, or that the refill published."""
        self._retention = retention
        self._payloads = PayloadKeeper(service.payloads, service.run_dir)
        self._synced_at = time.monotonic()

    async def run(self) -> None:
        """Record until the run is finished, or until a service reports damage, which takes a refill."""
        async with aclosing(self._service.log.follow()) as batches:
            async for batch in batches:
                await self._record(batch)
                is_damaged = any(isinstance(entry.event, DamageFound) and not entry.event.mended for entry in batch)
                if is_damaged or self._service.run_finished():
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
            self._task_rewards.note(entry.event)
        if any(isinstance(entry.event, CheckpointSaved | RunFinished | PauseSet) for entry in batch):
            await asyncio.to_thread(self._task_rewards.save, service.run_dir)
            await asyncio.to_thread(self._append_durably, records)
            await trim(service, self._retention)
        elif records and self._writer.sync_is_due and time.monotonic() > self._synced_at + _SYNC_GAP_S:
            await asyncio.to_thread(self._append_durably, records)
        elif records:
            self._writer.append(records)

    def _append_durably(self, records: list[Record]) -> None:
        """Sync the records last, so that a checkpoint is never on disk without what it rests on."""
        self._payloads.sync()
        self._writer.append(records)
        self._writer.sync()
        self._synced_at = time.monotonic()
