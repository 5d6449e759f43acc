"""How soon a browser shows the pages of `rollbus view` on a long history: `python -m benchmarks.viewer`."""

import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import psutil
from playwright.sync_api import Browser, sync_playwright

from benchmarks.history.building import Shape, build, record_seed
from benchmarks.meter import peak_bytes
from schemas.runtime.run_dir import RunDir

_MOST_S = 2
_MOST_MB = 500
_RANDOM_STEPS = 16
_UNDONE_STEPS = 50
_ROWS_WITH_TEXT = "table[aria-label=Groups] td.text div:not(:empty)"


@click.command()
@click.option("--steps", default=1000, type=click.IntRange(min=4), show_default=True, help="Of the history.")
@click.option("--groups", default=2048, type=click.IntRange(min=1), show_default=True, help="Trained in each step.")
@click.option("--drops", is_flag=True, help="Drop as many groups again in each step.")
def main(steps: int, groups: int, drops: bool) -> None:
    """Print the seconds until each page is drawn, and exit 1 if the first page or a step takes 2, or the server 500 MB."""
    if not (chromium := shutil.which("chromium")):
        raise click.ClickException("this needs `chromium` on the PATH")
    with tempfile.TemporaryDirectory(prefix="rollbus-benchmark-") as folder, sync_playwright() as playwright:
        run_dir = _build_history(Path(folder), steps, groups, drops)
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        click.echo(f"{steps:,} steps of {groups:,} groups" + (", and as many dropped" if drops else ""))
        with _serving(run_dir) as (url, server):
            first_page = _show("the first page", browser, url, "curves", "figure canvas")
            by_step = _show_steps(browser, url, steps)
            middle = steps // 4
            _show("a rollout", browser, url, f"rollout?group={middle * groups}", ".message")
            _show("a step, searched for text", browser, url, f"groups?first={middle}&last={middle}&text=7", ".found")
            _show("a step's expert load", browser, url, f"experts?step={middle}", ".strip")
            _show("the time of every step", browser, url, "time", "figure canvas")
            _show("the drops of every step", browser, url, "drops", ".results > *")
            _show("all groups, sorted by reward", browser, url, "groups?first=1&sort=reward", _ROWS_WITH_TEXT)
            peak_mb = peak_bytes(server) / 1e6
    click.echo(f"{'the server at its peak':<34}{peak_mb:>8.0f} MB")
    holds = max(first_page, *by_step) < _MOST_S and peak_mb < _MOST_MB
    click.echo("every bound holds" if holds else f"past the bound of {_MOST_S} s or of {_MOST_MB} MB")
    sys.exit(0 if holds else 1)


def _build_history(root: Path, steps: int, groups: int, drops: bool) -> RunDir:
    """The demo's first step over and over. The run once went back to its middle, which superseded many groups."""
    middle = steps // 2
    rewind = min(middle + _UNDONE_STEPS, steps), middle
    return build(record_seed(root / "seed"), root / "run", Shape(steps, groups, drops, {middle}, rewind))


@contextmanager
def _serving(run_dir: RunDir) -> Iterator[tuple[str, psutil.Process]]:
    began = time.monotonic()
    program = [sys.executable, "-m", "deploy", "view", str(run_dir.path), "--port=0"]
    with subprocess.Popen(program, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            ready = re.search(r"http://\S+", process.stdout.readline())
            assert ready
            click.echo(f"{'the command, until it listens':<34}{time.monotonic() - began:>8.2f} s")
            yield ready[0], psutil.Process(process.pid)
        finally:
            process.terminate()


def _show_steps(browser: Browser, url: str, steps: int) -> list[float]:
    """Open the first and the last step, those on both sides of the rewind, and some at random. None is opened twice."""
    at_random = random.Random(0).sample(range(1, steps + 1), min(_RANDOM_STEPS, steps))
    chosen = dict.fromkeys([steps, 1, steps // 2, steps // 2 + 1, *at_random])
    times = [_seconds_to_draw(browser, url, f"groups?first={step}&last={step}", _ROWS_WITH_TEXT) for step in chosen]
    click.echo(f"{f'a step: the median of {len(times)}':<34}{statistics.median(times):>8.2f} s")
    click.echo(f"{'a step: the slowest':<34}{max(times):>8.2f} s")
    return times


def _show(name: str, browser: Browser, url: str, view: str, expected: str) -> float:
    seconds = _seconds_to_draw(browser, url, view, expected)
    click.echo(f"{name:<34}{seconds:>8.2f} s")
    return seconds


def _seconds_to_draw(browser: Browser, url: str, view: str, expected: str) -> float:
    """Load the page into a new tab, and wait until the view is complete and has an element that matches `expected`."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    began = time.monotonic()
    page.goto(f"{url}#/{view}")
    page.wait_for_function("() => document.querySelector('main').ariaBusy === 'false'", timeout=0, polling=20)
    page.locator(expected).first.wait_for()
    seconds = time.monotonic() - began
    page.close()
    return seconds


if __name__ == "__main__":
    main()
