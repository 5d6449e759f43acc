"""A step's way through rollbus: from a worker's arrays to tensors at every rank."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from benchmarks.meter import Figures, Meter, peak_bytes
from benchmarks.rig import Rig
from benchmarks.workloads import GROUP_SIZE, LAYOUT, PROMPT, VOCAB, Arrivals, Sample, Workload, plan_figures, raw_bytes
from bus.ledger import LedgerPart
from bus.recording.reader import Recording
from bus.service import Service
from consumers.trainer.client.batches import Step
from consumers.trainer.client.bus_thread import BusThread
from consumers.trainer.client.session import TrainerSession
from schemas import events
from schemas.group_payload import SampleArrays, encode_group
from schemas.payload import GROUPS_PER_BUCKET, group_bucket

_STORING_AT_ONCE = 4


@contextmanager
def data_path(workload: Workload, *, on_bus: bool) -> Iterator["DataPath"]:
    settings = [f"trainer.ranks={workload.ranks}", f"packer.max_tokens={workload.max_tokens}", "max_steps=1000"]
    settings += [f"packer.groups_per_step={workload.rollouts // GROUP_SIZE}", "recording.keep_steps=0"]
    if on_bus:
        settings += [f"bus.spill_bytes={1 << 40}", f"bus.max_bytes={8 << 30}"]
    with Rig(*settings) as rig:
        yield DataPath(rig, workload)


class DataPath:
    """The server, the recorder and the packer are processes. The worker and each rank are threads of this one."""

    def __init__(self, rig: Rig, workload: Workload) -> None:
        self.rig = rig
        self._samples = workload.samples()
        self._packer = rig.start("consumers.packer")
        config, run_dir, ranks = rig.config, rig.run_dir, workload.ranks
        self._worker = BusThread(lambda: rig.join("rollouts"))
        rig.callback(self._worker.close)
        self._threads = rig.enter_context(ThreadPoolExecutor(ranks))
        self._sessions = [
            rig.enter_context(TrainerSession(config, run_dir, rank=rank, ranks=ranks)) for rank in range(ranks)
        ]
        self._sessions[0].announce_model(LAYOUT if workload.routes else None, vocab_size=VOCAB, max_positions=None)
        self._steps = [session.steps() for session in self._sessions]
        self._done = 0

    def step(self) -> Figures:
        stored, meter = self.rig.stored_bytes(), Meter()
        steps = self.transfer()
        meter.arrived()
        while Recording(self.rig.run_dir).ledger().totals.step < self._done:
            time.sleep(0.05)
        figures, stored = meter.figures(), self.rig.stored_bytes() - stored
        figures["packer_peak_bytes"] = peak_bytes(self._packer)
        figures["stored_bytes_per_token"] = stored / sum(len(sample.tokens) for sample in self._samples)
        figures["stored_over_raw"] = stored / raw_bytes(self._samples)
        figures |= plan_figures(_check(steps, self._samples))
        meter = Meter()
        self.clear()
        meter.arrived()
        return figures | {"checkpoint_cpu_seconds": meter.figures()["cpu_seconds"]}

    def transfer(self) -> list[Step]:
        arriving = [self._threads.submit(next, steps) for steps in self._steps]
        self._worker.call(_publish(self._worker.service, self._samples, self._done))
        self._done += 1
        return [future.result() for future in arriving]

    def clear(self) -> None:
        """At a checkpoint the recorder syncs the step to disk, and here deletes it, so that every repeat starts alike."""
        self._sessions[0].save_checkpoint(self._done, lambda _: None)
        while any(self.rig.run_dir.payloads.glob("batches/*")):
            time.sleep(0.05)


async def _publish(service: Service[LedgerPart], samples: Sequence[Sample], step: int) -> None:
    count, window = len(samples) // GROUP_SIZE, asyncio.Semaphore(_STORING_AT_ONCE)
    label = events.new_label(step)

    async def publish(group: int, members: Sequence[Sample]) -> None:
        lengths = [len(each.tokens) for each in members]
        described = [events.Sample(length, [events.Span(PROMPT, length, label)]) for length in lengths]
        rollouts = [events.Rollout(index % 2, "stop", [sample]) for index, sample in enumerate(described)]
        arrays = [
            SampleArrays(
                {"tokens": each.tokens, "logprobs": each.logprobs}, [] if each.routes is None else [each.routes]
            )
            for each in members
        ]
        async with window:
            columns, extents = encode_group(arrays)
            payload = await service.payloads.put(group_bucket(group), extents)
        await service.log.publish(
            events.GroupFinished(
                group=group,
                env="made-up",
                task=group,
                oldest_step=step,
                rollouts=rollouts,
                payload=payload,
                columns=columns,
            )
        )

    # Each step begins a bucket, so that a checkpoint can delete the step before.
    first = step * -(-count // GROUPS_PER_BUCKET) * GROUPS_PER_BUCKET
    groups = range(first, first + count)
    await service.log.publish(events.GroupsOpened(worker="benchmark", groups=list(groups)))
    await asyncio.gather(
        *(publish(group, samples[at * GROUP_SIZE : (at + 1) * GROUP_SIZE]) for at, group in enumerate(groups))
    )


def _check(steps: list[Step], samples: Sequence[Sample]) -> list[list[list[int]]]:
    """The lengths in each rank's micro-batches."""
    arrivals = Arrivals(samples)
    plan: list[list[list[int]]] = [[] for _ in steps]
    for rank, step in zip(plan, steps, strict=True):
        for batch in step.micro_batches:
            rank.append([])
            start = 0
            while batch.loss_mask[start:].any():
                routes = None if batch.routes is None else batch.routes[start:].numpy()
                rank[-1].append(arrivals.check(batch.tokens[start:].numpy(), batch.logprobs[start:].numpy(), routes))
                start += rank[-1][-1]
    arrivals.finish()
    return plan
