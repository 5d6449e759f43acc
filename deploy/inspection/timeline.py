"""What `rollbus inspect` shows without options: a run's events in order, as JSON and as lines."""

import time
from collections.abc import Iterable, Iterator

import msgspec

from bus.recording.history import History
from bus.recording.index import DAMAGE
from bus.recording.reader import Warn
from deploy.console.wording import counted
from deploy.inspection.text import metric_pairs
from deploy.inspection.views import Json
from schemas.events import (
    CheckpointSaved,
    DamageFound,
    EnginesReported,
    Evaluated,
    Event,
    JoinedEngine,
    PauseSet,
    Rewound,
    RosterChanged,
    RunFinished,
    SetAside,
    SettingChange,
    SettingsChanged,
    StepTrained,
    WeightsPublished,
)

CHANGES = frozenset({"set", "set_ended", "set_cancelled", "joined", "draining", "left", "rewind", "fork"})
"""The kinds of entries that say how somebody changed the run."""
_SHOWN = (
    StepTrained,
    WeightsPublished,
    EnginesReported,
    Evaluated,
    PauseSet,
    CheckpointSaved,
    RunFinished,
    DamageFound,
    SetAside,
    SettingsChanged,
    RosterChanged,
    Rewound,
)
_ROSTER_WAS_LOST = "it has not been listed since the run or its log last restarted"
_STEP_METRICS = ("reward_mean", "loss", "grad_norm", "mismatch_kl", "route_disagreement", "policy_lag")


def timeline(history: History, warn: Warn, kinds: Iterable[type[Event]] = _SHOWN) -> Iterator[Json]:
    """List the run's events, with `time` in seconds since 1970. A step trained again after a crash appears twice."""
    recording, follower = history.recording, _Follower()
    for _, record in recording.readable(recording.index.marks(*(kind.topic for kind in kinds), DAMAGE), warn):
        yield from ({"time": record.time, **entry} for entry in follower.entries(record.event))


def with_times(entries: Iterable[Json]) -> list[Json]:
    """Leave out what a replay took over from its original, whose `time` is 0."""
    return [entry for entry in entries if entry["time"]]


class _Follower:
    """Several events give a whole state, and their entries say how it differs from the one before."""

    def __init__(self) -> None:
        self._served: dict[str, str | None] = {}
        self._settings: dict[tuple[str, int, float], SettingChange] = {}
        self._roster: dict[str, JoinedEngine] = {}

    def entries(self, event: Event) -> Iterator[Json]:
        match event:
            case StepTrained():
                yield {"kind": "step", "step": event.step, "metrics": event.metrics}
            case WeightsPublished():
                yield {"kind": "weights", "label": event.label}
            case EnginesReported():
                yield from self._updates(event)
            case Evaluated():
                yield {"kind": "evaluation", "step": event.step, "label": event.label, "metrics": event.metrics}
            case PauseSet():
                yield {"kind": "pause" if event.paused else "resume"}
            case CheckpointSaved():
                yield {"kind": "checkpoint", "step": event.step}
            case RunFinished():
                yield {"kind": "finished", "step": event.step}
            case DamageFound(mended=True):
                yield {"kind": "damage", "path": event.path, "problem": event.problem}
            case SetAside():
                yield {"kind": "set_aside", "subject": event.found_on, "reason": event.reason}
            case SettingsChanged():
                yield from self._changed_settings(event)
            case RosterChanged():
                yield from self._changed_roster(event)
            case Rewound():
                if event.parent:  # A fork's config has its parent's changes, and it never had its parent's engines.
                    self._settings, self._roster = {}, {}
                yield rewind_view(event)

    def _updates(self, event: EnginesReported) -> Iterator[Json]:
        for engine in event.engines:
            if self._served.get(engine.name) != engine.label:
                self._served[engine.name] = engine.label
                state = {"label": engine.label, "paused_s": engine.paused_s, "problem": engine.problem}
                yield {"kind": "update", "engine": engine.name, **state}

    def _changed_settings(self, event: SettingsChanged) -> Iterator[Json]:
        before, self._settings = self._settings, {(each.key, each.step, each.value): each for each in event.changes}
        for name, change in (before | self._settings).items():
            entry = {"key": change.key, "value": change.value, "step": change.step}
            if name not in before:
                yield {"kind": "set", **entry}
            if name not in self._settings:
                if change.last_step is None:
                    yield {"kind": "set_cancelled", **entry}
            elif change.last_step is not None and change != before.get(name):
                yield {"kind": "set_ended", **entry, "last_step": change.last_step}

    def _changed_roster(self, event: RosterChanged) -> Iterator[Json]:
        before, self._roster = self._roster, {engine.name: engine for engine in event.engines}
        reasons = {departure.name: departure.reason for departure in event.departures}
        for name in before:
            if name not in self._roster:
                yield {"kind": "left", "engine": name, "reason": reasons.get(name, _ROSTER_WAS_LOST)}
        for name, engine in self._roster.items():
            was = before.get(name)
            if was is None or was.url != engine.url or (was.draining and not engine.draining):
                yield {"kind": "joined", "engine": name, "url": engine.url}
            if engine.draining and not (was and was.draining):
                yield {"kind": "draining", "engine": name}


