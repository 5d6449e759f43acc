"""The commands that read a recording. They work on a live run too."""

import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from deploy.cli.options import directory_argument, json_option
from schemas.runtime.options import set_option

if TYPE_CHECKING:
    from bus.recording.history import History

_STEP = click.IntRange(min=1)
_INDEX = click.IntRange(min=0)


@click.command()
@directory_argument
@json_option
def audit(directory: Path, as_json: bool) -> None:
    """Check that no group was lost or trained twice.

    Exits 1, with the reasons, unless opened = trained + dropped + pending in the recording.
    """
    from dataclasses import asdict

    from bus.recording.audit import audit
    from bus.recording.history import open_recording
    from schemas.runtime.mode import resolve_mode
    from schemas.runtime.run_dir import RunDir

    run_dir = RunDir(directory)
    mode = resolve_mode(run_dir, max_steps=0)  # An audit needs no config, and does not use the last step.
    events = (record.event for _, record in open_recording(run_dir, _warn).history())
    totals = asdict(audit(events, whole=mode.generates))
    problems = totals.pop("problems")
    lines = [f"{name.replace('_', ' '):<14} {value or 0}" for name, value in totals.items()]
    if not problems:
        lines.append("the books balance")
    _print([json.dumps(totals)] if as_json else lines)
    for problem in problems:
        click.echo(f"error: {problem}", err=True)
    sys.exit(1 if problems else 0)


@click.command()
@directory_argument
@click.option(
    "--out",
    required=True,
    metavar="DIR2",
    type=click.Path(file_okay=False, path_type=Path),
    help="A new run directory.",
)
@click.option(
    "--from",
    "first",
    metavar="STEP",
    type=_STEP,
    help="Start at the last checkpoint before this step.  [default: the earliest step within reach]",
)
@click.option("--to", "last", metavar="STEP", type=_STEP, help="End after this step.  [default: the last recorded]")
@set_option
def replay(directory: Path, out: Path, first: int | None, last: int | None, overrides: Sequence[str]) -> None:
    """Train again on the recorded steps, with no engine.

    The same config gives the same losses. With --set it shows what another learning rate, loss or advantage, or no
    routing replay, would have made of the same rollouts.
    """
    from deploy.local.launcher import launch
    from deploy.startup.preflight import preflight
    from deploy.startup.replay import choose_steps, prepare_replay
    from schemas.config.loading import load_config
    from schemas.runtime.mode import RunMode, resolve_mode

    history = _open(directory)
    steps = choose_steps(history, first, last, load_config(history.run_dir.config, overrides).max_steps)
    history.use_config_of(steps, _warn)
    # The run's server may be long gone, and its dashboards are not for a replay to write to.
    fresh = [f"bus={{spill_bytes={history.config.bus.spill_bytes}}}", "monitor={}"]
    if history.config.with_routes:  # Left unset, this can follow `trainer.replay_routes`, which a replay may change.
        fresh.append("inference.return_routed_experts=true")
    config = history.config_with([*fresh, *overrides])
    config, _ = preflight(config, history.run_dir, RunMode("replay", last_step=steps[-1]))
    remark = ", from the earliest within reach" if not first and steps[0] > 1 else ""
    click.echo(f"replaying steps {steps[0]} to {steps[-1]}{remark}")
    run_dir = prepare_replay(history, config, steps, out, portable=False)
    sys.exit(launch(config, run_dir, resolve_mode(run_dir, config.max_steps)))


@click.command()
@directory_argument
@click.option("--step", type=_INDEX, help="Show this step's metrics, groups, drops, engines and weight versions.")
@click.option("--group", type=_INDEX, help="Show each rollout of this group, or how far it got if it was dropped.")
@click.option("--rollout", type=_INDEX, help="With --group: show this rollout, with each token's logprob and routes.")
@click.option("--eval", "held_out", is_flag=True, help="List the tasks of the last evaluation, or of that of --step.")
@click.option("--env", metavar="NAME", help="With --eval: only this environment's tasks.")
@click.option("--task", type=_INDEX, help="With --eval: show this task's answer and rollouts.")
@json_option
def inspect(
    directory: Path,
    step: int | None,
    group: int | None,
    rollout: int | None,
    held_out: bool,
    env: str | None,
    task: int | None,
    as_json: bool,
) -> None:
    """Look into a recording.

    Without options, the timeline of steps, weight updates, checkpoints and pauses.
    """
    from deploy.inspection import evaluations, text, views
    from schemas.runtime.run_dir import RunDir

    if _wants_evaluations(directory, held_out, step):
        if group is not None or rollout is not None:
            raise click.UsageError("an evaluation has no groups; give --task")
        view, described = evaluations.inspect_evaluation(RunDir(directory), step, env, task, _warn)
        _print([json.dumps(view)] if as_json else described)
        return
    if env is not None or task is not None:
        raise click.UsageError("--env and --task need --eval")
    if (rollout is not None and group is None) or (step and group is not None):
        raise click.UsageError("give --step, or --group, or --group with --rollout")
    history = _open(directory)
    if group is not None:
        view, lines = _inspect_group(history, group, rollout)
    elif step:
        view = views.step_view(history, step)
        lines = text.step_lines(view)
    else:
        entries = views.timeline(history, _warn)
        view = {"timeline": list(entries) if as_json else []}
        lines = text.timeline_lines(entries)
    _print([json.dumps(view)] if as_json else lines)


