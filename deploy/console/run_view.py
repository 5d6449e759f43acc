"""What a launcher shows while its run goes on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial

from deploy.console.display import Display, Moment
from deploy.console.lines import edited_config_line, setting_lines, warning_lines
from deploy.console.reward_trend import read_recent_rewards
from deploy.console.status import read_waiting
from deploy.console.waits import name_list, stall_lines
from deploy.planning.topology import Placement
from router.readiness import answers_a_request
from schemas.errors import RunError
from schemas.runtime.live import Progress, read_progress
from schemas.runtime.run_dir import RunDir

REFRESH_S = 0.5
_WAITS_REFRESH_S = 3
_EVALUATING = "rollouts; "


class RunView:
    def __init__(self, run_dir: RunDir, placement: Placement, display: Display, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._deadline: float | None = None
        self._run_dir = run_dir
        self._placement = placement
        self._display = display
        self._ready = False
        self._warned: set[str] = set()
        self._left_over = read_progress(run_dir)
        """From the run's last launch, and so not shown."""
        self._first_step: int | None = None
        """The step at which this launch found the run."""
        self._waiting: dict[str, str] = {}
        self._read_waits_at = 0.0
        self._config_at_start = _read_config(run_dir)

    async def refresh(self, starting: Mapping[str, str]) -> None:
        """Update the display. `starting` maps each process that is not healthy yet to the reason."""
        if not self._ready and not starting:
            await self._announce_if_ready()
        with suppress(OSError):  # A lost terminal, or a hiccup of the file system, must not end a run.
            progress = self._read_progress()
            for line in self._notices(progress):
                if line not in self._warned:
                    self._warned.add(line)
                    self._display.say(line)
            read_waits = partial(self._stall_lines, starting, progress)
            read_rewards = partial(read_recent_rewards, self._run_dir)
            stage = self._stage(starting, progress)
            self._display.show(Moment(progress, stage, self._evaluated_so_far(), read_waits, read_rewards))

    async def _announce_if_ready(self) -> None:
        url = self._placement.addresses.url
        # In a training run the workers send this test request, once the engines have weights.
        if self._placement.mode.name == "serve" and not await answers_a_request(url):
            self._deadline = self._deadline or time.monotonic() + self._timeout_s
            if time.monotonic() > self._deadline:
                raise RunError(
                    f"no request passed through {url} in {self._timeout_s:g} s (supervisor.startup_timeout_s)"
                )
        else:
            self._ready = True
            self._display.say(f"every process is up; the URL for generation is {url}" if url else "every process is up")

    def _read_progress(self) -> Progress | None:
        """The run's progress, once this launch's monitor has written it."""
        progress = None if self._placement.mode.name == "serve" else read_progress(self._run_dir)
        if progress is None or progress == self._left_over:
            return None
        self._left_over = None
        if self._first_step is None or progress.step < self._first_step:
            self._first_step = progress.step
        return progress

    def _stage(self, starting: Mapping[str, str], progress: Progress | None) -> str | None:
        """What the run is doing, while processes start and until this launch has trained a step."""
        mode = self._placement.mode
        if starting:
            return f"starting {name_list(list(starting))}"
        if not self._ready:
            return f"sending a test request to {self._placement.addresses.url}"
        if mode.only_evaluates:
            return "evaluating"
        if not mode.trains or (progress and (progress.step != self._first_step or progress.paused)):
            return None
        if progress is None or (mode.generates and not any(engine.label for engine in progress.engines)):
            return "loading the model"
        return f"working on step {progress.step + 1}" if progress.step < progress.max_steps else "finishing"

    def _evaluated_so_far(self) -> str | None:
        """`rollbus eval` has no monitor, so its evaluator's wait says how far it is."""
        if not self._placement.mode.only_evaluates:
            return None
        waits = self._read_waiting().values()
        return next((wait.removeprefix(_EVALUATING) for wait in waits if wait.startswith(_EVALUATING)), None)

    def _notices(self, progress: Progress | None) -> Iterator[str]:
        """The lines to say once each."""
        if progress:
            yield from warning_lines(progress)
            yield from setting_lines(progress)
        if self._placement.mode.generates and _read_config(self._run_dir) not in (None, self._config_at_start):
            yield edited_config_line(self._run_dir)

    def _stall_lines(self, starting: Mapping[str, str], progress: Progress | None) -> list[str]:
        return stall_lines(starting, self._read_waiting(), progress)

    def _read_waiting(self) -> dict[str, str]:
        if time.monotonic() >= self._read_waits_at:
            self._waiting = read_waiting(self._run_dir)
            self._read_waits_at = time.monotonic() + _WAITS_REFRESH_S
        return self._waiting


def _read_config(run_dir: RunDir) -> bytes | None:
    try:
        return run_dir.config.read_bytes()
    except OSError:
        return None
