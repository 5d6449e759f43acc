"""`rollbus set`."""

from collections.abc import Sequence
from pathlib import Path

import click

from deploy.cli.options import directory_argument, positive_number


@click.command("set")
@directory_argument
@click.argument("assignments", metavar="[KEY=VALUE]...", nargs=-1)
@click.option(
    "--from",
    "step",
    metavar="STEP",
    type=click.IntRange(min=1, max=10**12),
    help="The first step that has the new values. By default, the earliest that still can.",
)
@click.option(
    "--timeout",
    "timeout_s",
    metavar="SECONDS",
    type=positive_number,
    default="60",
    show_default=True,
    help="How long to wait for the run's answer.",
)
def set_command(directory: Path, assignments: Sequence[str], step: int | None, timeout_s: float) -> None:
    """Change a live run's settings from a named step on.

    A change is recorded, so it outlasts a crash and a resume, and a replay repeats it. Without KEY=VALUE, this lists
    the changes so far. These keys can change:

    \b
      trainer.lr
      trainer.loss.kl_coef, entropy_bonus, distill_coef
      trainer.loss.clip_low, clip_high, max_ratio, max_divergence
      trainer.loss.args.NAME, if it is a number
      env.NAME.weight
      max_steps, eval.every, checkpoint.every
    """
    import asyncio

    from deploy.console.display import say
    from deploy.control.steering import list_changes, set_settings
    from schemas.runtime.run_dir import RunDir

    if step and not assignments:
        raise click.UsageError("--from needs a KEY=VALUE")
    run_dir = RunDir(directory)
    lines = asyncio.run(set_settings(run_dir, assignments, step, timeout_s)) if assignments else list_changes(run_dir)
    for line in lines:
        say(line)


COMMANDS: tuple[click.Command, ...] = (set_command,)
