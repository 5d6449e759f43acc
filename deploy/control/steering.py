"""`rollbus set`: asking a live run's packers for other settings, and waiting until their answer is recorded."""

import asyncio
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from bus.log import Log
from bus.recording.reader import Recording
from bus.streams import LogReplaced
from deploy.console.status import read_status
from deploy.control.connecting import POLL_S, open_log
from deploy.control.steerable import checked_values
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.config.steering import config_with, describe_change, standing_changes, value_of
from schemas.errors import ConfigError, RunError
from schemas.events import SettingsChanged
from schemas.events.steering import SettingsAnswer, SettingsRequest
from schemas.runtime.live import config_in_use
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.runtime.tasks import background

_STATUS_POLL_S = 1.0
_NO_SETTINGS = SettingsChanged(changes=[])


class SteeringTimeout(RunError):
    retryable = True


class _RunStopped(Exception):
    pass


async def set_settings(run_dir: RunDir, assignments: Sequence[str], step: int | None, timeout_s: float) -> list[str]:
    """Change a live run from `step` on, or else as soon as can be. Return lines for the user once that is recorded."""
    if not read_status(run_dir).running or not run_dir.recording.exists():
        raise RunError(
            f"no training run is live in {run_dir.path}. To change a run that has stopped, resume it with "
            "--set KEY=VALUE, or go on from one of its steps with `rollbus fork`"
        )
    config = load_config(config_in_use(run_dir))
    if not resolve_mode(run_dir, config.max_steps).generates:
        raise RunError("a replay trains on recorded steps, and cannot be changed; start it again with --set")
    values = checked_values(config, run_dir, assignments)
    request = SettingsRequest(id=secrets.token_hex(8), values=values, step=step)
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            async with background(_fail_once_stopped(run_dir)), open_log(config.bus, run_dir, timeout_s) as log:
                settings, answer = await _ask(log, run_dir, request, deadline)
            return list(_answer_lines(config, settings, answer))
        except LogReplaced:  # The new log has no open request, and has the answer only if that was recorded.
            await asyncio.sleep(POLL_S)
        except _RunStopped:
            settings = _recorded_settings(run_dir)
            if (recorded := _answer_to(request, settings)) and recorded.made:
                return [*_answer_lines(config, settings, recorded), "the run has stopped since"]
            raise RunError("the run stopped before it made the change, so nothing has changed") from None


def list_changes(run_dir: RunDir) -> list[str]:
    """Describe every change that the run has recorded. It need not be live."""
    if not run_dir.recording.exists():
        raise RunError(f"{run_dir.path} has no recording of a training run")
    settings = _recorded_settings(run_dir)
    standing = standing_changes(load_config(config_in_use(run_dir)), settings)
    lines = [
        describe_change(change) + ("" if change in standing else ", which a resume's config has overridden")
        for change in sorted(settings.changes, key=lambda each: each.step)
    ]
    return lines or ["`rollbus set` has changed nothing in this run"]


async def _fail_once_stopped(run_dir: RunDir) -> None:
    """A call to the broker would outlast the run by `bus.timeout_s`."""
    while True:
        await asyncio.sleep(_STATUS_POLL_S)
        with suppress(OSError):  # A hiccup of the file system is no stop.
            if not (await asyncio.to_thread(read_status, run_dir)).running:
                raise _RunStopped


async def _ask(
    log: Log, run_dir: RunDir, request: SettingsRequest, deadline: float
) -> tuple[SettingsChanged, SettingsAnswer]:
    """Put `request` on the log once no other is open, and wait for its answer. Raises `ConfigError` for a refusal."""
    while True:
        sequence = await log.end(SettingsChanged.topic)
        entry = await log.last(SettingsChanged.topic)
        settings = entry.event if entry and isinstance(entry.event, SettingsChanged) else _NO_SETTINGS
        if answer := _answer_to(request, settings):
            if answer.refusal:
                raise ConfigError(answer.refusal)
            await _await_recorded(log, run_dir, request, deadline)
            return settings, answer
        if time.monotonic() > deadline:
            withdrawn = replace(settings, request=None)
            if not _is_open(request, settings) or await log.publish_after(withdrawn, sequence):
                raise SteeringTimeout(
                    "no packer answered in time (--timeout), so nothing has changed; `rollbus status` says who waits "
                    "for what"
                )
        elif settings.request is None:
            await log.publish_after(replace(settings, request=request), sequence)
        await asyncio.sleep(POLL_S)


async def _await_recorded(log: Log, run_dir: RunDir, request: SettingsRequest, deadline: float) -> None:
    """Only a recorded change outlasts the broker."""
    while not _answer_to(request, await asyncio.to_thread(_recorded_settings, run_dir)):
        if time.monotonic() > deadline:
            raise SteeringTimeout(
                "the change is made, but the recorder has not followed in time (--timeout), so a crash could still "
                f"lose it. `rollbus set {run_dir.path}` lists it once it is recorded"
            )
        await log.streams.last_sequence()  # It raises if the broker has lost the log meanwhile.
        await asyncio.sleep(POLL_S)


def _recorded_settings(run_dir: RunDir) -> SettingsChanged:
    return Recording(run_dir).control().settings or _NO_SETTINGS


def _is_open(request: SettingsRequest, settings: SettingsChanged) -> bool:
    return settings.request is not None and settings.request.id == request.id


def _answer_to(request: SettingsRequest, settings: SettingsChanged) -> SettingsAnswer | None:
    return next((answer for answer in settings.answers if answer.id == request.id), None)


def _answer_lines(config: RunConfig, settings: SettingsChanged, answer: SettingsAnswer) -> Iterator[str]:
    for change in answer.made:
        before = value_of(config_with(config, settings.changes, change.step - 1), change.key)
        yield f"{describe_change(change)} (was {'unset' if before is None else before})"
    for change in answer.cancelled:
        yield f"cancelled: {describe_change(change)}"
    if config.trainer.lr_decay != "constant" and not config.trainer.loop:
        keys = {change.key for change in answer.made}
        if "trainer.lr" in keys:
            yield f"trainer.lr is the peak, and the {config.trainer.lr_decay} decay still applies to it"
        if "max_steps" in keys:
            yield f"the learning rate jumps to that of a {config.trainer.lr_decay} decay over the new length"
