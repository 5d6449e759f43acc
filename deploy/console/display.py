"""Showing a run as it goes: a live panel on a terminal, plain lines anywhere else."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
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
    step_rows,
    straggler_lines,
    truncation_lines,
)
from deploy.console.reward_trend import trend_lines
from deploy.console.waits import StallClock
from deploy.console.wording import duration
from schemas.runtime.live import Progress

_STEP_LINE_EVERY_S = 3
_FIRST_REMINDER_AFTER_S = 10
_LONGEST_SILENCE_S = 900


@dataclass(frozen=True)
class Moment:
    """A run's present state. The two functions read files, so a display calls them only to show what they return."""

    progress: Progress | None
    stage: str | None = None
    """What a run that has no new step to show is doing, such as "starting engine-0, trainer"."""
    count: str | None = None
    """How far the stage has got, if that is known. Such a stage does not count as stalled."""
    read_waits: Callable[[], list[str]] = list
    read_rewards: Callable[[], list[float]] = list


class Display(Protocol):
    def say(self, line: str) -> None:
        """Print a line that stays on the screen."""

    def show(self, moment: Moment) -> None:
        """Show the run's present state."""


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
        self._clock = StallClock(time.monotonic())
        self._trend: list[str] = []

    def say(self, line: str) -> None:
        with suppress(OSError):  # After SIGHUP there is no terminal.
            self._live.console.print(Text(printable(line)), soft_wrap=True)

    def show(self, moment: Moment) -> None:
        progress, clock = moment.progress, self._clock
        if clock.update(progress, moment.stage, time.monotonic()):
            self._trend = trend_lines(moment.read_rewards())
        rows: list[RenderableType] = []
        if progress:
            heading, *figures = step_rows(progress)
            rows += [ProgressBar(progress.max_steps, progress.step, width=60), Text(""), _row(heading, "bold")]
            rows += map(_row, [*figures, *self._trend, *detail_lines(progress)])
        waits = moment.read_waits() if clock.is_stalled and not moment.count else []
        if moment.stage or waits:
            rows += [_row(_quiet_line(moment, clock)), *(_row(f"  {wait}", "dim") for wait in waits)]
        self._live.update(Group(*rows), refresh=True)


def _row(line: str, style: str = "") -> Text:
    return Text(printable(line), style)


def _quiet_line(moment: Moment, clock: StallClock) -> str:
    if moment.stage:
        doing = f"{moment.stage}: {moment.count}" if moment.count else moment.stage
        return f"{doing} ({duration(clock.quiet_s)})"
    return f"no new step for {duration(clock.quiet_s)}"


class PlainLines:
    """Prints a line for each step, or every few seconds when steps are faster. Explains a stall, ever less often."""

    def __init__(self) -> None:
        now = time.monotonic()
        self._step_shown = 0
        self._evaluation: object = {}
        self._reasons: set[str] = set()
        self._advice_given: set[object] = set()
        self._step_shown_at = now - _STEP_LINE_EVERY_S
        self._clock = StallClock(now)
        self._was_stalled = False
        self._reminder_gap_s: float = _FIRST_REMINDER_AFTER_S
        self._remind_at = now + self._reminder_gap_s

    def say(self, line: str) -> None:
        say(line)

    def show(self, moment: Moment) -> None:
        now, progress, clock = time.monotonic(), moment.progress, self._clock
        if progress and progress.step < progress.max_steps:  # The closing lines have the last step.
            self._show_news(progress, now)
        if clock.update(progress, moment.stage, now):
            self._reminder_gap_s = _FIRST_REMINDER_AFTER_S
            self._remind_at = now + self._reminder_gap_s
        elif now >= self._remind_at or (clock.is_stalled and not self._was_stalled):
            self._remind(moment)
            self._reminder_gap_s = min(max(2 * self._reminder_gap_s, clock.quiet_s), _LONGEST_SILENCE_S)
            self._remind_at = now + self._reminder_gap_s
        self._was_stalled = clock.is_stalled

    def _remind(self, moment: Moment) -> None:
        """Say why no step has come for a while, unless that is as expected."""
        progress = moment.progress
        if progress and progress.paused:
            say(step_line(progress))
        elif self._clock.is_stalled and not moment.count and (waits := moment.read_waits()):
            details = [*waits, *engine_lines(progress)] if progress else waits
            say("\n  ".join([_quiet_line(moment, self._clock), *details]))
        elif moment.stage:
            say(_quiet_line(moment, self._clock))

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
