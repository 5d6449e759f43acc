"""A run's report: one self-contained HTML page with no script."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path

import jinja2
import numpy as np

from bus.recording.fates import last_totals
from bus.recording.history import History, Outcome
from bus.recording.segments import Damaged
from deploy.console.evaluation import evaluation_table
from deploy.inspection import charts
from deploy.inspection.timeline import CHANGES, describe_entry, timeline
from deploy.inspection.views import Decode, Json, find_decoder, rollout_views
from schemas.events import GroupFinished, Totals
from schemas.runtime.escaping import spell_out_controls

_RECENT_STEPS = 5
_ROLLOUTS_SHOWN = 4
_ROUTE_BYTES_READ = 256 << 20
_CHARACTERS_SHOWN = 4000
_MOST_MARKS = 2000
_LANES = {"step": "steps", "update": "weight updates", "checkpoint": "checkpoints", "evaluation": "evaluations"}
_STEP_PARTS = {
    "step_s": "all",
    "train_s": "training",
    "data_wait_s": "waiting for data",
    "export_s": "exporting",
    "checkpoint_s": "checkpointing",
    "eval_wait_s": "waiting for evaluation",
}


def render_report(history: History, warn: Callable[[str], None]) -> str:
    entries, steps = list(timeline(history, warn)), history.steps[-_RECENT_STEPS:]
    recent = [outcome for step in reversed(steps) for outcome in _readable_groups(history, step, warn)]
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["shorten"] = _shorten
    return environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8")).render(
        name=history.run_dir.path.name,
        facts=_facts(history, entries, warn),
        charts=[chart for chart in _charts(entries) if chart],
        size=(charts.WIDTH, charts.HEIGHT),
        recent=f"steps {steps[0]} to {steps[-1]}" if steps else "no step yet",
        evaluation=_last_evaluation(entries),
        load=_expert_load(history, [outcome.finished for outcome in recent]),
        timeline=_timeline(entries),
        rollouts=_extremes(history, recent, find_decoder(history, warn)),
    )


def _readable_groups(history: History, step: int, warn: Callable[[str], None]) -> list[Outcome]:
    try:
        return [outcome for outcome in history.trained_in(step) if history.has_payload(outcome.finished)]
    except Damaged as error:
        warn(f"leaving out the rollouts of step {step}: {error}")
        return []


def _facts(history: History, entries: list[Json], warn: Callable[[str], None]) -> dict[str, object]:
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
        "model": history.config.model.name,
        "steps": f"{trained} of {history.config.max_steps}",
        "time": timedelta(seconds=round(_seconds(entries))),
        "groups trained": totals.trained,
        "dropped": ", ".join(f"{count} {reason}" for reason, count in Counter(totals.dropped).most_common()) or "none",
    }


def _seconds(entries: list[Json]) -> float:
    """How long the run has lasted. What a replay took over from its original has no time."""
    times: list[float] = [entry["time"] for entry in entries if entry["time"]]
    return max(times, default=0) - min(times, default=0)


def _charts(entries: list[Json]) -> Iterator[charts.Chart | None]:
    by_step = {entry["step"]: entry["metrics"] for entry in entries if entry["kind"] == "step"}

    def over_steps(name: str) -> charts.Points:
        return [(step, value) for step, metrics in sorted(by_step.items()) if (value := metrics.get(name)) is not None]

    envs = sorted({name.split("/")[1] for metrics in by_step.values() for name in metrics if name.startswith("env/")})
    rewards = {env: over_steps(f"env/{env}/reward_mean") for env in envs}
    rewards |= {f"{env}, all sampled": over_steps(f"env/{env}/sampled_reward_mean") for env in envs}
    evaluations = {entry["step"]: entry["metrics"] for entry in entries if entry["kind"] == "evaluation"}
    yield charts.line_chart("Reward", rewards, _held_out(evaluations, {"reward_mean": "held out"}))
    names = {key.split("/", 2)[-1] for metrics in evaluations.values() for key in metrics}
    sizes = sorted(int(name[5:]) for name in names if name.startswith("pass@") and name[5:].isdecimal())
    passes = {f"pass@{k}": f"pass@{k}" for k in sizes[:1] + sizes[-1:]}
    yield charts.line_chart(f"Held-out {' and '.join(passes)}", _held_out(evaluations, passes))
    titles = {
        "ref_kl": "KL from the policy to the reference",
        "teacher_kl": "KL from the policy to the teacher",
        "mismatch_kl": "KL from the engines to the trainer",
        "route_disagreement": "Share of routers that would choose otherwise",
        "grad_norm": "Gradient norm",
    }
    yield from (charts.line_chart(title, {name: over_steps(name)}) for name, title in titles.items())
    yield charts.line_chart("Seconds of a step", {words: over_steps(name) for name, words in _STEP_PARTS.items()})


def _held_out(evaluations: dict[int, Json], words: dict[str, str]) -> dict[str, charts.Points]:
    """Make a series for each environment and each metric in `words`, which has the legend's word for it."""
    series: dict[str, list[tuple[float, float]]] = {}
    for step, metrics in sorted(evaluations.items()):
        for key, value in metrics.items():
            env, _, name = key.removeprefix("eval/").partition("/")
            if name in words and value is not None:
                series.setdefault(f"{env}, {words[name]}", []).append((step, value))
    return dict(series)


