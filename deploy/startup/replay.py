"""Making the directory of a replay, whose recording holds some of another run's steps to train on again."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from bus.recording.history import History
from bus.recording.segments import Record, Recording
from consumers.packer.advantages import load_advantage
from consumers.packer.checks import score
from schemas.config.loading import dump_config
from schemas.config.packer import PackerConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, RunError
from schemas.events import AcceptedGroup, CheckpointSaved, Drop, Event, StepCommitted, released
from schemas.runtime.files import move_into_place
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
    last = min(history.step(last).step if last else max(history.steps), max_steps)
    gone = [min(history.steps) - 1]
    gone += [step for step in history.steps if not all(map(history.has_payload, history.groups_of(step)))]
    floor = max(step for step in gone if step <= last)
    starts = sorted(step + 1 for step in {0, *_checkpoints(history)} if floor <= step < last)
    if not starts:
        later = min(
            (step + 1 for step in _checkpoints(history) if max(gone) <= step < max(history.steps)), default=None
        )
        reach = f"the earliest step that it can reach is {later}" if later else "it can reach no step"
        raise RunError(f"a replay cannot reach step {last}, whose checkpoint or payloads are gone; {reach}")
    if first and first > last:
        raise RunError(f"a replay cannot start at step {first} and end at step {last}")
    if first and first < starts[0]:
        raise RunError(f"a replay cannot start at step {first}; the earliest step that it can reach is {starts[0]}")
    return range(max(start for start in starts if start <= (first or starts[0])), last + 1)


def prepare_replay(history: History, config: RunConfig, steps: range, out: Path, *, portable: bool) -> RunDir:
    """Write the replay's directory `out`. Unless `portable`, its large files are hard links to the original's."""
    _refuse_settled(history.config, config)
    if out.exists() and any(out.iterdir()):
        raise RunError(f"{out} is not empty; choose another --out")
    source, draft = history.run_dir, RunDir(out.resolve().with_name(f".{out.resolve().name}.draft"))
    bring = shutil.copyfile if portable else _link_or_copy
    shutil.rmtree(draft.path, ignore_errors=True)
    try:
        draft.create_id()
        draft.config.write_text(dump_config(config), encoding="utf-8")
        if source.identity.exists():
            shutil.copyfile(source.identity, draft.identity)
        recorded = {step: history.metrics[step] for step in steps if step in history.metrics}
        kept = {step: {name: values.get(name) for name in ("loss", "grad_norm")} for step, values in recorded.items()}
        draft.replay_plan.write_bytes(
            msgspec.json.encode(ReplayPlan(first_step=steps[0], last_step=steps[-1], recorded=kept))
        )
        start = _checkpoints(history).get(steps[0] - 1)
        if start:
            shutil.copytree(source.inside(start.path), draft.inside(start.path), copy_function=bring)
        _bring_payloads(history, steps, draft, bring)
        events = [history.model, start, *_events(history, config.packer, steps)]
        Recording(draft).begin_segment("", 0).append((Record(0, event) for event in events if event), durably=True)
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


def _checkpoints(history: History) -> dict[int, CheckpointSaved]:
    saved = (record.event for record in history.records if isinstance(record.event, CheckpointSaved))
    return {event.step: event for event in saved if history.run_dir.inside(event.path).is_dir()}


def _bring_payloads(history: History, steps: range, to: RunDir, bring: Callable[[Path, Path], object]) -> None:
    for step in steps:
        for group in history.groups_of(step):
            if not history.files.is_whole(group.payload):
                raise RunError(f"the payload {history.files.path(group.payload)} of step {step} is damaged")
            if group.payload.inline is None and not (path := to.payloads / group.payload.name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                bring(history.files.path(group.payload), path)


def _events(history: History, packer: PackerConfig, steps: range) -> Iterator[Event]:
    rescored = packer.advantage != history.config.packer.advantage
    unopened = deque(sorted(taken.group for step in steps for taken in history.step(step).taken))
    for step in steps:
        manifest, groups = history.step(step), []
        while unopened and unopened[0] < manifest.totals.opened:
            groups.append(unopened.popleft())
        yield from released(groups)
        yield from history.groups_of(step)
        yield replace(manifest, drops=[], taken=_advantages(history, packer, manifest) if rescored else manifest.taken)


def _advantages(history: History, packer: PackerConfig, manifest: StepCommitted) -> list[AcceptedGroup]:
    advantage, taken = load_advantage(packer.advantage), []
    for group in history.groups_of(manifest.step):
        if isinstance(verdict := score(group, advantage), Drop):
            raise ConfigError(f"packer.advantage fails on group {group.group}: {verdict.detail}")
        taken.append(verdict)
    return taken


def _link_or_copy(source: Path | str, target: Path | str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copyfile(source, target)