def rewind_view(event: Rewound) -> Json:
    return {
        "kind": "fork" if event.parent else "rewind",
        "step": event.step,
        "parent": msgspec.to_builtins(event.parent),
        "superseded": event.superseded,
        "first_group": event.first_group,
        "changes": event.changes,
    }


def timeline_lines(entries: Iterable[Json]) -> Iterator[str]:
    for entry in entries:
        stamp = time.strftime("%m-%d %H:%M:%S", time.localtime(entry["time"])) if entry["time"] else ""
        yield from (f"{stamp:14}  {line}" for line in entry_lines(entry))


def entry_lines(entry: Json) -> list[str]:
    return [describe_entry(entry), *(f"  {change}" for change in entry.get("changes", []))]


def describe_entry(entry: Json) -> str:
    match entry["kind"]:
        case "step":
            return f"step {entry['step']}  " + metric_pairs(entry["metrics"], _STEP_METRICS)
        case "evaluation":
            means = [name for name in entry["metrics"] if name.split("/", 2)[-1] in ("reward_mean", "tasks")]
            return f"evaluation of {entry['label']}  " + metric_pairs(entry["metrics"], means)
        case "weights":
            return f"  weights {entry['label']} published"
        case "update" if entry["label"]:
            return f"  {entry['engine']} serves {entry['label']}, after a pause of {entry['paused_s']:.2f} s"
        case "update":
            cause = f": {entry['problem']}" if entry["problem"] else ""
            return f"  {entry['engine']} serves nothing{cause}"
        case "pause" | "resume":
            return f"an operator's {entry['kind']}"
        case "damage":
            return f"damage: {entry['problem']}"
        case "set_aside":
            return f"a message on {entry['subject']} was set aside: {entry['reason']}"
        case "set":
            return f"set {entry['key']} = {entry['value']} from step {entry['step']}"
        case "set_cancelled":
            return f"cancelled {entry['key']} = {entry['value']}, which was set from step {entry['step']}"
        case "set_ended":
            return f"a resume's config overrides {entry['key']} = {entry['value']} after step {entry['last_step']}"
        case "joined":
            return f"{entry['engine']} joins, at {entry['url']}"
        case "draining":
            return f"{entry['engine']} drains"
        case "left":
            return f"{entry['engine']} leaves: {entry['reason']}"
        case "fork" | "rewind":
            cause = f"forked from {entry['parent']['path']} at" if entry["parent"] else "went back to"
            groups = counted(entry["superseded"], "group")
            return f"{cause} step {entry['step']}, which superseded {groups}"
    return f"{entry['kind']} at step {entry['step']}"
