"""The half of a packer that turns committed steps into each rank's micro-batches."""

import asyncio
import random
from functools import partial
from pathlib import Path

from bus.committed_steps import EncodedStep
from bus.ledger import Ledger
from bus.service import Service
from consumers.packer.building import StepBuilder
from consumers.packer.group_columns import GroupColumns
from consumers.packer.skipping import batching_for
from consumers.packer.updates import UpdateSplitter
from schemas.columns import Columns
from schemas.config.run import RunConfig
from schemas.config.steering import changes_at
from schemas.errors import PayloadError
from schemas.events import BatchesBuilt, GroupFinished, ModelAnnounced, SettingsChanged
from schemas.payload import batch_bucket

_STEPS_AHEAD = 8
"""How many steps are built ahead of the trainer. A replay, or a resume, finds many steps committed at once."""


class CommittedPayloadLost(Exception):
    """A step cannot be built until one of its groups has been sampled again."""

    def __init__(self, problem: str, path: Path) -> None:
        super().__init__(problem)
        self.path = path


class BatchPublisher:
    """Plans and packs in a thread, since a large step takes longer than the heartbeat may be silent."""

    def __init__(
        self,
        service: Service[Ledger],
        columns: GroupColumns,
        config: RunConfig,
        splitter: UpdateSplitter,
    ) -> None:
        self._service = service
        self._ledger = service.ledger
        self._columns = columns
        self._config = config
        self._data_ranks = config.trainer.data_ranks
        self._splitter = splitter

    async def run(self) -> None:
        """Build each step in turn, and begin again whenever a trainer announces its model.

        After a resume the log has the earlier trainer's announcement at first, and the new one may need another plan.
        """
        while True:
            assert self._ledger.model is not None
            await self._build_steps_for(self._ledger.model)

    async def _build_steps_for(self, model: ModelAnnounced) -> None:
        number = 0
        while True:
            await self._service.until(partial(self._has_work, model, after=number))
            if self._ledger.model is not model:
                return
            if due := self._step_to_build(after=number):
                number = due
                await self._build(number, model)

    def _has_work(self, model: ModelAnnounced, *, after: int) -> bool:
        return self._ledger.model is not model or self._step_to_build(after=after) is not None

    def _step_to_build(self, *, after: int) -> int | None:
        ledger = self._ledger
        number = max(after, ledger.checkpoint_step) + 1
        trained = max(ledger.trained.step if ledger.trained else 0, ledger.checkpoint_step)
        is_due = number <= min(trained + _STEPS_AHEAD, self._service.last_step())
        return number if is_due and number in ledger.steps else None

    def _lacks(self, step: int, rank: int) -> bool:
        return step in self._ledger.steps and (step, self._data_ranks, rank) not in self._ledger.built

    async def _build(self, step: int, model: ModelAnnounced) -> None:
        service, ranks = self._service, self._data_ranks
        if not any(self._lacks(step, rank) for rank in range(ranks)):
            return  # A packer that restarts does not plan every step since the checkpoint again.
        with service.heartbeat.waiting_for(f"the plan of step {step}"):
            builder, metrics = await asyncio.to_thread(self._plan, self._ledger.steps.encoded[step], model)
        # Each packer takes the ranks in an order of its own, and skips what another has built meanwhile.
        for rank in random.sample(range(ranks), ranks):
            if not self._lacks(step, rank):
                continue
            if (columns := await self._read(step, builder.groups_of(rank))) is None:
                break
            extents = await asyncio.to_thread(builder.build, rank, columns)
            await service.log.publish(
                BatchesBuilt(
                    step=step,
                    ranks=ranks,
                    rank=rank,
                    payload=await service.payloads.put(batch_bucket(step), extents),
                    loss_tokens=builder.loss_tokens,
                    rollouts=builder.rollouts,
                    metrics=metrics,
                    updates=builder.updates,
                    batching=model.batching,
                    settings=builder.settings,
                )
            )
        self._columns.forget(group.group for group in builder.groups)

    def _plan(self, step: EncodedStep, model: ModelAnnounced) -> tuple[StepBuilder, dict[str, float]]:
        committed = step.decode()
        manifest = committed.manifest
        changes = changes_at(self._config, SettingsChanged(changes=manifest.settings), manifest.step)
        batching = batching_for(changes, model.batching)
        builder = StepBuilder(committed, model.layout, self._config.packer, self._data_ranks, self._splitter, batching)
        return builder, builder.metrics()

    async def _read(self, step: int, groups: list[GroupFinished]) -> dict[int, Columns] | None:
        """Read the groups' columns. None means that a checkpoint has passed `step`, and its payloads are deleted."""
        service, found = self._service, {}
        async for group, columns in self._columns.read(groups):
            if not isinstance(columns, PayloadError):
                found[group.group] = columns
                continue
            await service.reach(await service.log.end(self._ledger.subject))
            if step not in self._ledger.steps:
                return None
            if not service.mode.generates:  # A replay has nobody to sample the group again.
                raise columns
            problem = f"{columns}; step {step} needs it for group {group.group}"
            raise CommittedPayloadLost(problem, service.payloads.files.path(group.payload))
        return found
