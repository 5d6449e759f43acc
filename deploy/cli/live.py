"""The commands for a run that is under way."""

import json
from pathlib import Path

import click

from deploy.cli.options import directory_argument, json_option


@click.command()
@directory_argument
@json_option
def status(directory: Path, as_json: bool) -> None:
    """Show a run's progress, and what each process is waiting for."""
    import msgspec

    from deploy.console.lines import printable, status_lines
    from deploy.console.status import read_status
    from schemas.runtime.run_dir import RunDir

    state = read_status(RunDir(directory))
    click.echo(json.dumps(msgspec.to_builtins(state)) if as_json else printable("\n".join(status_lines(state))))


@click.command()
@directory_argument
def pause(directory: Path) -> None:
    """Stop generating until `rollbus resume`.

    Requests in flight are frozen and no deadline runs. The trainer finishes the steps that it has. The pause outlasts
    weight updates and restarts.
    """
    _set_paused(directory, True)


@click.command()
@directory_argument
def resume(directory: Path) -> None:
    """End a `rollbus pause`.

    To go on with a run that has stopped, use `rollbus run` or `rollbus submit` with its directory as --out.
    """
    _set_paused(directory, False)


@click.command()
@directory_argument
@click.option(
    "--timeout",
    "timeout_s",
    metavar="SECONDS",
    type=click.FloatRange(min=0, min_open=True),
    help="How long to wait. By default, the run's supervisor.checkpoint_timeout_s.",
)
def checkpoint(directory: Path, timeout_s: float | None) -> None:
    """Checkpoint after the present step, and wait until that is complete.

    The run goes on. It works on a paused run too, and from any machine that reaches the run's broker.
    """
    import asyncio

    from deploy.console.display import say
    from deploy.control.checkpointing import checkpoint_now
    from schemas.runtime.run_dir import RunDir

    asyncio.run(checkpoint_now(RunDir(directory), timeout_s, say))


def _set_paused(directory: Path, paused: bool) -> None:
    import asyncio

    from deploy.control.pausing import set_paused
    from schemas.runtime.run_dir import RunDir

    click.echo(asyncio.run(set_paused(RunDir(directory), paused)))


COMMANDS = status, pause, resume, checkpoint
