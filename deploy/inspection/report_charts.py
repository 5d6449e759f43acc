"""Which charts a report has, and which metrics, runs and marks are on each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from deploy.console.evaluation import passes_to_show
from deploy.inspection.charts import Chart, Line, Rule, line_chart
from deploy.inspection.curves import STEP_PARTS, TITLES, Curves, is_held_out_reward
from deploy.inspection.marks import CurveMark

LETTERS = {"restart": "R", "fork": "F", "change": "S"}
_MOST_CHARTS = 48
_MOST_LINES = 12
_REWARDS = {"reward_mean": "", "sampled_reward_mean": ", all sampled"}
_COUNTS = {"turns": "Turns", "tool_calls": "Tool calls", "malformed_tool_calls": "Malformed tool calls"}


class RunCurves(NamedTuple):
    name: str
    curves: Curves
    marks: list[CurveMark]


@dataclass(frozen=True)
class _Subject:
    """One chart's metrics, each with its name in the legend."""

    title: str
    lines: dict[str, str]
    dots: dict[str, str] = field(default_factory=dict)


def run_charts(runs: Sequence[RunCurves]) -> tuple[list[Chart], int]:
    """Return the charts, and how many curves there was no room for.

    With one run, colours tell a chart's metrics apart. With several they tell the runs apart, so a chart has one metric.
    """
    names = sorted({name for run in runs for name in run.curves.names()})
    subjects = list(_subjects_of_one(names) if len(runs) == 1 else _subjects_of_several(names))
    subjects += _parts(names, runs, separate=len(runs) > 1)
    rules, last_step = chart_rules(runs), max(run.curves.last_step for run in runs)
    charts = [line_chart(each.title, _lines(each, runs), rules, last_step) for each in subjects[:_MOST_CHARTS]]
    left_out = sum(max(len(each.lines) - _MOST_LINES, 0) for each in subjects[:_MOST_CHARTS])
    left_out += sum(len(each.lines) for each in subjects[_MOST_CHARTS:])
    return [chart for chart in charts if chart], left_out


def chart_rules(runs: Sequence[RunCurves]) -> list[Rule]:
    """Make a rule for each mark. A mark that runs share, as a fork does with its parent, is drawn once."""
    owners: dict[CurveMark, list[int]] = {}
    for number, run in enumerate(runs):
        for mark in run.marks:
            owners.setdefault(mark, []).append(number)
    rules = []
    for mark, numbers in sorted(owners.items()):
        whose = f"{', '.join(runs[number].name for number in numbers)}: " if len(runs) > 1 else ""
        style = numbers[0] if len(numbers) == 1 < len(runs) else None
        rules.append(Rule(mark.step, LETTERS[mark.kind], f"{whose}{mark.text}", style))
    return rules


def _lines(subject: _Subject, runs: Sequence[RunCurves]) -> list[Line]:
    def points(run: RunCurves, metric: str) -> list[tuple[float, float]]:
        return list(zip(*run.curves.curve(metric), strict=True))

    if len(runs) > 1:
        (metric,) = subject.lines
        return [Line(run.name, points(run, metric), style) for style, run in enumerate(runs)]
    shown = [*list(subject.lines.items())[:_MOST_LINES], *subject.dots.items()]
    found = [(metric, name, values) for metric, name in shown if (values := points(runs[0], metric))]
    return [Line(name, values, style, metric in subject.dots) for style, (metric, name, values) in enumerate(found)]


def _subjects_of_one(names: list[str]) -> Iterator[_Subject]:
    # An environment comes before its splits, in case there is no room for them all.
    by_env = sorted(_env_metrics(names), key=lambda each: ("." in each[1], each[1]))
    rewards = {metric: env + _REWARDS[key] for metric, env, key in by_env if key in _REWARDS}
    held_out = {metric: f"{_env_of(metric)}, held out" for metric in filter(is_held_out_reward, names)}
    yield _Subject("Reward", rewards or {"reward_mean": "trained on"}, held_out)
    if passes := _passes(names):
        sizes = " and ".join(dict.fromkeys(passes.values()))
        yield _Subject(f"Held-out {sizes}", {metric: f"{_env_of(metric)}, {key}" for metric, key in passes.items()})
    yield from (_Subject(title, {metric: metric}) for metric, title in TITLES.items() if metric not in _REWARDS)
    yield _Subject("Seconds of a step", {"step_s": "all", **STEP_PARTS})


def _subjects_of_several(names: list[str]) -> Iterator[_Subject]:
    titles = {metric: TITLES[metric] for metric in _REWARDS}
    rewards = {metric: env for metric, env, key in _env_metrics(names) if key == "reward_mean" and "." not in env}
    if len(rewards) > 1:
        titles |= {metric: f"Reward of {env}" for metric, env in rewards.items()}
    titles |= {metric: f"Held-out reward of {_env_of(metric)}" for metric in filter(is_held_out_reward, names)}
    titles |= {metric: f"Held-out {key} of {_env_of(metric)}" for metric, key in _passes(names).items()}
    titles |= TITLES | {"step_s": "Seconds of a step"}
    return (_Subject(title, {metric: metric}) for metric, title in titles.items() if metric in names)


def _parts(names: list[str], runs: Sequence[RunCurves], *, separate: bool) -> Iterator[_Subject]:
    """A chart for each part of a reward, and for the counts of turns and tool calls. Parts need not share a scale."""
    by_key: dict[str, dict[str, str]] = {}
    for metric, env, key in _env_metrics(names):
        is_one_turn = key == "turns" and all(set(run.curves.curve(metric).values) <= {1} for run in runs)
        if key not in _REWARDS and "." not in env and not is_one_turn:
            by_key.setdefault(key, {})[metric] = env
    for key, envs in by_key.items():
        title = _COUNTS.get(key, f"Reward part {key}")
        if separate or len(envs) == 1:
            yield from (_Subject(f"{title}, in {env}", {metric: env}) for metric, env in envs.items())
        else:
            yield _Subject(title, envs)


def _env_metrics(names: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each metric that is named `env/ENV/KEY`, with its ENV and its KEY."""
    for metric in names:
        section, _, rest = metric.partition("/")
        if section == "env":
            env, _, key = rest.partition("/")
            yield metric, env, key


def _passes(names: list[str]) -> dict[str, str]:
    """The held-out metrics of the smallest and of the largest K, each with its `pass@K`."""
    keys = {metric: metric.split("/", 2)[-1] for metric in names if metric.startswith("eval/")}
    shown = passes_to_show(keys.values())
    return {metric: key for wanted in shown for metric, key in keys.items() if key == wanted}


def _env_of(metric: str) -> str:
    return metric.split("/")[1]
