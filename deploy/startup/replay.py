"""Making the directory of a replay, whose recording holds some of another run's steps to train on again."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from bus.payload_files import PayloadFiles
from bus.recording.history import History
from bus.recording.index import Mark
from bus.recording.reader import Recording
from bus.recording.segments import Damaged, Record
from bus.recording.writer import RecordingWriter
from consumers.packer.advantages import load_advantage
from consumers.packer.checks import score
from schemas.config.loading import dump_config
from schemas.config.packer import PackerConfig
from schemas.config.run import RunConfig
from schemas.config.steering import steered_max_steps
from schemas.errors import ConfigError, RunError
from schemas.events import (
    AcceptedGroup,
    CheckpointSaved,
    Drop,
    Event,
    GroupFinished,
    SettingsChanged,
    StepCommitted,
    released,
)
from schemas.runtime.files import link_or_copy, move_into_place, sync
from schemas.runtime.mode import ReplayPlan
from schemas.runtime.run_dir import RunDir

_SETTLED = {
    "env": True,
    "eval": True,
    "rollouts": True,
    "sampling": {"max_tokens", "stop", "top_p", "top_k", "chat_template_args"},
    "packer": {"groups_per_step", "max_policy_lag", "late_groups", "max_late_lag", "drop_no_signal"},
}
"""Settings that acted before the manifests were written."""


def choose_steps(history: History, first: int | None, last: int | None, max_steps: int) -> range:
    """Choose the steps to replay: from the last checkpoint before `first`, or else from the earliest within reach."""
    if not history.steps:
        raise RunError(f"the recording in {history.run_dir.path} has no step yet")
    last = history.step(last).step if last else history.steps[-1]
    if last > max_steps:
        last = min(last, steered_max_steps(max_steps, SettingsChanged(changes=history.step(last).settings)))
    if first and first > last:
        raise RunError(f"a replay cannot start at step {first} and end at step {last}")
    starts = [step + 1 for step in sorted({0, *_checkpoints(history)}) if step + 1 >= history.steps[0]]
    wanted = max((start for start in starts if start <= (first or 0)), default=0)
    reachable = _reachable(history, [start for start in starts if start >= wanted], last)
    if not reachable:
        later = _reachable(history, starts, history.steps[-1]) if last < history.steps[-1] else []
        reach = f"the earliest step that it can reach is {later[0]}" if later else "it can reach no step"
        history.groups_of(last)  # If its records are damaged, that is the better message.
        raise RunError(f"a replay cannot reach step {last}, whose checkpoint or rollouts are gone or damaged; {reach}")
    if first and first < reachable[0]:
        raise RunError(f"a replay cannot start at step {first}; the earliest step that it can reach is {reachable[0]}")
    return range(reachable[0], last + 1)


def _reachable(history: History, starts: list[int], last: int) -> list[int]:
    """Those of `starts` from which every step through `last` can be read. It reads no step before the first of them."""
    starts = [start for start in starts if start <= last]
    for step in range(last, min(starts, default=last + 1) - 1, -1):
        try:
            is_there = all(map(history.has_payload, history.groups_of(step)))
        except Damaged:
            is_there = False
        if not is_there:
            return [start for start in starts if start > step]
    return starts


def prepare_replay(
    history: History, config: RunConfig, steps: range, out: Path, *, portable: bool, overrides: Sequence[str] = ()
) -> RunDir:
    """Write the replay's directory `out`. Unless `portable`, its large files are hard links to the original's.

    `overrides` are those that made `config`. What `rollbus set` did to their keys is left out.
    """
    _refuse_settled(history.config, config)
    rescored = config.packer.advantage != history.config.packer.advantage
    unsteered = {each.partition("=")[0].strip() for each in overrides} - {"max_steps"}
    return write_replay(history, config, steps, out, portable=portable, rescored=rescored, unsteered=unsteered)


def write_replay(
    history: History,
    config: RunConfig,
    steps: range,
    out: Path,
    *,
    portable: bool,
    rescored: bool,
    unsteered: Collection[str] = (),
) -> RunDir:
    """`prepare_replay` without its check of `config`. If `rescored`, the advantages are computed again."""
    if out.exists() and any(out.iterdir()):
        raise RunError(f"{out} is not empty; choose another --out")
    source, draft = history.run_dir, RunDir(out.resolve().with_name(f".{out.resolve().name}.draft"))
    shutil.rmtree(draft.path, ignore_errors=True)
    try:
        draft.create_id()
        draft.config.write_text(dump_config(config), encoding="utf-8")
        if source.identity.exists():
            shutil.copyfile(source.identity, draft.identity)
        recorded = ((step, values) for step in steps if (values := history.metrics_of(step)) is not None)
        kept = {step: {name: values.get(name) for name in ("loss", "grad_norm")} for step, values in recorded}
        draft.replay_plan.write_bytes(
            msgspec.json.encode(ReplayPlan(first_step=steps[0], last_step=steps[-1], recorded=kept))
        )
        mark = _checkpoints(history).get(steps[0] - 1)
        start = history.recording.event(mark, CheckpointSaved) if mark else None
        if start:
            bring = shutil.copyfile if portable else link_or_copy
            shutil.copytree(source.inside(start.path), draft.inside(start.path), copy_function=bring)
        rescoring = config.packer if rescored else None
        events = chain([history.model, start], _events(history, rescoring, steps, draft, portable=portable))
        writer = RecordingWriter(Recording(draft)).begin_segment("", 0)
        writer.append(Record(0, _without_changes(event, unsteered)) for event in events if event)
        sync(*draft.payloads.rglob("*"))
        writer.sync()
        move_into_place(draft.path, out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error}") from None
    finally:
        shutil.rmtree(draft.path, ignore_errors=True)
    return RunDir(out)


def _refuse_settled(recorded: RunConfig, config: RunConfig) -> None:
    if config.with_routes != recorded.with_routes:
        raise ConfigError("a replay has the routes that were recorded, or none; set trainer.replay_routes alone")
    if config.teacher != recorded.teacher:
        raise ConfigError("a replay has the teacher's logprobs that were recorded, or none; leave teacher as it was")
    before, after = (each.model_dump(include=_SETTLED) for each in (recorded, config))  # type: ignore[arg-type]
    for section in before:
        for key in before[section].keys() | after[section].keys():
            if before[section].get(key) != after[section].get(key):
                raise ConfigError(f"{section}.{key} would change nothing: a replay trains on the recorded groups")


def _checkpoints(history: History) -> dict[int, Mark]:
    """The checkpoints that are still on disk, by step."""
    saved = history.recording.checkpoints()
    return {step: mark for step, mark in saved.items() if history.run_dir.inside(mark.name).is_dir()}


def _events(
    history: History, rescoring: PackerConfig | None, steps: range, to: RunDir, *, portable: bool
) -> Iterator[Event]:
    """Yield the replay's groups and manifests, a step at a time, and bring each group's payload to its directory."""
    files = PayloadFiles(to)
    numbers = np.sort(np.fromiter((taken.group for step in steps for taken in history.step(step).taken), np.int64))
    opened = 0
    for step in steps:
        manifest, groups = history.step(step), history.groups_of(step)
        end = int(np.searchsorted(numbers, manifest.totals.opened))
        yield from released(numbers[opened:end].tolist())
        opened = end
        for group in groups:
            if not history.files.is_whole(group.payload):
                raise RunError(f"the payload {history.files.path(group.payload)} of step {step} is damaged")
            yield replace(group, payload=history.files.bring(group.payload, files, portable=portable))
        yield replace(manifest, drops=[], taken=_advantages(groups, rescoring) if rescoring else manifest.taken)


def _without_changes(event: Event, keys: Collection[str]) -> Event:
    """Take the changes of `keys`, and of the keys in those sections, off a manifest."""
    if not isinstance(event, StepCommitted):
        return event
    prefixes = tuple(f"{key}." for key in keys)
    return replace(event, settings=[each for each in event.settings if not f"{each.key}.".startswith(prefixes)])


def _advantages(groups: list[GroupFinished], packer: PackerConfig) -> list[AcceptedGroup]:
    advantage, taken = load_advantage(packer.advantage), []
    for group in groups:
        if isinstance(verdict := score(group, advantage), Drop):
            raise ConfigError(f"packer.advantage fails on group {group.group}: {verdict.detail}")
        taken.append(verdict)
    return taken
