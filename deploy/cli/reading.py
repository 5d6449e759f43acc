"""What the commands that read a run directory share."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from bus.recording.history import History

INDEX = click.IntRange(min=0)
STEP = click.IntRange(min=1)


def open_history(directory: Path) -> "History":
    from bus.recording.history import History
    from schemas.runtime.run_dir import RunDir

    return History(RunDir(directory), warn)


def wants_evaluations(directory: Path, held_out: bool) -> bool:
    """Whether to read only the evaluations: on request, or because the directory has nothing else."""
    from schemas.runtime.run_dir import RunDir

    run_dir = RunDir(directory)
    return held_out or (run_dir.evaluations.exists() and not run_dir.recording.exists())


def refuse_step_0(step: int | None) -> None:
    if step == 0:
        raise click.UsageError("steps are trained from 1 on; --step 0 needs --eval")


def print_lines(lines: Iterable[str]) -> None:
    from deploy.console.lines import printable

    for line in lines:
        click.echo(line if line.isascii() and line.isprintable() else printable(line))


def warn(message: str) -> None:
    from deploy.console.lines import printable

    click.echo(f"warning: {printable(message)}", err=True)
