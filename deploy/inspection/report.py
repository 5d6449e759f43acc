"""The report of one run or of several: a self-contained HTML page with no script."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from pathlib import Path

import jinja2

from bus.recording.fates import last_totals
from bus.recording.history import History
from bus.recording.reader import Warn
from bus.recording.segments import Damaged
from deploy.console.evaluation import evaluation_table
from deploy.console.wording import step_range
from deploy.inspection.config_table import config_table, present_config
from deploy.inspection.curves import read_curves
from deploy.inspection.expert_load import ExpertLoad, expert_load
from deploy.inspection.marks import find_marks
from deploy.inspection.report_charts import RunCurves, chart_rules, run_charts
from deploy.inspection.report_rollouts import best_and_worst, readable_groups
from deploy.inspection.report_timeline import timeline_lanes
from deploy.inspection.run_names import short_names
from deploy.inspection.timeline import timeline, with_times
from deploy.inspection.views import Json
from schemas.config.run import RunConfig
from schemas.events import Totals
from schemas.runtime.escaping import spell_out_controls

_RECENT_STEPS = 5
_CHARACTERS_SHOWN = 4000


@dataclass(frozen=True)
class _Run:
    """What the page shows of one run."""

    name: str
    config: RunConfig
    curves: RunCurves
    facts: dict[str, object]
    recent: str
    """The steps that `load` and `rollouts` are from."""
    evaluation: Json | None
    load: ExpertLoad | None
    timeline: Json | None
    rollouts: dict[str, list[Json]]


def render_report(histories: Sequence[History], warn: Warn, *, loads_tasks: bool) -> str:
    names = short_names([history.run_dir.path for history in histories])
    runs = [
        _read_run(history, name, _once_each(warn, f"{name}: " if len(names) > 1 else ""), loads_tasks=loads_tasks)
        for name, history in zip(names, histories, strict=True)
    ]
    curves = [run.curves for run in runs]
    charts, curves_left_out = run_charts(curves)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shorten"] = _shorten
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        runs=runs,
        differences=[row for row in config_table([run.config for run in runs]) if row.differs],
        rules=chart_rules(curves),
        charts=charts,
        curves_left_out=curves_left_out,
    )


def _once_each(warn: Warn, prefix: str) -> Warn:
    """Several parts of the page may read the same damaged record."""
    return cache(lambda message: warn(prefix + message))


def _read_run(history: History, name: str, warn: Warn, *, loads_tasks: bool) -> _Run:
    entries, steps = list(timeline(history, warn)), history.steps[-_RECENT_STEPS:]
    groups, config = readable_groups(history, steps, warn), _steered_config(history, warn)
    return _Run(
        name=name,
        config=config,
        curves=RunCurves(name, read_curves(history, warn), find_marks(history, warn)),
        facts=_facts(history, config, entries, warn),
        recent=step_range(steps[0], steps[-1]) if steps else "no step yet",
        evaluation=_last_evaluation(entries),
        load=expert_load(history, [outcome.finished for outcome in groups]),
        timeline=timeline_lanes(with_times(entries)),
        rollouts=best_and_worst(history, groups, warn, loads_tasks=loads_tasks),
    )


def _steered_config(history: History, warn: Warn) -> RunConfig:
    try:
        return present_config(history)
    except Damaged as error:
        warn(f"showing the settings without the changes of rollbus set: {error}")
        return history.config


def _facts(history: History, config: RunConfig, entries: list[Json], warn: Warn) -> dict[str, object]:
    try:
        totals = last_totals(history)
    except Damaged as error:
        warn(f"leaving out the counts of groups: {error}")
        totals = Totals()
    trained = max((entry["step"] for entry in entries if entry["kind"] == "step"), default=0)
    forks = [entry for entry in entries if entry["kind"] == "fork"]
    lineage = {"forked from": f"{forks[-1]['parent']['path']} at step {forks[-1]['step']}"} if forks else {}
    return {
        **lineage,
        "model": config.model.name,
        "steps": f"{trained} of {config.max_steps}",
        "time": timedelta(seconds=round(_seconds(entries))),
        "groups trained": totals.trained,
        "dropped": ", ".join(f"{count} {reason}" for reason, count in Counter(totals.dropped).most_common()) or "none",
    }


def _seconds(entries: list[Json]) -> float:
    """How long the run has lasted."""
    times: list[float] = [entry["time"] for entry in with_times(entries)]
    return max(times, default=0) - min(times, default=0)


def _last_evaluation(entries: list[Json]) -> Json | None:
    last = next((entry for entry in reversed(entries) if entry["kind"] == "evaluation"), None)
    return last and {"step": last["step"], "table": "\n".join(evaluation_table(last["metrics"]))}


def _shorten(value: object) -> str:
    text, half = str(value), _CHARACTERS_SHOWN // 2
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[:half]} [{len(text) - 2 * half} more characters] {text[-half:]}"
    return spell_out_controls(text)
