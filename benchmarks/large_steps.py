"""`python -m benchmarks.large_steps`: the size of the largest steps' events, and the time that planning them takes.

Each step has 32,768 rollouts, 256 data ranks and 4 updates. A group's samples share a prompt of 1,000 tokens, and add
50 to 3,000 of their own. Planning runs in a thread, as in a packer. The stall is the most CPU time that passes
between two turns of the event loop.
"""

import asyncio
import resource
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

import click
import numpy as np

from bus.committed_steps import EncodedStep
from bus.ledger import Ledger
from consumers.packer.building import StepBuilder
from consumers.packer.decisions import decide_step
from consumers.packer.updates import UpdateSplitter
from consumers.packer.waiting import WaitingGroups
from schemas.config.packer import PackerConfig
from schemas.config.run import MAX_ROLLOUTS_PER_STEP
from schemas.events import (
    AcceptedGroup,
    Batching,
    Event,
    GroupFinished,
    GroupsOpened,
    ModelAnnounced,
    PrefixTree,
    Rollout,
    Sample,
    Span,
    StepCommitted,
)
from schemas.payload import Extent, Payload, group_bucket
from schemas.runtime.gc_tuning import tune_gc

_PROMPT = 1000
_RANKS = 256
_SPLITTER = UpdateSplitter(updates=4)


def _group(number: int, rollouts: int, samples: int) -> GroupFinished:
    rng, count = np.random.default_rng(number), rollouts * samples
    lengths = (_PROMPT + rng.integers(50, 3000, (rollouts, samples))).tolist()
    offsets, checksums = range(0, (count + 1) << 20, 1 << 20), rng.integers(1 << 62, size=count + 1).tolist()
    extents = [Extent(offset, 1 << 20, checksum) for offset, checksum in zip(offsets, checksums, strict=True)]
    return GroupFinished(
        group=number,
        env="made-up",
        task=number,
        oldest_step=0,
        rollouts=[Rollout(0.5, "stop", [Sample(n, [Span(_PROMPT, n, "0-00000000")]) for n in own]) for own in lengths],
        payload=Payload(name=f"{group_bucket(number)}/{'0' * 32}", extents=extents),
        token_prefixes=PrefixTree(list(range(count)), [0] + [_PROMPT] * (count - 1)),
    )


def _commit(config: PackerConfig, batching: Batching, group_size: int, samples: int) -> tuple[EncodedStep, float]:
    """Return a step, and the CPU seconds that deciding on it and applying its manifest take on the event loop."""
    ledger, numbers = Ledger(), list(range(config.groups_per_step))

    def apply(event: Event) -> None:
        ledger.apply(ledger.sequence + 1, event.subject, event)

    apply(ModelAnnounced(layout=None, vocab_size=2, max_positions=None, batching=batching))
    apply(GroupsOpened(worker="made-up", groups=numbers))
    for number in numbers:
        apply(_group(number, group_size, samples))
    verdicts = [AcceptedGroup(number, [0.5] * group_size) for number in numbers]
    began = time.process_time()
    waiting = WaitingGroups(ledger, config.lag_limit)
    for verdict in verdicts:
        waiting.add_verdict(verdict)
    manifest = decide_step(ledger, waiting, config, data_ranks=_RANKS, splitter=_SPLITTER)
    assert isinstance(manifest, StepCommitted)
    apply(manifest)
    return ledger.steps.encoded[1], time.process_time() - began


def _plan(step: EncodedStep, config: PackerConfig, batching: Batching) -> None:
    StepBuilder(step.decode(), None, config, _RANKS, _SPLITTER, batching).metrics()


async def _longest_stall(work: Callable[[], None]) -> float:
    working, longest = asyncio.create_task(asyncio.to_thread(work)), 0.0
    while not working.done():
        began = time.process_time()
        await asyncio.sleep(0.01)
        longest = max(longest, time.process_time() - began)
    working.result()
    return longest


@click.command(help=__doc__)
@click.option("--samples", type=click.IntRange(1), multiple=True, default=(1, 10, 100), help="Of each rollout.")
@click.option("--group-size", type=click.IntRange(2, MAX_ROLLOUTS_PER_STEP), default=8, show_default=True)
@click.option("--layout", type=click.Choice(["packed", "shared_tokens", "padded"]), default="shared_tokens")
def main(samples: tuple[int, ...], group_size: int, layout: Literal["packed", "shared_tokens", "padded"]) -> None:
    tune_gc()
    config = PackerConfig(groups_per_step=MAX_ROLLOUTS_PER_STEP // group_size, max_tokens=32768)
    batching = Batching(layout=layout, skips_zero_advantages=True)
    click.echo("samples  result KB  manifest KB  commit CPU s  plan CPU s  stall CPU s  peak MB")
    for count in samples:
        step, commit_s = _commit(config, batching, group_size, count)
        began = time.process_time()
        stall_s = asyncio.run(_longest_stall(partial(_plan, step, config, batching)))
        plan_s, peak_mb = time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        sizes = f"{count:>7} {len(step.groups[0]) / 1000:>10.1f} {len(step.manifest) / 1000:>12.0f}"
        click.echo(f"{sizes} {commit_s:>13.2f} {plan_s:>11.2f} {stall_s:>12.2f} {peak_mb:>8.0f}")


if __name__ == "__main__":
    main()
