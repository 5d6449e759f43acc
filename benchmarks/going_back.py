"""What forking, rescoring and exporting a long history cost: `python -m benchmarks.going_back`."""

import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.history.building import Shape, build
from benchmarks.history.measuring import command, command_with_children
from schemas.runtime.run_dir import RunDir

_MOST_MB = 500
_CHECKPOINT_EVERY = 50
_CONFIG = """
max_steps = 1
model = { name = "rollbus:tiny-moe", dtype = "float32" }
env.digits = { tasks = "tasks.csv", reward = "reward.py:share_right" }
sampling.max_tokens = 3
bus.spill_bytes = 0
inference = { server.port = 0, backend_port = 0 }
"""
_REWARDS = """
def share_right(completion, task):
    return sum(ours == theirs for ours, theirs in zip(completion, task.answer)) / 3

def first_right(completion, task):
    return float(completion[:1] == task.answer[:1])
"""


@click.command()
@click.option("--steps", default=1000, type=click.IntRange(min=2), show_default=True, help="Of the history.")
@click.option("--groups", default=2048, type=click.IntRange(min=1), show_default=True, help="Trained in each step.")
@click.option("--only", type=click.Choice(["fork", "rescore", "export"]), multiple=True, help="Measure this command.")
def main(steps: int, groups: int, only: tuple[str, ...]) -> None:
    """Print each command's time and peak memory, and exit 1 if one takes 500 MB or more."""
    missed = []
    with tempfile.TemporaryDirectory(prefix="rollbus-benchmark-") as folder:
        root = Path(folder)
        shape = Shape(steps, groups, drops=False, checkpoints=range(_CHECKPOINT_EVERY, steps, _CHECKPOINT_EVERY))
        run_dir = build(_train_one_step(root), root / "run", shape)
        click.echo(f"{steps:,} steps of {groups:,} groups\n{'':<24}{'wall':>10}{'CPU':>10}{'peak':>9}")
        for name, arguments in _commands(run_dir, root, steps):
            if only and arguments[0] not in only:
                continue
            began = time.monotonic()
            cost = command_with_children(*arguments)
            click.echo(f"{name:<24}{time.monotonic() - began:>8.1f} s{cost.cpu_s:>8.1f} s{cost.peak_mb:>6.0f} MB")
            shutil.rmtree(root / "fork", ignore_errors=True)
            if cost.peak_mb >= _MOST_MB:
                missed.append(name)
    click.echo(f"past {_MOST_MB} MB: {'; '.join(missed)}" if missed else f"each stays under {_MOST_MB} MB")
    sys.exit(1 if missed else 0)


def _train_one_step(root: Path) -> RunDir:
    """A real run, whose groups the history repeats. Its reward is a function of the transcript, as `rescore` needs."""
    rows = (f"{number:03}=,{f'{number:03}'[::-1]}\n" for number in range(1000))
    (root / "tasks.csv").write_text("prompt,answer\n" + "".join(rows))
    (root / "reward.py").write_text(_REWARDS)
    (root / "config.toml").write_text(_CONFIG)
    command("run", root / "config.toml", "--out", root / "seed")
    return RunDir(root / "seed")


def _commands(run_dir: RunDir, root: Path, steps: int) -> Iterator[tuple[str, list[object]]]:
    reward = f"--set=env.digits.reward={root}/reward.py:first_right"
    # The step before a checkpoint has the most rollouts to check.
    fork: list[object] = ["fork", run_dir.path, f"--step={steps - 1}", "--out", root / "fork", "--no-run"]
    yield "fork", [*fork, reward]
    yield "fork, by difficulty", [*fork, "--set=env.digits.difficulty={}"]  # This reads the whole history.
    yield "rescore", ["rescore", run_dir.path, reward]
    yield "export to Parquet", ["export", run_dir.path, "--out", root / "rollouts.parquet"]


if __name__ == "__main__":
    main()
