"""What a launcher shows while its run goes on."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

from deploy.console.display import Display
from deploy.console.lines import edited_config_line, setting_lines, waiting_lines, warning_lines
from deploy.console.status import read_waiting
from deploy.planning.topology import Placement
from router.readiness import answers_a_request
from schemas.errors import RunError
from schemas.runtime.live import Progress, read_progress
from schemas.runtime.run_dir import RunDir

REFRESH_S = 0.5
_WAITS_REFRESH_S = 3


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
        """From the run's last launch, whose warnings are old news."""
        self._waits: list[str] = []
        self._read_waits_at = 0.0
        self._config_at_start = _read_config(run_dir)

    async def refresh(self, starting: Mapping[str, str]) -> None:
        """Update the display. `starting` maps each process that is not healthy yet to the reason."""
        url, serves = self._placement.addresses.url, self._placement.mode.name == "serve"
        waits = [f"{name}: {state}" for name, state in starting.items()]
        if not self._ready and not waits:
            # In a training run the workers send this test request, once the engines have weights.
            if serves and not await answers_a_request(url):
                self._deadline = self._deadline or time.monotonic() + self._timeout_s
                if time.monotonic() > self._deadline:
                    raise RunError(
                        f"no request passed through {url} in {self._timeout_s:g} s (supervisor.startup_timeout_s)"
                    )
                waits.append(f"waiting for a request to pass through {url}")
            else:
                self._ready = True
                self._display.say(
                    f"every process is up; the URL for generation is {url}" if url else "every process is up"
                )
        with suppress(OSError):  # A lost terminal, or a hiccup of the file system, must not end a run.
            progress = None if serves else read_progress(self._run_dir)
            for line in self._notices(progress):
                if line not in self._warned:
                    self._warned.add(line)
                    self._display.say(line)
            self._display.show(progress, lambda: waits + self._services_waits())

    def _notices(self, progress: Progress | None) -> Iterator[str]:
        """The lines to say once each."""
        if progress and progress != self._left_over:
            yield from warning_lines(progress)
            yield from setting_lines(progress)
        if self._placement.mode.generates and _read_config(self._run_dir) not in (None, self._config_at_start):
            yield edited_config_line(self._run_dir)

    def _services_waits(self) -> list[str]:
        if time.monotonic() >= self._read_waits_at:
            self._waits = waiting_lines(read_waiting(self._run_dir))
            self._read_waits_at = time.monotonic() + _WAITS_REFRESH_S
        return self._waits


def _read_config(run_dir: RunDir) -> bytes | None:
    try:
        return run_dir.config.read_bytes()
    except OSError:
        return None
