"""Deleting what a complete checkpoint has made needless. Nothing else in rollbus deletes events or payloads."""

import asyncio
import shutil
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bus.ledger import Ledger
from bus.recording.reader import Recording
from bus.service import Service
from schemas.events import BatchesBuilt
from schemas.payload import GROUPS_PER_BUCKET


@dataclass(frozen=True)
class Retention:
    """Decides which checkpoints and which groups' payloads are kept, once the checkpoint of a step is complete."""

    recording: Recording
    keep_steps: int | None
    keep_checkpoints: int
    keep_every: int | None = None

    def first_kept_group(self, checkpoint_step: int) -> int:
        if self.keep_steps is None:
            return 0
        manifest = self.recording.manifests().get(checkpoint_step - self.keep_steps)
        return manifest.first_pending if manifest else 0

    def needless_checkpoints(self, checkpoint_step: int) -> list[Path]:
        """The old checkpoints, and those that were damaged or never completed, which must not displace a good one."""
        on_disk = self.recording.run_dir.saved_checkpoints()
        complete = [step for step in self.recording.checkpoints() if step <= checkpoint_step and step in on_disk]
        kept = {*complete[-self.keep_checkpoints :], *self._kept_for_good(complete)}
        return [path for step, path in on_disk.items() if step < checkpoint_step and step not in kept]

    def _kept_for_good(self, steps: list[int]) -> list[int]:
        """Of the ascending `steps`, the first at or after each multiple of `keep_every`."""
        if not (every := self.keep_every):
            return []
        return [step for before, step in pairwise([0, *steps]) if step // every > before // every]


async def trim(service: Service[Ledger], retention: Retention) -> None:
    """Delete what lies behind the checkpoint. The ledger must have read nothing beyond the synced recording."""
    horizon = service.ledger.horizon
    if not horizon.step:
        return
    await _trim_log(service)
    await service.payloads.purge_buckets("batches", below=horizon.step + 1)
    await service.payloads.purge_buckets("groups", below=horizon.group // GROUPS_PER_BUCKET)
    await asyncio.to_thread(_delete_files, service, horizon.step, retention)


async def _trim_log(service: Service[Ledger]) -> None:
    ledger, streams = service.ledger, service.log.streams
    for subject in ledger.last:
        # A stray message's subject may hold a wildcard, which a purge would take as one.
        if not subject.startswith(f"{BatchesBuilt.topic}.") and not {"*", ">"} & set(subject):
            await streams.purge(streams.log, f"log.{subject}", before=ledger.needed_from(subject))
    await streams.purge(streams.log, f"log.{BatchesBuilt.topic}.>", before=ledger.horizon.sequence)


def _delete_files(service: Service[Ledger], step: int, retention: Retention) -> None:
    first_kept_group = retention.first_kept_group(step)
    service.payloads.files.delete_buckets("groups", below=first_kept_group // GROUPS_PER_BUCKET)
    service.payloads.files.delete_buckets("batches", below=step + 1)
    for path in retention.needless_checkpoints(step):
        shutil.rmtree(path, ignore_errors=True)
