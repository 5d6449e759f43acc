"""The start-up sequence that every launcher goes through before its first process."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Self

from deploy.console.closing_lines import finished_already
from deploy.console.display import say
from deploy.startup.disk_estimate import disk_estimate
from deploy.startup.final_weights import FinalWeights, final_weights, set_aside
from deploy.startup.identity import Identity
from deploy.startup.preflight import preflight
from deploy.startup.resume import adopt, pin_for_services, release_bus
from deploy.startup.rewinding import ChangedResume, configured_event, plan_changed_resume
from deploy.startup.sampling_notes import sampling_notes
from deploy.startup.truncation import truncation_warning
from schemas.config.run import RunConfig
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir


class LauncherLock:
    """Keeps other launchers out of a run directory until the end of the `with` block.

    A directory that has been used is locked at once, so that a second launcher is refused for that, and not for the
    first one's busy ports. A new directory is locked only by `take`, so that a refused config leaves no directory.
    A launcher that never gets to `take` leaves even the lock's file as it found it.
    """

    def __init__(self, run_dir: RunDir) -> None:
        self.is_held = False
        self._run_dir = run_dir
        self._file = run_dir.lock("launcher")
        self._stack = ExitStack()
        self._found: tuple[bytes, os.stat_result] | None = None
        """The lock's file as the last launcher left it, until `take`."""

    def __enter__(self) -> Self:
        if self._run_dir.live.exists():
            found = None
            with suppress(FileNotFoundError):
                found = self._file.read_bytes(), self._file.stat()
            self.take()
            self._found = found
        return self

    def __exit__(self, *_: object) -> None:
        if self._found:
            note, stat = self._found
            with suppress(OSError):
                self._file.write_bytes(note)
                os.utime(self._file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        self._stack.close()

    def take(self) -> None:
        self._found = None
        if not self.is_held:
            self._stack.enter_context(self._run_dir.exclusive("launcher"))
            self.is_held = True


def prepare_run(
    config: RunConfig, run_dir: RunDir, mode: RunMode, lock: LauncherLock, *, job: str = ""
) -> RunConfig | None:
    """Check the config, set up the directory and announce the run.

    Returns the config with its models' snapshots, or None if the run has finished already.
    `job` describes a scheduler's job, for the announcement.
    """
    config, identity = preflight(config, run_dir, mode)
    if not adopt_unless_finished(config, run_dir, mode, identity, lock, starting=True):
        return None
    release_bus(config.bus, run_dir)
    location = f"run directory: {run_dir.path}"
    say(f"{job}; {location}" if job else location)
    if mode.generates:
        say(disk_estimate(config, run_dir))
    return config


def adopt_unless_finished(
    config: RunConfig,
    run_dir: RunDir,
    mode: RunMode,
    identity: Identity | None,
    lock: LauncherLock | None = None,
    *,
    starting: bool = False,
) -> bool:
    """Take `lock` and write the config to the directory. If the run has finished already, say so and return False.

    This is all of the sequence that applies when a job is only being queued, and so is not yet `starting`.
    """
    configured = configured_event(config)
    changed = plan_changed_resume(run_dir, config, configured) if mode.generates else None
    weights = (
        final_weights(run_dir, mode, goes_back_to=changed.rewind.step if changed else None) if mode.trains else None
    )
    if weights and not weights.damage:
        for line in _finished_lines(weights, config, changed):
            say(line)
        return False
    if lock:
        lock.take()
    if changed:
        for line in changed.lines():
            say(line)
        # A queued job can still be cancelled at no cost, unless its config replaces the only record of the old one.
        if starting or changed.is_against_the_file:
            changed.carry_out()
    adopt(run_dir, config, identity)
    if starting:
        pin_for_services(run_dir, config, configured)
    if weights and lock:
        say(set_aside(weights))
    if mode.generates and (warning := truncation_warning(config)):
        say(warning)
    if mode.generates:
        for note in sampling_notes(config):
            say(note)
    return True


def _finished_lines(weights: FinalWeights, config: RunConfig, changed: ChangedResume | None) -> Iterator[str]:
    if weights.step < config.max_steps:
        yield f"`rollbus set` has replaced max_steps = {config.max_steps} by {weights.step}; any other value replaces that"
    if changed and any(each.key != "max_steps" for each in changed.differences):
        yield "no step is left for this config's changes; `rollbus fork` applies them from an earlier step"
    yield finished_already(weights.path)
