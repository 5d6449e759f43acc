"""The packer: check finished groups, race to commit steps, and build their micro-batches."""

import asyncio
import logging

from bus.ledger import Ledger
from bus.service import Service
from consumers.packer.batch_publisher import BatchPublisher, CommittedPayloadLost
from consumers.packer.committer import Committer
from consumers.packer.group_columns import GroupColumns
from consumers.packer.updates import UpdateSplitter
from schemas.config.run import RunConfig
from schemas.events import DamageFound
from schemas.runtime.tasks import background

logger = logging.getLogger("rollbus.packer")


async def pack(service: Service[Ledger], config: RunConfig) -> None:
    splitter = UpdateSplitter(config.trainer.updates_per_step, config.seed)
    columns = GroupColumns(service.payloads, config.packer.memory_bytes)
    committer = Committer(service, columns, config.packer, config.rollouts, config.trainer.data_ranks, splitter)
    publisher = BatchPublisher(service, columns, config.packer, config.trainer.data_ranks, splitter)
    timeout_s = config.supervisor.startup_timeout_s
    await service.until_ready(lambda: service.ledger.model, "the trainer to announce its model", timeout_s)
    try:
        async with background(publisher.run(), committer.run()):
            await service.until(service.run_finished)
    except CommittedPayloadLost as lost:
        await _await_refill(service, lost.damage)


async def _await_refill(service: Service[Ledger], damage: DamageFound) -> None:
    """Have the recorder open the damaged groups again. It replaces the log, which ends this process as it does all."""
    logger.warning("%s; its group will be sampled again", damage.problem)
    await service.log.publish(damage)
    with service.heartbeat.waiting_for(f"the recorder to refill the log without {damage.path}"):
        await asyncio.Event().wait()
