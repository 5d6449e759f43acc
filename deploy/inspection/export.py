"""Rollouts as JSON Lines."""

import json
from collections.abc import Iterable, Iterator

from bus.recording.fates import Fate, fates, fates_in
from bus.recording.history import History, Outcome
from bus.recording.reader import Warn
from deploy.inspection.decoding import Decode, find_decoder
from deploy.inspection.dropped import dropped_view
from deploy.inspection.views import rollout_views
from schemas.events import GroupDropped, GroupFinished


def export_rollouts(history: History, step: int | None, *, routes: bool, warn: Warn) -> Iterator[str]:
    """Make a JSON line for each rollout whose payload is still there. `dropped` says why one was not trained on."""
    outcomes = history.trained_in(step) if step else (fate.outcome for fate in fates(history))
    return _rollout_lines(history, outcomes, find_decoder(history, warn), routes=routes, warn=warn)


def fates_to_export(history: History, step: int | None) -> Iterator[Fate]:
    """Those of `step`, which may be the one that is being filled, or else all. Raises `RunError` for any later step."""
    if step and step - 1 not in (0, *history.steps):
        history.step(step)  # Says which steps there are.
    return fates_in(history, step) if step else fates(history)


def export_dropped(history: History, step: int | None) -> Iterator[str]:
    """Make a JSON line for each group that a worker gave up, or only for those listed while `step` was filled."""
    return (
        json.dumps(dropped_view(history.files, fate.result, superseded=fate.superseded))
        for fate in fates_to_export(history, step)
        if isinstance(fate.result, GroupDropped) and not fate.skipped
    )


def _rollout_lines(
    history: History, outcomes: Iterable[Outcome], decode: Decode | None, *, routes: bool, warn: Warn
) -> Iterator[str]:
    left_out = 0
    for outcome in outcomes:
        if not isinstance(outcome.result, GroupFinished):
            continue
        is_unreadable = outcome.drop is not None and outcome.drop.reason in ("malformed", "payload_lost")
        # A power cut can leave holes in a payload's file, and only a group that is trained on is then sampled again.
        is_there = history.files.is_whole if outcome.step is None else history.files.has
        if is_unreadable or not is_there(outcome.result.payload):
            left_out += 1
        else:
            yield from map(json.dumps, rollout_views(history, outcome, decode, routes=routes))
    if left_out:
        warn(f"left out {left_out} groups whose payloads are deleted or unreadable")
