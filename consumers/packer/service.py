"""The packer: check finished groups, race to commit steps, and build their micro-batches."""

from bus.damage import report_damage
from bus.ledger import Ledger
from bus.service import Service
from consumers.packer.batch_publisher import BatchPublisher, CommittedPayloadLost
from consumers.packer.committer import Committer
from consumers.packer.faulty_engines import dismiss_faulty_engines
from consumers.packer.group_columns import GroupColumns
from consumers.packer.steering import answer_requests, retire_overridden
from consumers.packer.updates import UpdateSplitter
from schemas.config.run import RunConfig
from schemas.runtime.tasks import background


async def pack(service: Service[Ledger], config: RunConfig) -> None:
    chores = answer_requests(service, config), retire_overridden(service, config), dismiss_faulty_engines(service)
    async with background(*chores):
        await _commit_and_build(service, config)


async def _commit_and_build(service: Service[Ledger], config: RunConfig) -> None:
    splitter = UpdateSplitter(config.trainer.updates_per_step, config.seed)
    columns = GroupColumns(service.payloads, config.packer.memory_bytes)
    committer = Committer(service, columns, config, splitter)
    publisher = BatchPublisher(service, columns, config, splitter)
    timeout_s = config.supervisor.startup_timeout_s
    await service.until_ready(lambda: service.ledger.model, "the trainer to load its model", timeout_s)
    try:
        async with background(publisher.run(), committer.run()):
            await service.until(service.run_finished)
    except CommittedPayloadLost as lost:
        await report_damage(service, lost.path, str(lost), timeout_s)
