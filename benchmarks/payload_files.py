"""`python -m benchmarks.payload_files`: how many files the payloads of a long run take.

Each worker's groups alternate between the broker and its own file, which is the case with the most files. The payloads
are small, because their size does not change the count. The recorder's part runs in this process.
"""

import asyncio
import time

import click
import numpy as np

from benchmarks.rig import Rig
from bus.payload_files import PayloadFiles
from bus.payloads import PayloadStore
from consumers.recorder.payload_keeper import PayloadKeeper
from schemas.events import Event, GroupDropped
from schemas.payload import group_bucket

_SPILL_BYTES = 6000
_SIZES = 5000, 7000
_LONG_RUN_STEPS = 10_000


async def _store(rig: Rig, steps: int, groups_per_step: int, workers: int) -> float:
    """Store and keep every group. Returns the longest wait, in seconds, for the sync that ends a step."""
    async with rig.join("rollouts") as service:
        stores = [PayloadStore(service.log.streams, rig.run_dir) for _ in range(workers)]
        keeper, files = PayloadKeeper(service.payloads, rig.run_dir), PayloadFiles(rig.run_dir)

        async def finish(group: int) -> Event:
            data = np.full(_SIZES[group // workers % 2], group % 251, np.uint8)
            payload = await stores[group % workers].put(group_bucket(group, groups_per_step), [[data]])
            return GroupDropped(group=group, env="made-up", task=group, reason="made-up", detail="", payload=payload)

        longest_s = 0.0
        for step in range(steps):
            groups, kept = range(step * groups_per_step, (step + 1) * groups_per_step), []
            for start in range(0, groups_per_step, workers):
                kept += await keeper.keep(await asyncio.gather(*map(finish, groups[start : start + workers])))
            began = time.perf_counter()
            await asyncio.to_thread(keeper.sync)
            longest_s = max(longest_s, time.perf_counter() - began)
            for event in kept:
                if not (isinstance(event, GroupDropped) and event.payload and files.is_whole(event.payload)):
                    raise click.ClickException(f"a payload of step {step + 1} is not in the run directory")
        return longest_s


@click.command(help=__doc__)
@click.option("--steps", type=click.IntRange(1), default=4, show_default=True)
@click.option("--groups-per-step", type=click.IntRange(1), default=2048, show_default=True)
@click.option("--workers", type=click.IntRange(1), default=24, show_default=True)
def main(steps: int, groups_per_step: int, workers: int) -> None:
    with Rig(f"bus.spill_bytes={_SPILL_BYTES}") as rig:
        longest_s = asyncio.run(_store(rig, steps, groups_per_step, workers))
        count = sum(1 for _ in (rig.run_dir.payloads / "groups").rglob("*"))
    click.echo(f"{steps * groups_per_step:,} payloads in {count:,} files and directories")
    click.echo(f"at that rate, {count * _LONG_RUN_STEPS // steps:,} after {_LONG_RUN_STEPS:,} steps")
    click.echo(f"the longest wait for a step's payloads to be synced: {1000 * longest_s:.0f} ms")


if __name__ == "__main__":
    main()
