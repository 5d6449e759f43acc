"""`python -m benchmarks.data_path`: one step's rollouts, from a worker's memory to tensors at every rank.

Figures are medians, after one step that is not counted. CPU time is that of all processes.
"""

import json
import multiprocessing
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import click
import torch

from benchmarks import peers
from benchmarks.meter import Figures, medians
from benchmarks.ours import data_path
from benchmarks.workloads import GROUP_SIZE, WORKLOADS, Workload, cost
from consumers.packer.plan import plan_step


def _rollbus(workload: Workload, repeats: int, on_bus: bool) -> Figures:
    lengths, began = workload.lengths(), time.perf_counter()
    plan_step(lengths, max_tokens=workload.max_tokens, ranks=workload.ranks, cost=cost)
    planning = {"planning_seconds": time.perf_counter() - began}
    with data_path(workload, on_bus=on_bus) as path:
        return medians([path.step() for _ in range(1 + repeats)][1:]) | planning


def _answer(pipe: Connection, measure: Callable[..., Figures], *arguments: Any) -> None:
    torch.set_num_threads(1)
    pipe.send(measure(*arguments))


def _alone(timeout_s: float | None, measure: Callable[..., Figures], *arguments: Any) -> Figures | None:
    """In a process of its own, so that nobody inherits another's heap. None if it takes too long."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_answer, args=(theirs, measure, *arguments))
    process.start()
    theirs.close()
    try:
        figures: Figures | None = ours.recv() if ours.poll(timeout_s) else None
    except EOFError:
        raise click.ClickException(f"{measure.__name__} failed") from None
    finally:
        process.join(5)
        process.kill()
    return figures


def _lines(name: str, results: dict[str, Figures | None]) -> str:
    lines, ours = [f"{name:<16}   CPU s  wall s  peak MB  micro-batches  lockstep  CPU over ours"], results["rollbus"]
    assert ours
    for path, found in results.items():
        if found is None:
            lines.append(f"  {path:<14} did not end in time")
            continue
        plan = f"{found['micro_batches']:>14.0f} {found['lockstep']:>9.3f}" if "lockstep" in found else " " * 24
        costs = f"{found['cpu_seconds']:>7.3f} {found['wall_seconds']:>7.3f} {found['peak_memory_bytes'] / 1e6:>8.0f}"
        lines.append(f"  {path:<14} {costs} {plan} {found['cpu_seconds'] / ours['cpu_seconds']:>14.2f}")
    stored = (
        f"{ours['stored_bytes_per_token']:.1f} bytes a token stored, {ours['stored_over_raw']:.3f} times the raw arrays"
    )
    packer = (
        f"planned in {ours['planning_seconds']:.3f} s; the packer peaked at {ours['packer_peak_bytes'] / 1e6:.0f} MB"
    )
    return "\n".join(
        [
            *lines,
            f"  {stored}; {packer}",
            f"  syncing and deleting it at a checkpoint: {ours['checkpoint_cpu_seconds']:.3f} CPU s more",
        ]
    )


@click.command(help=__doc__)
@click.option("--workload", "name", type=click.Choice(list(WORKLOADS)), help="[default: all; with --json, math]")
@click.option("--json", "as_json", is_flag=True, help="Print one object, with the peers' figures under their names.")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True)
@click.option("--rollouts", type=click.IntRange(GROUP_SIZE), help="In place of the workload's own number.")
@click.option("--on-bus", is_flag=True, help="Send every byte through the broker, and spill nothing.")
@click.option(
    "--prime-rl",
    "checkout",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A checkout to compare with. Needs pyzmq.",
)
@click.option("--transfer-queue", is_flag=True, help="Compare with TransferQueue, which must be installed.")
@click.option("--timeout", "timeout_s", default=300.0, show_default=True, help="Seconds that prime-rl may take.")
def main(
    name: str | None,
    as_json: bool,
    repeats: int,
    rollouts: int | None,
    on_bus: bool,
    checkout: Path | None,
    transfer_queue: bool,
    timeout_s: float,
) -> None:
    for each in [name] if name else ["math"] if as_json else WORKLOADS:
        workload = replace(WORKLOADS[each], rollouts=(rollouts or WORKLOADS[each].rollouts) // GROUP_SIZE * GROUP_SIZE)
        results = {"rollbus": _alone(None, _rollbus, workload, repeats, on_bus)}
        if checkout:
            results["prime_rl"] = _alone(timeout_s, peers.prime_rl, workload, repeats, checkout)
        if transfer_queue:
            results["transfer_queue"] = _alone(None, peers.transfer_queue, workload, repeats)
        results["one_copy"] = _alone(None, peers.one_copy, workload, repeats)
        click.echo(
            json.dumps({"workload": each, **(results.pop("rollbus") or {}), **results})
            if as_json
            else _lines(each, results)
        )


if __name__ == "__main__":
    main()