@click.command()
@directory_argument
@click.option("--step", type=_INDEX, help="Only this step's rollouts.  [default: all, trained on or not]")
@click.option("--eval", "held_out", is_flag=True, help="Write the evaluations' rollouts, and not those for training.")
@click.option(
    "--dropped", is_flag=True, help="Write the groups that workers gave up, with their tasks and transcripts."
)
@click.option("--routes", is_flag=True, help="Include each token's experts.")
@click.option("--bundle", is_flag=True, help="Write --step as a directory that `rollbus replay` takes on any machine.")
@click.option(
    "--out", type=click.Path(path_type=Path), help="A new file, or the bundle's directory.  [default: standard output]"
)
def export(
    directory: Path, step: int | None, held_out: bool, dropped: bool, routes: bool, bundle: bool, out: Path | None
) -> None:
    """Write rollouts as JSON Lines, or a step as a bundle.

    A bundle holds the last checkpoint before its step, and the rollouts of the steps since.
    """
    from deploy.inspection.evaluations import export_evaluations
    from deploy.inspection.export import export_dropped, export_rollouts
    from deploy.startup.replay import choose_steps, prepare_replay
    from deploy.supervision.failures import explaining_os_errors
    from schemas.runtime.run_dir import RunDir

    if dropped and (held_out or routes or bundle):
        raise click.UsageError("--dropped goes only with --step and --out")
    if _wants_evaluations(directory, held_out, step):
        if routes or bundle:
            raise click.UsageError("an evaluation's rollouts have no routes, and make no bundle")
        _write_rollouts(export_evaluations(RunDir(directory), step, _warn), out)
        return
    if bundle and not (step and out):
        raise click.UsageError("--bundle needs --step and --out")
    history = _open(directory)
    if bundle and step and out:
        steps = choose_steps(history, step, step, history.config.max_steps)
        history.use_config_of(steps, _warn)
        with explaining_os_errors("write the bundle"):
            prepare_replay(history, history.config, steps, out, portable=True)
        click.echo(f"wrote steps {steps[0]} to {steps[-1]} to {out}")
    elif dropped:
        _write_rollouts(export_dropped(history, step), out)
    else:
        _write_rollouts(export_rollouts(history, step, routes=routes, warn=_warn), out)


@click.command()
@directory_argument
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="[default: DIR/report.html]")
def report(directory: Path, out: Path | None) -> None:
    """Write a run's report as one HTML page.

    It has the reward, the KL, each layer's expert load, a timeline, and the best and worst recent rollouts.
    """
    from deploy.inspection.report import render_report
    from deploy.supervision.failures import explaining_os_errors

    history = _open(directory)
    page = render_report(history, _warn)
    out = out or directory / history.run_dir.report.name  # Printed below, so spelt as the user spelt DIR.
    with explaining_os_errors("write the report"):
        out.write_text(page, encoding="utf-8")
    click.echo(out)


def _inspect_group(history: "History", group: int, rollout: int | None) -> tuple[dict[str, Any], Iterable[str]]:
    """Describe a group or one of its rollouts, as JSON and as lines."""
    from deploy.inspection import dropped, text, views
    from schemas.events import GroupDropped

    outcome = history.outcome(group)
    if isinstance(outcome.result, GroupDropped):
        view = dropped.dropped_view(history.files, outcome.result)
        return view, dropped.dropped_lines(view)
    decode = views.find_decoder(history, _warn)
    if rollout is not None:
        view = views.rollout_view(history, outcome, rollout, decode)
        return view, text.rollout_lines(view)
    rollouts = list(views.rollout_views(history, outcome, decode, routes=False))
    lines = (line for each in rollouts for line in text.rollout_lines(each))
    return views.group_view(outcome) | {"rollouts": rollouts}, lines


def _open(directory: Path) -> "History":
    from bus.recording.history import History
    from schemas.runtime.run_dir import RunDir

    return History(RunDir(directory), _warn)


def _wants_evaluations(directory: Path, held_out: bool, step: int | None) -> bool:
    """Whether to read the evaluations: on request, or because the directory has nothing else."""
    from schemas.runtime.run_dir import RunDir

    run_dir = RunDir(directory)
    wanted = held_out or (run_dir.evaluations.exists() and not run_dir.recording.exists())
    if step == 0 and not wanted:
        raise click.UsageError("steps are trained from 1 on; --step 0 needs --eval")
    return wanted


def _write_rollouts(lines: Iterable[str], out: Path | None) -> None:
    from deploy.supervision.failures import explaining_os_errors

    if out is None:
        _print(lines)
    else:
        with explaining_os_errors("write the rollouts"), out.open("x") as file:
            file.writelines(f"{line}\n" for line in lines)


def _print(lines: Iterable[str]) -> None:
    from deploy.console.lines import printable

    for line in lines:
        click.echo(line if line.isascii() and line.isprintable() else printable(line))


def _warn(message: str) -> None:
    from deploy.console.lines import printable

    click.echo(f"warning: {printable(message)}", err=True)


COMMANDS = audit, replay, inspect, export, report
