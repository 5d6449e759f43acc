"""`rollbus rescore`."""

import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import click

from deploy.cli.options import directory_argument, json_option
from deploy.cli.reading import STEP, open_history, print_lines
from schemas.runtime.options import set_option

_PROGRESS_EVERY_S = 10


@click.command()
@directory_argument
@set_option
@click.option("--from", "first", metavar="STEP", type=STEP, help="Begin with this step.  [default: the first]")
@click.option("--to", "last", metavar="STEP", type=STEP, help="End with this step.  [default: the last recorded]")
@click.option(
    "--env",
    "envs",
    multiple=True,
    metavar="NAME",
    help="Score this environment. Repeatable.  [default: those that --set names, or else all]",
)
@click.option(
    "--examples", default=5, show_default=True, type=click.IntRange(0, 1000), help="How many changes to show."
)
@json_option
def rescore(
    directory: Path,
    overrides: Sequence[str],
    first: int | None,
    last: int | None,
    envs: Sequence[str],
    examples: int,
    as_json: bool,
) -> None:
    """Run a new reward over recorded rollouts, with no engine.

    It shows which rewards and advantages change, the first step touched, and the fork that undoes it. Name the reward
    with --set env.NAME.reward=FILE.py:FUNCTION. Without --set, it uses the run's own reward as its file now is. The
    run may be live, and is not changed.
    """
    import asyncio

    from deploy.rescoring import rescore as rescoring
    from deploy.rescoring.report import build_report
    from deploy.rescoring.request import read_request
    from deploy.rescoring.text import report_lines

    if first and last and first > last:
        raise click.UsageError(f"--from {first} is after --to {last}")
    history = open_history(directory)
    request = read_request(history.run_dir, overrides, envs)
    steps = rescoring.choose_steps(history, first, last)
    progress = _Progress(steps[0], last or history.recording.committed_step())
    with _printing_to_stderr():
        rescored = asyncio.run(rescoring.rescore(history, request, steps, examples, progress.show))
    report = build_report(history, request, rescored)
    progress.finish()
    print_lines([json.dumps(report)] if as_json else report_lines(report))


class _Progress:
    """Prints a line to the standard error now and then."""

    def __init__(self, first_step: int, last_step: int) -> None:
        self._first_step, self._last_step = first_step, last_step
        self._began = self._shown = time.monotonic()
        self._rollouts = 0

    def show(self, step: int, rollouts: int) -> None:
        from deploy.console.wording import duration

        self._rollouts, now = rollouts, time.monotonic()
        if now - self._shown < _PROGRESS_EVERY_S or step > self._last_step:
            return
        self._shown, elapsed = now, now - self._began
        left = elapsed * (self._last_step - step + 0.5) / (step - self._first_step + 0.5)
        rate = f"{rollouts / elapsed:,.0f} rollouts a second"
        click.echo(f"step {step} of {self._last_step}, {rate}, about {duration(left)} left", err=True)

    def finish(self) -> None:
        elapsed = time.monotonic() - self._began
        rate = f"{self._rollouts / elapsed:,.0f} a second"
        click.echo(f"scored {self._rollouts:,} rollouts in {elapsed:.1f} s, {rate}", err=True)


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Keep what a reward prints, here or in its processes, out of the report."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


COMMANDS: tuple[click.Command, ...] = (rescore,)
