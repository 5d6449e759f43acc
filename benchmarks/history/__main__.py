"""What resuming and inspecting cost after a short history and after a long one, and what followers of the log hold."""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.history import measuring
from benchmarks.history.building import Shape, build, record_seed
from benchmarks.history.measuring import Cost, command
from schemas.runtime.run_dir import RunDir

_PAST_THE_CHECKPOINT = 2
_BOUNDED = "resume", "inspect --step"
_MOST_GROWTH = 1.5
_MOST = Cost(cpu_s=5, peak_mb=400)
_MOST_WORKER_MB = 200
_PARQUET = "export .parquet"
_MOST_PARQUET_MB = 500


@click.command()
@click.option("--steps", nargs=2, default=(100, 1000), show_default=True, help="Of the short and the long history.")
@click.option("--groups", default=2048, show_default=True, help="Trained in each step.")
@click.option("--unsaved", default=49, show_default=True, help="Steps past the checkpoint that a worker joins at.")
def main(steps: tuple[int, int], groups: int, unsaved: int) -> None:
    """Print CPU seconds and peak megabytes, and exit 1 if a bound of docs/reliability.md is passed."""
    missed = []
    with tempfile.TemporaryDirectory(prefix="rollbus-benchmark-") as folder:
        root, seed = Path(folder), record_seed(Path(folder) / "seed")
        for drops in False, True:
            variant = "half dropped" if drops else "none dropped"
            short, long = (dict(_costs(seed, root / "run", count, groups, drops)) for count in steps)
            click.echo(f"{variant:<18}{f'{steps[0]} steps':>22}{f'{steps[1]} steps':>22}")
            for name in short:
                click.echo(f"  {name:<16}{_cell(short[name])}{_cell(long[name])}")
            missed += [f"{name}, {variant}" for name in _BOUNDED if not _is_bounded(short[name], long[name])]
            if _PARQUET in long and long[_PARQUET].peak_mb >= _MOST_PARQUET_MB:
                missed.append(f"the memory of {_PARQUET}")
        followers = measuring.followers(build(seed, root / "run", Shape(unsaved + 2, groups, False, {2})))
    click.echo(f"{unsaved} steps past a checkpoint")
    for name, cost in followers.items():
        click.echo(f"  {name:<16}{_cell(cost)}")
    if followers["worker"].peak_mb >= _MOST_WORKER_MB:
        missed.append("the worker's memory")
    click.echo(f"past its bound: {'; '.join(missed)}" if missed else "every bound holds")
    sys.exit(1 if missed else 0)


def _costs(seed: RunDir, out: Path, steps: int, groups: int, drops: bool) -> Iterator[tuple[str, Cost]]:
    checkpoint, middle = steps - _PAST_THE_CHECKPOINT, steps // 2
    run_dir = build(seed, out, Shape(steps, groups, drops, {checkpoint}))
    yield "inspect --step", command("inspect", out, "--step", middle)
    yield "inspect --group", command("inspect", out, "--group", middle * groups)
    yield "inspect", command("inspect", out)
    yield "export --step", command("export", out, "--step", middle)
    yield "export --bundle", command("export", out, "--step", steps, "--bundle", "--out", out / "bundle")
    if not drops:  # It takes minutes, and a dropped group's rows cost what a trained one's do.
        yield _PARQUET, command("export", out, "--out", out / "rollouts.parquet")
    yield "report", command("report", out)
    yield "audit", command("audit", out)
    yield "resume", measuring.resume(run_dir)
    shutil.rmtree(out)


def _is_bounded(short: Cost, long: Cost) -> bool:
    figures = zip(short, long, _MOST, strict=True)
    return all(after <= _MOST_GROWTH * before and max(before, after) < most for before, after, most in figures)


def _cell(cost: Cost) -> str:
    return f"{cost.cpu_s:>11.2f} s {cost.peak_mb:>5.0f} MB"


if __name__ == "__main__":
    main()
