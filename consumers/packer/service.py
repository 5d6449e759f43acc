"""The packer: check finished groups, race to commit steps, and build their micro-batches."""

import random

from cachetools import LRUCache

from bus.ledger import CommittedStep
from bus.log import Entry
from bus.service import Service, background
from consumers.packer.advantages import load_advantage
from consumers.packer.building import StepBuilder
from consumers.packer.checks import check_arrays, check_shape, score
from consumers.packer.decisions import DropWatch, decide
from schemas.errors import PayloadError
from schemas.events import BatchesBuilt, Drop, DropsCommitted, GroupFinished, ModelAnnounced, StepCommitted, Taken
from schemas.group_arrays import SampleArrays, per_token_arrays
from schemas.payload import batch_bucket


async def pack(service: Service) -> None:
    packer = _Packer(service)
    await service.until(lambda: service.ledger.model, "the trainer to announce its model")
    async with background(packer.build_steps()):
        await packer.commit_steps()


class _Packer:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._config = service.config
        self._ledger = service.ledger
        self._advantage = load_advantage(self._config.packer.advantage)
        self._verdicts: dict[int, Taken | Drop] = {}
        self._arrays: LRUCache[int, SampleArrays] = LRUCache(self._config.packer.memory_bytes, getsizeof=_size)
        self._drops = DropWatch(self._config.rollouts)
        service.observers.append(self._note)

    @property
    def _model(self) -> ModelAnnounced:
        assert self._ledger.model is not None
        return self._ledger.model

    async def commit_steps(self) -> None:
        service, ledger = self._service, self._ledger
        while True:
            seen = ledger.sequence
            for group in [group for number, group in ledger.finished.items() if number not in self._verdicts]:
                self._verdicts[group.group] = await self._judge(group)
            chain = ledger.last.get(StepCommitted.topic, 0)
            if decision := decide(ledger, self._verdicts, self._config):
                # Won or lost, the log says what was decided.
                await service.log.publish_after(decision, chain)
                await service.until(lambda chain=chain: ledger.last.get(StepCommitted.topic, 0) > chain)  # type: ignore[misc]
                self._drops.check()
                self._verdicts = {number: v for number, v in self._verdicts.items() if number in ledger.finished}
            else:
                wanted = ledger.books.step < self._config.max_steps
                what = f"workers to finish the groups of step {ledger.books.step + 1}" if wanted else None
                await service.until(lambda seen=seen: ledger.sequence > seen, what)  # type: ignore[misc]

    async def build_steps(self) -> None:
        service, ledger, ranks = self._service, self._ledger, self._config.trainer.ranks
        number = 0
        while True:
            number, step = await service.until(lambda: self._step_to_build(after=number))  # noqa: B023
            builder = StepBuilder(step, self._model.layout, self._config)
            metrics = builder.metrics()
            # Each packer takes the ranks in an order of its own, and skips what another has built meanwhile.
            for rank in random.sample(range(ranks), ranks):
                if (number, ranks, rank) in ledger.built or number not in ledger.steps:
                    continue
                arrays = {group.group: await self._read(group) for group in builder.groups_of(rank)}
                payload = await service.payloads.put(batch_bucket(number), builder.build(rank, arrays))
                await service.log.publish(
                    BatchesBuilt(
                        step=number,
                        ranks=ranks,
                        rank=rank,
                        payload=payload,
                        loss_tokens=builder.loss_tokens,
                        rollouts=builder.rollouts,
                        metrics=metrics,
                    )
                )
            for group in step.groups:
                self._arrays.pop(group.group, None)

    def _step_to_build(self, *, after: int) -> tuple[int, CommittedStep] | None:
        number = max(after, self._ledger.checkpoint_step) + 1
        step = self._ledger.steps.get(number)
        return (number, step) if step else None

    async def _judge(self, group: GroupFinished) -> Taken | Drop:
        if drop := check_shape(group, self._model.layout, self._config.packer):
            return drop
        try:
            arrays = await self._read(group)
            self._service.payloads.files.check_size(group.payload)
        except PayloadError as error:
            return Drop(group.group, "payload_lost", str(error))
        return check_arrays(group, arrays, self._model.vocab_size) or score(group, self._advantage)

    async def _read(self, group: GroupFinished) -> SampleArrays:
        if (arrays := self._arrays.get(group.group)) is None:
            arrays = per_token_arrays(await self._service.payloads.read(group.payload, 0))
            if _size(arrays) <= self._arrays.maxsize:
                self._arrays[group.group] = arrays
        return arrays

    def _note(self, entry: Entry) -> None:
        if isinstance(entry.event, StepCommitted | DropsCommitted):
            self._drops.note(entry.event)
            for drop in entry.event.drops:
                self._arrays.pop(drop.group, None)


def _size(arrays: SampleArrays) -> int:
    return arrays.tokens.nbytes + arrays.logprobs.nbytes
