"""The report of a rescoring, as lines for a person."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from deploy.console.wording import counted
from deploy.rescoring.report import Json

_STEP_ROWS = 12
_SHOWN_CHARACTERS = 300
_HEADINGS = "rollouts", "rewards changed", "advantages changed", "mean reward"
_SUMMED = "rollouts", "rewards_changed", "advantages_changed"
_VERDICTS = {
    "counts": "would now count",
    "no_signal": "would have no signal",
    "may_count": "no longer fail, but have too few finished rollouts to show a signal",
    "fails": "would fail",
    "unknown": "cannot be scored from what was recorded",
}


def report_lines(report: Json) -> Iterator[str]:
    """The conclusion comes last, where the terminal leaves it in view."""
    sections = [
        _table("environment", list(report["envs"].items())),
        _table("steps", _step_rows(report)) if _changes_anything(report) else [],
        _drop_lines(report),
        _failure_lines(report),
        *map(_example_lines, report["examples"]),
        report["notes"],
    ]
    for section in sections:
        if lines := list(section):
            yield from (*lines, "")
    yield from _conclusion(report)


def _changes_anything(report: Json) -> bool:
    return bool(report["first_step"] or report["first_reward_step"])


def _table(heading: str, rows: Sequence[tuple[str, Json]]) -> Iterator[str]:
    cells = [(name, *_cells(counts)) for name, counts in rows if counts["rollouts"]]
    table = [(heading, *_HEADINGS), *cells] if cells else []
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for name, *figures in table:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])


def _cells(counts: Json) -> tuple[str, ...]:
    rollouts = counts["rollouts"]
    changed = (f"{counts[key]:,} ({counts[key] / rollouts:.1%})" for key in ("rewards_changed", "advantages_changed"))
    return f"{rollouts:,}", *changed, f"{counts['old_reward_mean']:.4g} -> {counts['new_reward_mean']:.4g}"


def _step_rows(report: Json) -> list[tuple[str, Json]]:
    """One row for the steps before any change, and a few of equal length for the rest."""
    steps = [step for step in report["steps"] if step["rollouts"]]
    first_change = min(filter(None, (report["first_step"], report["first_reward_step"])))
    before = [step for step in steps if step["step"] < first_change]
    after = steps[len(before) :]
    size = math.ceil(len(after) / _STEP_ROWS) or 1
    return [_joined(run) for run in (before, *(after[at : at + size] for at in range(0, len(after), size))) if run]


def _joined(steps: list[Json]) -> tuple[str, Json]:
    counts: Json = {key: sum(step[key] for step in steps) for key in _SUMMED}
    for key in "old_reward_mean", "new_reward_mean":
        counts[key] = sum(step[key] * step["rollouts"] for step in steps) / counts["rollouts"]
    first, last = steps[0]["step"], steps[-1]["step"]
    return str(first) if first == last else f"{first}-{last}", counts


def _drop_lines(report: Json) -> Iterator[str]:
    for reason, verdicts in report["dropped"].items():
        fates = ", ".join(
            f"{verdicts[verdict]:,} {words}" for verdict, words in _VERDICTS.items() if verdict in verdicts
        )
        yield f"Of {counted(sum(verdicts.values()), 'group')} dropped as {reason}, {fates}."
    if groups := sum(counts["trained_now_no_signal"] for counts in report["envs"].values()):
        yield f"Of the trained groups, {groups:,} would now be dropped as no_signal."


def _failure_lines(report: Json) -> Iterator[str]:
    for reason, groups in report["failures"].items():
        yield f"{counted(groups, 'group')} that had rewards would now be dropped as {reason}:"
        for failure in report["failure_examples"]:
            if failure["reason"] == reason:
                yield f"  {_place(failure)}: {_shortened(failure['detail'])}"
                yield f"    {failure['inspect_command']}"


def _example_lines(example: Json) -> Iterator[str]:
    old, new = (_advantage(example[key]) for key in ("old_advantage", "new_advantage"))
    yield f"reward {example['old_reward']:.6g} -> {example['new_reward']:.6g}, advantage {old} -> {new}"
    yield f"  {_place(example)}"
    for key in "prompt", "answer", "text":
        if example[key] is not None:
            yield f"  {key + ':':<8}{_shortened(_quoted(example[key]))}"
    yield f"  {example['inspect_command']}"


def _advantage(advantage: float | None) -> str:
    return "none" if advantage is None else f"{advantage:.3g}"


def _place(entry: Json) -> str:
    dropped = f", dropped as {entry['dropped']}" if entry["dropped"] else ""
    return f"step {entry['step']}, group {entry['group']}, {entry['env']} task {entry['task']}{dropped}"


def _quoted(value: Any) -> str:
    return repr(value) if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(text: str) -> str:
    """Leave out the middle, since an answer is usually at the end."""
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _conclusion(report: Json) -> Iterator[str]:
    first, certain = report["first_step"], report["first_step_is_certain"]
    steps = f"steps {report['from_step']} to {report['to_step']}" if report["to_step"] else "the dropped groups"
    if first is None:
        scope = f"what could be scored of {steps}" if report["unscored"] else steps
        if step := report["first_reward_step"]:
            yield f"Rewards change from step {step} on, but no trained advantage does in {scope}."
        else:
            yield f"No reward and no trained advantage changes in {scope}."
        return
    if certain:
        yield f"The first step touched is {first}."
    else:
        yield f"The first step touched is {first} or an earlier one, since not every group before it was scored."
    if report["failures"]:
        yield "A trained group whose reward now fails counts as a change. Check those failures before you fork."
    yield f"To go on from step {first - 1} with these scores:"
    yield f"  {report['fork_command']}"
