"""`rollbus inspect`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploy.cli.options import directory_argument, json_option
from deploy.cli.reading import INDEX, open_history, print_lines, refuse_step_0, wants_evaluations, warn

if TYPE_CHECKING:
    from bus.recording.history import History

Shown = tuple[dict[str, Any], Iterable[str]]
"""Something as JSON, and as lines."""


@click.command()
@directory_argument
@click.option("--step", type=INDEX, help="Show this step's metrics, groups, drops, engines and weight versions.")
@click.option("--group", type=INDEX, help="Show each rollout of this group, or how far it got if it was dropped.")
@click.option("--rollout", type=INDEX, help="With --group: show this rollout, with each token's logprob and routes.")
@click.option("--eval", "held_out", is_flag=True, help="List the tasks of the last evaluation, or of that of --step.")
@click.option("--env", metavar="NAME", help="The environment of --task. With --eval: only this environment's tasks.")
@click.option("--task", type=INDEX, help="Follow this task over time. With --eval: show its answer and rollouts.")
@click.option("--engine", metavar="NAME", help="Show which steps trained on this engine's rollouts, and compare those.")
@json_option
def inspect(
    directory: Path,
    step: int | None,
    group: int | None,
    rollout: int | None,
    held_out: bool,
    env: str | None,
    task: int | None,
    engine: str | None,
    as_json: bool,
) -> None:
    """Look into a recording.

    Without options, the timeline of steps, weight updates, checkpoints, pauses, changed settings, engines and rewinds.
    """
    if wants_evaluations(directory, held_out):
        if group is not None or rollout is not None:
            raise click.UsageError("an evaluation has no groups; give --task")
        if engine is not None:
            raise click.UsageError("an evaluation does not record its engines")
        view, lines = _evaluation(directory, step, env, task)
    else:
        refuse_step_0(step)
        if env is not None and task is None:
            raise click.UsageError("--env needs --task or --eval")
        if (rollout is not None and group is None) or sum(each is not None for each in (step, group, task, engine)) > 1:
            raise click.UsageError("give --step, or --group, or --group with --rollout, or --task, or --engine")
        history = open_history(directory)
        if group is not None:
            view, lines = _group(history, group, rollout)
        elif task is not None:
            view, lines = _task(history, env, task, directory)
        elif engine is not None:
            view, lines = _engine(history, engine, directory)
        else:
            view, lines = _step(history, step) if step else _timeline(history, as_json=as_json)
    print_lines([json.dumps(view)] if as_json else lines)


def _timeline(history: "History", *, as_json: bool) -> Shown:
    from deploy.inspection.timeline import timeline, timeline_lines

    entries = timeline(history, warn)
    return {"timeline": list(entries) if as_json else []}, timeline_lines(entries)


def _step(history: "History", step: int) -> Shown:
    from deploy.inspection.steps import step_lines, step_view

    view = step_view(history, step, warn)
    return view, step_lines(view)


def _group(history: "History", group: int, rollout: int | None) -> Shown:
    from bus.recording.fates import fate_of
    from deploy.inspection import decoding, dropped, text, views
    from schemas.events import GroupDropped

    fate = fate_of(history, group)
    if isinstance(fate.result, GroupDropped):
        view = dropped.dropped_view(history.files, fate.result, superseded=fate.superseded)
        return view, dropped.dropped_lines(view)
    decode = decoding.find_decoder(history, warn)
    if rollout is not None:
        view = views.rollout_view(history, fate.outcome, rollout, decode)
        return view, text.rollout_lines(view)
    rollouts = list(views.rollout_views(history, fate.outcome, decode, routes=False))
    lines = (line for each in rollouts for line in text.rollout_lines(each))
    return views.group_view(fate.outcome) | {"rollouts": rollouts}, lines


def _task(history: "History", env: str | None, task: int, directory: Path) -> Shown:
    from deploy.inspection.task_history import task_lines, task_view

    view = task_view(history, env, task, warn)
    return view, task_lines(view, directory)


def _engine(history: "History", name: str, directory: Path) -> Shown:
    from deploy.inspection.engine_history import engine_lines, engine_view

    view = engine_view(history, name, directory, warn)
    return view, engine_lines(view)


def _evaluation(directory: Path, step: int | None, env: str | None, task: int | None) -> Shown:
    from deploy.inspection.evaluations import inspect_evaluation
    from schemas.runtime.run_dir import RunDir

    return inspect_evaluation(RunDir(directory), step, env, task, warn)
