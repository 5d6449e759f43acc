"""Groups and rollouts as plain JSON values, for `rollbus inspect` and `rollbus export`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from bus.recording.history import History, Outcome, StoredSample
from deploy.inspection.decoding import Decode
from schemas.columns import LOGPROBS, STANDARD_NAMES, TOKENS, Ragged, Values, dense
from schemas.errors import RunError
from schemas.events import GroupDropped, GroupFinished

Json = dict[str, Any]


def engines_of(result: GroupFinished | GroupDropped) -> list[str]:
    """The engines that sampled any of a group's rollouts."""
    return sorted(set(result.engines if isinstance(result, GroupDropped) else chain.from_iterable(result.engines)))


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
        "engines": engines_of(group),
    }


def rollout_views(history: History, outcome: Outcome, decode: Decode | None, *, routes: bool) -> Iterator[Json]:
    """Raises `PayloadError` for a payload that cannot be read, and `RunError` for a group too malformed to show."""
    try:
        yield from _rollout_views(history, outcome, decode, routes=routes)
    except (LookupError, OverflowError, TypeError, ValueError):
        if not (outcome.drop and outcome.drop.reason == "malformed"):
            raise
        raise RunError(
            f"group {outcome.drop.group} cannot be shown, since it was dropped as malformed: {outcome.drop.detail}"
        ) from None


def _rollout_views(history: History, outcome: Outcome, decode: Decode | None, *, routes: bool) -> Iterator[Json]:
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
            "engines": group.engines[index] if index < len(group.engines) else [],
            "samples": [_sample_view(history, group, sample, decode, routes=routes) for sample in samples],
        }


def rollout_view(history: History, outcome: Outcome, rollout: int, decode: Decode | None) -> Json:
    finished = outcome.finished
    if rollout >= len(finished.rollouts):
        raise RunError(f"group {finished.group} has rollouts 0 to {len(finished.rollouts) - 1}")
    return next(view for view in rollout_views(history, outcome, decode, routes=True) if view["rollout"] == rollout)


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
