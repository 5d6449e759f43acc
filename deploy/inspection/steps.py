"""What `rollbus inspect --step` shows, as JSON and as lines."""

from collections.abc import Iterator

import msgspec

from bus.recording.fates import drops_since_rewind, rewinds_to
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.text import metric_pairs, on_engines
from deploy.inspection.timeline import entry_lines, rewind_view
from deploy.inspection.views import Json, engines_of, group_view
from schemas.config.steering import is_weight
from schemas.events import Drop, GroupDropped, GroupFinished, SettingChange, SettingsChanged


def step_view(history: History, number: int, warn: Warn) -> Json:
    """Describe one step. `engines` is what each engine served when the step was committed.

    The groups that a rewind superseded just before the step are counted in `rewinds`, and are not among the `drops`.
    """
    groups = [group_view(outcome) for outcome in history.trained_in(number)]
    drops = drops_since_rewind(history, number)
    results = history.results_of([drop.group for drop in drops], number)
    changes = _changed_settings(history, number, warn)
    return {
        "step": number,
        "metrics": history.metrics_of(number),
        "weight_versions": sorted({label for group in groups for label in group["weight_versions"]}),
        "settings": [{"key": each.key, "value": each.value, "step": each.step} for each in changes],
        "rewinds": list(map(rewind_view, rewinds_to(history, number - 1))),
        "engines": msgspec.to_builtins(history.engines_at(number)),
        "groups": groups,
        "drops": [_drop_view(drop, results.get(drop.group)) for drop in drops],
    }


def step_lines(view: Json) -> Iterator[str]:
    yield f"step {view['step']}, sampled from {', '.join(view['weight_versions'])}"
    metrics = view["metrics"] or {}
    yield from (f"  {metric_pairs(metrics, [name])}" for name in metrics if name != "step")
    yield from (line for rewind in view["rewinds"] for line in entry_lines(rewind))
    yield from (f"{each['key']} = {each['value']}, set from step {each['step']}" for each in view["settings"])
    yield from (f"{engine['name']} served {engine['label'] or 'nothing'}" for engine in view["engines"])
    for group in view["groups"]:
        rewards = " ".join(f"{reward:.3g}" for reward in group["rewards"])
        where = f"group {group['group']}  {group['env']} task {group['task']}"
        source = ", ".join(group["weight_versions"]) + on_engines(group["engines"])
        yield f"{where}  {sum(group['tokens'])} tokens from {source}  rewards {rewards}"
    for drop in view["drops"]:
        task = f"  {drop['env']} task {drop['task']}" if drop["env"] else ""
        yield f"dropped group {drop['group']}{task}{on_engines(drop['engines'])}  {drop['reason']}: {drop['detail']}"


def _changed_settings(history: History, step: int, warn: Warn) -> list[SettingChange]:
    """The changes of `rollbus set` that `step` has. Its manifest lists all but those of environments' weights."""
    recording = history.recording
    committed_at = recording.manifests()[step].position
    earlier = [mark for mark in recording.index.marks(SettingsChanged.topic) if mark.position < committed_at]
    weights: dict[str, SettingChange] = {}
    for _, record in recording.readable(earlier[-1:], warn):
        if isinstance(record.event, SettingsChanged):
            weights = {each.key: each for each in record.event.changes if is_weight(each.key) and each.holds_at(step)}
    return [*history.step(step).settings, *weights.values()]


def _drop_view(drop: Drop, result: GroupFinished | GroupDropped | None) -> Json:
    return msgspec.structs.asdict(drop) | {
        "env": result and result.env,
        "task": result and result.task,
        "engines": engines_of(result) if result else [],
    }
