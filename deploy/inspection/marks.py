"""The steps at which a run restarted, was forked or had its settings changed, to be marked on its curves."""

from typing import Literal, NamedTuple

from bus.recording.config_history import ConfigHistory
from bus.recording.history import History
from bus.recording.index import Mark
from bus.recording.reader import Warn
from bus.recording.segments import segment_and_offset
from deploy.forking.settings import all_differences
from deploy.inspection.timeline import describe_entry, timeline
from deploy.inspection.views import Json
from schemas.errors import RollbusError
from schemas.events import ModelAnnounced, Rewound, RunConfigured, SettingsChanged, StepTrained


class CurveMark(NamedTuple):
    step: int
    """The first step after the restart or the fork, or the first that has the changed setting."""
    kind: Literal["restart", "fork", "change"]
    text: str


def find_marks(history: History, warn: Warn) -> list[CurveMark]:
    """List the marks in the order of steps. A fork has those of its parent up to the step of the fork."""
    return sorted(dict.fromkeys([*_changes(history, warn), *_restarts(history, warn)]))


def _changes(history: History, warn: Warn) -> list[CurveMark]:
    """Forks, resumes that went back, and the changes of `rollbus set` that some step has or will have."""
    standing: list[Json] = []
    for entry in timeline(history, warn, kinds=(SettingsChanged, Rewound)):
        kind = entry["kind"]
        if kind == "fork":
            standing = [each for each in standing if each["step"] <= entry["step"]]
        if kind in ("set", "fork", "rewind"):
            standing.append(entry)
        elif kind == "set_cancelled" or (kind == "set_ended" and entry["last_step"] < entry["step"]):
            standing = [each for each in standing if not _is_same_setting(each, entry)]
    return [_mark_of(entry) for entry in standing]


def _is_same_setting(entry: Json, other: Json) -> bool:
    return all(entry.get(name) == other[name] for name in ("key", "value", "step"))


def _mark_of(entry: Json) -> CurveMark:
    if entry["kind"] == "set":
        return CurveMark(entry["step"], "change", describe_entry(entry))
    step, changes = entry["step"], entry["changes"]
    if parent := entry["parent"]:
        return CurveMark(step + 1, "fork", "; ".join([f"forked from {parent['path']} at step {step}", *changes]))
    return CurveMark(step + 1, "change", "; ".join([f"resumed from step {step} with changes", *changes]))


def _restarts(history: History, warn: Warn) -> list[CurveMark]:
    """Find each step before which the trainer or the broker started again, unless that was for a fork or a rewind.

    A trainer that restarts trains the steps since its checkpoint again, and announces its model again.
    """
    topics = StepTrained.topic, ModelAnnounced.topic, RunConfigured.topic, Rewound.topic
    found: list[CurveMark] = []
    previous: Mark | None = None
    config = config_before = None
    since: set[str] = set()
    for mark in history.recording.index.marks(*topics):
        if mark.topic != StepTrained.topic:
            since.add(mark.topic)
            config = mark if mark.topic == RunConfigured.topic else config
            continue
        if previous and Rewound.topic not in since:
            if mark.step <= previous.step:
                found.append(
                    CurveMark(mark.step, "restart", f"restarted after step {previous.step}, from a checkpoint")
                )
            elif ModelAnnounced.topic in since or _has_another_broker(history, previous, mark):
                found.append(CurveMark(mark.step, "restart", f"restarted after step {previous.step}"))
            if config and config_before and (changes := _differences(history, config_before, config, warn)):
                found.append(CurveMark(mark.step, "change", "; ".join(changes)))
        previous, config_before, since = mark, config, set()
    return found


def _has_another_broker(history: History, before: Mark, after: Mark) -> bool:
    """A segment that a fork copied from its parent belongs to no broker, and has no epoch."""
    first, second = (segment_and_offset(mark.position)[0] for mark in (before, after))
    if first == second:
        return False
    try:
        return history.recording.segments.header(second).epoch not in (
            "",
            history.recording.segments.header(first).epoch,
        )
    except RollbusError:  # A damaged header hides no record.
        return False


def _differences(history: History, before: Mark, after: Mark, warn: Warn) -> list[str]:
    if before == after:
        return []
    configs = ConfigHistory(history.recording)
    try:
        was, now = (configs.load(history.recording.event(mark, RunConfigured)) for mark in (before, after))
    except RollbusError as error:
        warn(f"a change of settings is not marked: {error}")
        return []
    return [str(each) for each in all_differences(was, now)]
