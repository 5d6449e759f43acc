"""Showing a run as it goes: a live panel on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from deploy.console.lines import (
    detail_lines,
    engine_lines,
    evaluation_lines,
    groups_line,
    printable,
    step_line,
    straggler_lines,
    truncation_lines,
)
from schemas.runtime.live import Progress

_STEP_LINE_EVERY_S = 3
_FIRST_WAIT_LINE_AFTER_S = 10
_LONGEST_SILENCE_S = 900


class Display(Protocol):
    def say(self, line: str) -> None:
        """Print a line that stays on the screen."""

    def show(self, progress: Progress | None, read_waits: Callable[[], list[str]]) -> None:
        """Show the run's present state. `read_waits` reads a file for each process, so call it only to show them."""


@contextmanager
def open_display() -> Iterator[Display]:
    console = Console()
    if sys.stdout.isatty() and console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield Panel(live)
    else:
        yield PlainLines()


def say(line: str) -> None:
    """Print a line, with its control characters spelt out."""
    try:
        print(printable(line), flush=True)
    except OSError:  # A run outlives its terminal, the `head` that it was piped into, and a full disk under its output.
        _discard_output()


def _discard_output() -> None:
    """Drop what could not be written. Python would try it again as it exits, and then change the exit code."""
    output = sys.stdout.fileno()
    real = os.dup(output)
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), output)
    sys.stdout.flush()
    os.dup2(real, output)
    os.close(real)


class Panel:
    """Shows the run's state in a live panel on a terminal."""

    def __init__(self, live: Live) -> None:
        self._live = live

    def say(self, line: str) -> None:
        with suppress(OSError):  # After SIGHUP there is no terminal.
            self._live.console.print(Text(printable(line)), soft_wrap=True)

    def show(self, progress: Progress | None, read_waits: Callable[[], list[str]]) -> None:
        rows: list[RenderableType] = []
        if progress:
            rows += [ProgressBar(progress.max_steps, progress.step, width=60), Text("")]
            rows += [_row(step_line(progress), "bold"), *map(_row, detail_lines(progress))]
        self._live.update(Group(*rows, *(_row(wait, "dim") for wait in read_waits())), refresh=True)


def _row(line: str, style: str = "") -> Text:
    return Text(printable(line), style, no_wrap=True, overflow="ellipsis")


class PlainLines:
    """Prints a line for each step, or every few seconds when steps are faster. Explains a stall, ever less often."""

    def __init__(self) -> None:
        self._step = self._step_shown = 0
        self._evaluation: object = {}
        self._reasons: set[str] = set()
        self._advice_given: set[object] = set()
        self._step_shown_at = time.monotonic() - _STEP_LINE_EVERY_S
        self._stalled_since = time.monotonic()
        self._patience_s: float = _FIRST_WAIT_LINE_AFTER_S

    def say(self, line: str) -> None:
        say(line)

    def show(self, progress: Progress | None, read_waits: Callable[[], list[str]]) -> None:
        now = time.monotonic()
        if progress and progress.step < progress.max_steps:  # The closing lines have the last step.
            self._show_news(progress, now)
        if progress and progress.step != self._step:
            # A stall is what takes twice as long as the last step did.
            self._patience_s = min(max(2 * (now - self._stalled_since), _FIRST_WAIT_LINE_AFTER_S), _LONGEST_SILENCE_S)
            self._step, self._stalled_since = progress.step, now
        elif now - self._stalled_since >= self._patience_s:
            if progress and progress.paused:
                say(step_line(progress))
            elif waits := read_waits():
                say("; ".join([*waits, *engine_lines(progress)] if progress else waits))
            self._patience_s += min(self._patience_s, _LONGEST_SILENCE_S)

    def _show_news(self, progress: Progress, now: float) -> None:
        if progress.evaluation != self._evaluation:
            self._evaluation = progress.evaluation
            say("\n".join(evaluation_lines(progress)))
        for advice in truncation_lines, straggler_lines:
            if advice not in self._advice_given and (lines := list(advice(progress))):
                self._advice_given.add(advice)
                say("\n".join(lines))
        if progress.dropped.keys() - self._reasons:
            self._reasons.update(progress.dropped)
            say(groups_line(progress))
        if progress.step != self._step_shown and now - self._step_shown_at >= _STEP_LINE_EVERY_S:
            say(step_line(progress))
            self._step_shown, self._step_shown_at = progress.step, now
