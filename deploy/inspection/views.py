"""What `rollbus inspect` and `rollbus export` show, as plain JSON values."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from bus.recording.history import History, Outcome, StoredSample
from bus.recording.index import DAMAGE
from schemas.columns import LOGPROBS, STANDARD_NAMES, TOKENS, Ragged, Values, dense
from schemas.config.model import ModelConfig
from schemas.errors import ModelError, RunError
from schemas.events import (
    CheckpointSaved,
    DamageFound,
    Drop,
    EnginesReported,
    Evaluated,
    Event,
    GroupDropped,
    GroupFinished,
    PauseSet,
    RunFinished,
    SetAside,
    StepTrained,
    WeightsPublished,
)
from schemas.model.tokenizer import load_tokenizer

Json = dict[str, Any]
Decode = Callable[[list[int]], str]
_TIMELINE = StepTrained, WeightsPublished, EnginesReported, Evaluated, PauseSet, CheckpointSaved, RunFinished
_MISHAPS = DamageFound.topic, SetAside.topic, DAMAGE


def timeline(history: History, warn: Callable[[str], None]) -> Iterator[Json]:
    """List the run's events, with `time` in seconds since 1970. A step trained again after a crash appears twice."""
    recording = history.recording
    served: dict[str, str | None] = {}
    marks = recording.index.marks(*(kind.topic for kind in _TIMELINE), *_MISHAPS)
    for _, record in recording.readable(marks, warn):
        yield from ({"time": record.time, **entry} for entry in _entries(record.event, served))


def _entries(event: Event, served: dict[str, str | None]) -> Iterator[Json]:
    match event:
        case StepTrained():
            yield {"kind": "step", "step": event.step, "metrics": event.metrics}
        case WeightsPublished():
            yield {"kind": "weights", "label": event.label}
        case EnginesReported():
            for engine in event.engines:
                if served.get(engine.name) != engine.label:
                    served[engine.name] = engine.label
                    state = {"label": engine.label, "paused_s": engine.paused_s, "problem": engine.problem}
                    yield {"kind": "update", "engine": engine.name, **state}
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


def step_view(history: History, number: int) -> Json:
    """Describe one step. `engines` is what each engine served when the step was committed."""
    groups = [group_view(outcome) for outcome in history.trained_in(number)]
    drops = history.drops_of(number)
    results = history.results_of([drop.group for drop in drops], number)
    return {
        "step": number,
        "metrics": history.metrics_of(number),
        "weight_versions": sorted({label for group in groups for label in group["weight_versions"]}),
        "engines": msgspec.to_builtins(history.engines_at(number)),
        "groups": groups,
        "drops": [_drop_view(drop, results.get(drop.group)) for drop in drops],
    }


def _drop_view(drop: Drop, result: GroupFinished | GroupDropped | None) -> Json:
    return msgspec.structs.asdict(drop) | {"env": result and result.env, "task": result and result.task}


def group_view(outcome: Outcome) -> Json:
    group, step, advantages = outcome.finished, outcome.step, outcome.advantages
    return {
        "group": group.group,
        "step": step,
        "dropped": outcome.drop and outcome.drop.reason,
        "env": group.env,
        "task": group.task,
        "rewards": [rollout.reward for rollout in group.rollouts],
        "advantages": advantages,
        "tokens": [sum(sample.length for sample in rollout.samples) for rollout in group.rollouts],
        "weight_versions": sorted({span.label for sample in group.samples() for span in sample.sampled}),
    }


def rollout_views(history: History, outcome: Outcome, decode: Decode | None, *, routes: bool) -> Iterator[Json]:
    group, step, advantages = outcome.finished, outcome.step, outcome.advantages
    for index, (rollout, samples) in enumerate(zip(group.rollouts, history.samples(group), strict=True)):
        yield {
            "group": group.group,
            "rollout": index,
            "step": step,
            "dropped": outcome.drop and outcome.drop.reason,
            "env": group.env,
            "task": group.task,
            "split": group.split,
            "reward": rollout.reward,
            "metrics": {name: values[index] for name, values in group.metrics.items() if values[index] is not None},
            "advantage": advantages[index] if advantages else None,
            "masked": index in group.masked,
            "turn_returns": group.turn_returns[index] if group.turn_returns else None,
            "finish_reason": rollout.finish_reason,
            "samples": [_sample_view(history, group, sample, decode, routes=routes) for sample in samples],
        }


def rollout_view(history: History, outcome: Outcome, rollout: int, decode: Decode | None) -> Json:
    finished = outcome.finished
    if rollout >= len(finished.rollouts):
        raise RunError(f"group {finished.group} has rollouts 0 to {len(finished.rollouts) - 1}")
    return next(view for view in rollout_views(history, outcome, decode, routes=True) if view["rollout"] == rollout)


def find_decoder(history: History, warn: Callable[[str], None]) -> Decode | None:
    """Return a function from tokens to text, or warn and return None if the tokenizer cannot be loaded."""
    return load_decoder(history.config.model, warn)


def load_decoder(model: ModelConfig, warn: Callable[[str], None]) -> Decode | None:
    if model.snapshot and not Path(model.snapshot).is_dir():  # The run comes from another machine.
        model = model.model_copy(update={"snapshot": None})
    try:
        backend = load_tokenizer(model).backend_tokenizer
    except ModelError as error:
        warn(f"showing ids and no text: {error}")
        return None
    return lambda tokens: str(backend.decode(tokens, skip_special_tokens=False))


def _sample_view(
    history: History, group: GroupFinished, stored: StoredSample, decode: Decode | None, *, routes: bool
) -> Json:
    view = sample_view(stored, decode)
    if routes:
        rows = history.routes(group, stored.number)
        view["routes"] = None if rows is None else rows.tolist()
    return view


def sample_view(stored: StoredSample, decode: Decode | None) -> Json:
    """Describe one sample. `parts` cuts its tokens into given ones, with no `weights`, and sampled ones."""
    tokens: list[int] = dense(stored.columns, TOKENS).tolist()
    cuts: list[tuple[int, int, str | None]] = []
    for span in stored.sample.sampled:
        cuts += [(cuts[-1][1] if cuts else 0, span.start, None), (span.start, span.end, span.label)]
    parts = [
        {"start": start, "end": end, "weights": label, "text": decode(tokens[start:end]) if decode else None}
        for start, end, label in cuts
        if end > start
    ]
    view: Json = {
        "text": decode(tokens) if decode else None,
        "parts": parts,
        "tokens": tokens,
        "logprobs": dense(stored.columns, LOGPROBS).tolist(),
    }
    if added := {name: _as_lists(rows) for name, rows in stored.columns.items() if name not in STANDARD_NAMES}:
        view["columns"] = added
    return view


def _as_lists(rows: Values) -> Any:
    if isinstance(rows, Ragged):
        return [rows[token : token + 1].values.tolist() for token in range(len(rows))]
    return rows.tolist()
