"""Deleting what a complete checkpoint has made needless. Nothing else in rollbus deletes events or payloads."""

import asyncio
import shutil

from bus.ledger import Ledger
from bus.service import Service
from schemas.events import BatchesBuilt, Event, StepCommitted
from schemas.payload import GROUPS_PER_BUCKET


class Retention:
    """Decides which checkpoints and which groups' payloads are kept. What a restart forgets is deleted a little later."""

    def __init__(self, keep_steps: int | None, keep_checkpoints: int) -> None:
        self.keep_checkpoints = keep_checkpoints
        self._keep_steps = keep_steps
        self._first_pending: dict[int, int] = {}
        """By step: every group before this one was settled by then."""

    def note(self, event: Event) -> None:
        if self._keep_steps is not None and isinstance(event, StepCommitted):
            self._first_pending[event.step] = event.totals.first_pending

    def first_kept_group(self, checkpoint_step: int) -> int:
        old = [step for step in self._first_pending if step <= checkpoint_step - (self._keep_steps or 0)]
        return max((self._first_pending.pop(step) for step in old), default=0)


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
    complete = [path for number, path in service.run_dir.saved_checkpoints().items() if number <= step]
    for path in complete[: -retention.keep_checkpoints]:
        shutil.rmtree(path, ignore_errors=True)
