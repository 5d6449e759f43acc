"""The recorder: it opens the log, copies every event and payload to the run directory, and trims the broker."""

import asyncio
import logging
import time
from contextlib import aclosing

import msgspec

from bus.connection import connect
from bus.ledger import Ledger
from bus.log import Entry
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.service import Service
from bus.task_rewards import TaskRewards
from consumers.recorder.opening import open_log
from consumers.recorder.payload_keeper import PayloadKeeper, payload_files
from consumers.recorder.trimming import Retention, trim
from schemas.config.loading import dump_config, dump_shareable_config
from schemas.config.run import RunConfig
from schemas.events import (
    BatchesBuilt,
    CheckpointSaved,
    DamageFound,
    Event,
    PauseSet,
    RunConfigured,
    RunFinished,
    SettingsChanged,
    TasksOrdered,
)
from schemas.runtime.files import write_atomically, writing
from schemas.runtime.heartbeat import Heartbeat
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shared_files import forget_misses
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.recorder")
_SYNC_GAP_S = 1
"""The recording is synced after each step, but not more often than this."""
_SYNCED_AT_ONCE = CheckpointSaved, RunFinished, PauseSet, SettingsChanged, TasksOrdered


async def record(config: RunConfig, run_dir: RunDir, name: str | None) -> None:
    heartbeat = Heartbeat("recorder", name, run_dir)
    run_dir.create()
    async with background(heartbeat.beat()), connect(config.bus, run_dir) as connection:
        if not run_dir.config.exists():
            with writing(run_dir.config):
                write_atomically(run_dir.config, dump_config(config).encode())
        configured = RunConfigured(toml=dump_shareable_config(config), code=_launched_code(run_dir))
        must_refill = False
        while True:
            state = _State(config, run_dir)
            streams, writer = await open_log(
                connection, run_dir, configured, state.note_refilled, must_refill=must_refill
            )
            service = Service(state.ledger, streams, run_dir, resolve_mode(run_dir, config.max_steps), heartbeat)
            checkpoint = config.checkpoint
            retention = Retention(writer.recording, config.recording.keep_steps, checkpoint.keep, checkpoint.keep_every)
            await _Recorder(service, writer, retention, state).run()
            if service.run_finished():
                logger.info("the run finished at step %d", service.ledger.finished_step)
                return
            must_refill = True


def _launched_code(run_dir: RunDir) -> dict[str, str]:
    forget_misses(run_dir.launched_code, below=run_dir.path)
    if not run_dir.launched_code.exists():  # The services were started by hand.
        return {}
    return msgspec.json.decode(run_dir.launched_code.read_bytes(), type=dict[str, str])


class _State:
    """What the recorder knows of one log."""

    def __init__(self, config: RunConfig, run_dir: RunDir) -> None:
        self.ledger = Ledger(holds_steps=False)
        self.task_rewards = TaskRewards(config.difficulty)
        self.task_rewards.load(run_dir)
        self.refilled_files: set[str] = set()

    def note_refilled(self, sequence: int, event: Event) -> None:
        self.ledger.apply(sequence, event.subject, event)
        self.task_rewards.note(event)
        self.refilled_files |= payload_files([event])


class _Recorder:
    def __init__(self, service: Service[Ledger], writer: RecordingWriter, retention: Retention, state: _State) -> None:
        self._task_rewards = state.task_rewards
        self._service = service
        self._writer = writer
        self._recorded = writer.recording.index.progress.sequence
        """The last entry that an earlier recorder recorded, or that the refill published."""
        self._retention = retention
        self._payloads = PayloadKeeper(service.payloads, service.run_dir)
        self._payloads.note_recorded(state.refilled_files)
        self._synced_at = time.monotonic()

    async def run(self) -> None:
        """Record until the run is finished, or until a service reports damage, which takes a refill."""
        if self._service.ledger.checkpoint:  # The recorder that recorded it may not have got to trim.
            await self._append_and_trim([])
        if self._service.run_finished():
            return
        async with aclosing(self._service.log.follow(after=self._service.ledger.sequence)) as batches:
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
        recorded = [entry.event for entry in batch if entry.sequence <= self._recorded]
        self._payloads.note_recorded(payload_files(recorded))
        events = await self._payloads.keep([entry.event for entry in new])
        records = [
            Record(entry.time, event, entry.sequence, entry.digest) for entry, event in zip(new, events, strict=True)
        ]
        for entry in batch:
            service.ledger.apply(entry.sequence, entry.subject, entry.event)
            self._task_rewards.note(entry.event)
        if any(isinstance(entry.event, _SYNCED_AT_ONCE) for entry in batch):
            await self._append_and_trim(records)
        elif records and self._writer.sync_is_due and time.monotonic() > self._synced_at + _SYNC_GAP_S:
            await asyncio.to_thread(self._append_durably, records)
        elif records:
            self._writer.append(records)

    async def _append_and_trim(self, records: list[Record]) -> None:
        await asyncio.to_thread(self._task_rewards.save, self._service.run_dir)
        await asyncio.to_thread(self._append_durably, records)
        await trim(self._service, self._retention)

    def _append_durably(self, records: list[Record]) -> None:
        """Sync the records last, so that a checkpoint is never on disk without what it rests on."""
        self._payloads.sync()
        self._writer.append(records)
        self._writer.sync()
        self._synced_at = time.monotonic()