def _last_evaluation(entries: list[Json]) -> Json | None:
    last = next((entry for entry in reversed(entries) if entry["kind"] == "evaluation"), None)
    return last and {"step": last["step"], "table": "\n".join(evaluation_table(last["metrics"]))}


def _expert_load(history: History, groups: list[GroupFinished]) -> Json | None:
    """Compute each expert's share of its layer's tokens, divided by the share under an even load."""
    layout = history.model.layout if history.model else None
    if layout is None or not groups:
        return None
    layers, read = len(layout.moe_layers), 0
    counts = np.zeros((layers, layout.num_experts), np.int64)
    for group, sample in ((each, number) for each in groups for number, _ in enumerate(each.samples())):
        routes = history.routes(group, sample)
        assert routes is not None
        ids = routes + layout.num_experts * np.arange(layers)[:, None]
        counts += np.bincount(ids.ravel(), minlength=counts.size).reshape(counts.shape)
        if (read := read + routes.nbytes) > _ROUTE_BYTES_READ:
            break
    load = counts / counts.mean(axis=1, keepdims=True)
    return {"rows": list(zip(layout.moe_layers, load.round(2).tolist(), strict=True)), "most": float(load.max())}


def _timeline(entries: list[Json]) -> Json | None:
    """Lay out the timeline's marks. Positions and widths are fractions of the run's length."""
    if not entries:
        return None
    began = entries[0]["time"]
    length = max(entries[-1]["time"] - began, 1e-3)
    lanes: dict[str, dict[int, tuple[float, float, str]]] = {
        name: {} for name in [*_LANES.values(), "pauses", "changes"]
    }
    paused_at = None
    for entry in [*entries, {"kind": "resume", "time": began + length}]:
        at, kind = (entry["time"] - began) / length, entry["kind"]
        if kind == "pause" and paused_at is None:
            paused_at = at
        elif kind == "resume" and paused_at is not None:
            lanes["pauses"][len(lanes["pauses"])] = (
                paused_at,
                at - paused_at,
                f"paused for {(at - paused_at) * length:.0f} s",
            )
            paused_at = None
        elif kind == "update" and entry["label"]:
            width, words = (
                min(entry["paused_s"] / length, at),
                f"{entry['engine']} paused {entry['paused_s']:.2f} s for {entry['label']}",
            )
            lanes[_LANES[kind]][int(at * _MOST_MARKS)] = at - width, width, words
        elif kind in CHANGES:
            lanes["changes"][int(at * _MOST_MARKS)] = at, 0, _shorten(describe_entry(entry))
        elif kind in _LANES and kind != "update":
            lanes[_LANES[kind]][int(at * _MOST_MARKS)] = at, 0, f"{kind} {entry['step']}"
    ticks = [(seconds / length, str(timedelta(seconds=round(seconds)))) for seconds in charts.ticks(0, length)]
    return {"lanes": {name: list(marks.values()) for name, marks in lanes.items()}, "ticks": ticks}


def _extremes(history: History, groups: list[Outcome], decode: Decode | None) -> dict[str, list[Json]]:
    """Choose the best and the worst rollouts, at most one from a group, as a group's rollouts tend to be alike."""

    def ranked(sign: int) -> list[Json]:
        chosen = sorted(groups, key=lambda group: min(sign * each.reward for each in group.finished.rollouts))[
            :_ROLLOUTS_SHOWN
        ]
        return [
            min(rollout_views(history, group, decode, routes=False), key=lambda view: sign * view["reward"])
            for group in chosen
        ]

    return {"Best": ranked(-1), "Worst": ranked(1)}


def _shorten(value: object) -> str:
    text, half = str(value), _CHARACTERS_SHOWN // 2
    if len(text) > _CHARACTERS_SHOWN:
        text = f"{text[:half]} [{len(text) - 2 * half} more characters] {text[-half:]}"
    return spell_out_controls(text)
