"""Deleting what a complete checkpoint has made needless. Nothing else in rollbus deletes events or payloads."""

import asyncio
import shutil

from bus.service import Service
from schemas.events import BatchesBuilt
from schemas.payload import GROUPS_PER_BUCKET, batch_bucket, group_bucket


class Trimmer:
    def __init__(self, service: Service) -> None:
        self._service = service
        # What was trimmed before this process started is not known, so its first pass takes one interval again.
        horizon, config = service.ledger.horizon, service.config
        self._step = max(0, horizon.step - config.checkpoint.every)
        self._group = max(0, horizon.group - 2 * config.checkpoint.every * config.packer.groups_per_step)

    async def trim(self) -> None:
        """Call only when the ledger has read nothing beyond the synced recording."""
        service, ledger = self._service, self._service.ledger
        streams, horizon = service.log.streams, ledger.horizon
        if not horizon.step:
            return
        for subject, last in ledger.last.items():
            if not subject.startswith(BatchesBuilt.topic):
                await streams.purge(streams.log, f"log.{subject}", before=min(horizon.sequence, last))
        await streams.purge(streams.log, f"log.{BatchesBuilt.topic}.>", before=horizon.sequence)
        for step in range(self._step + 1, horizon.step + 1):
            await service.payloads.purge_bucket(batch_bucket(step))
        for bucket in range(self._group // GROUPS_PER_BUCKET, horizon.group // GROUPS_PER_BUCKET):
            await service.payloads.purge_bucket(group_bucket(bucket * GROUPS_PER_BUCKET))
        self._step, self._group = horizon.step, horizon.group
        await asyncio.to_thread(self._delete_files)

    def _delete_files(self) -> None:
        service = self._service
        service.payloads.files.delete_buckets("batches", below=self._step + 1)
        complete = sorted(path for path in service.run_dir.checkpoints.glob("step_*") if _step(path.name) <= self._step)
        for path in complete[: -service.config.checkpoint.keep]:
            shutil.rmtree(path, ignore_errors=True)


def _step(name: str) -> int:
    return int(name.removeprefix("step_"))
