"""Deleting what a complete checkpoint has made needless. Nothing else in rollbus deletes events or payloads."""

import asyncio
import re
import shutil

from bus.service import Service
from schemas.events import BatchesBuilt
from schemas.payload import GROUPS_PER_BUCKET

_CHECKPOINT = re.compile(r"step_([0-9]+)")


async def trim(service: Service) -> None:
    """Call only when the ledger has read nothing beyond the synced recording. It needs no memory of earlier calls."""
    horizon = service.ledger.horizon
    if not horizon.step:
        return
    await _trim_log(service)
    await service.payloads.purge_buckets("batches", below=horizon.step + 1)
    await service.payloads.purge_buckets("groups", below=horizon.group // GROUPS_PER_BUCKET)
    await asyncio.to_thread(_delete_files, service, horizon.step)


async def _trim_log(service: Service) -> None:
    ledger, streams = service.ledger, service.log.streams
    for subject in ledger.last:
        # A stray message's subject may hold a wildcard, which a purge would take as one.
        if not subject.startswith(f"{BatchesBuilt.topic}.") and not {"*", ">"} & set(subject):
            await streams.purge(streams.log, f"log.{subject}", before=ledger.needed_from(subject))
    await streams.purge(streams.log, f"log.{BatchesBuilt.topic}.>", before=ledger.horizon.sequence)


def _delete_files(service: Service, step: int) -> None:
    service.payloads.files.delete_buckets("batches", below=step + 1)
    complete = sorted(
        (int(match[1]), path)
        for path in service.run_dir.checkpoints.glob("step_*")
        if (match := _CHECKPOINT.fullmatch(path.name)) and int(match[1]) <= step
    )
    for _, path in complete[: -service.config.checkpoint.keep]:
        shutil.rmtree(path, ignore_errors=True)
