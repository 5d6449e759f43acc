"""The commands that read a recording. They work on a live run too."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from deploy.cli.exporting import export
from deploy.cli.inspecting import inspect
from deploy.cli.options import directory_argument, json_option, no_tasks_option
from deploy.cli.reading import STEP, open_history, print_lines, warn
from schemas.runtime.options import set_option

_COMPARISON = "comparison.html"


@click.command()
@directory_argument
@json_option
def audit(directory: Path, as_json: bool) -> None:
    """Check that no group was lost or trained twice.

    Exits 1, with the reasons, unless opened = trained + dropped + pending in the recording. A step and its groups count
    as trained once a packer has committed the step, so a live or stopped run may show more steps than its metrics.
    """
    from dataclasses import asdict

    from bus.recording.audit import audit
    from bus.recording.history import open_recording
    from schemas.runtime.mode import resolve_mode
    from schemas.runtime.run_dir import RunDir

    run_dir = RunDir(directory)
    mode = resolve_mode(run_dir, max_steps=0)  # An audit needs no config, and does not use the last step.
    events = (record.event for _, record in open_recording(run_dir, warn).history())
    totals = asdict(audit(events, whole=mode.generates))
    problems = totals.pop("problems")
    lines = [f"{name.replace('_', ' '):<14} {value or 0}" for name, value in totals.items()]
    if not problems:
        lines.append("the books balance")
    print_lines([json.dumps(totals)] if as_json else lines)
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
    type=STEP,
    help="Start at the last checkpoint before this step.  [default: the earliest step within reach]",
)
@click.option("--to", "last", metavar="STEP", type=STEP, help="End after this step.  [default: the last recorded]")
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

    history = open_history(directory)
    steps = choose_steps(history, first, last, load_config(history.run_dir.config, overrides).max_steps)
    history.use_config_of(steps, warn)
    # The run's server may be long gone, and its dashboards are not for a replay to write to.
    fresh = [f"bus={{spill_bytes={history.config.bus.spill_bytes}}}", "monitor={}"]
    if history.config.with_routes:  # Left unset, this can follow `trainer.replay_routes`, which a replay may change.
        fresh.append("inference.return_routed_experts=true")
    config = history.config_with([*fresh, *overrides])
    config, _ = preflight(config, history.run_dir, RunMode("replay", last_step=steps[-1]))
    remark = ", from the earliest within reach" if not first and steps[0] > 1 else ""
    click.echo(f"replaying steps {steps[0]} to {steps[-1]}{remark}")
    run_dir = prepare_replay(history, config, steps, out, portable=False, overrides=overrides)
    sys.exit(launch(config, run_dir, resolve_mode(run_dir, config.max_steps)))


@click.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"The file to write.  [default: DIR/report.html, or for several runs ./{_COMPARISON}]",
)
@no_tasks_option
def report(directories: Sequence[Path], out: Path | None, no_tasks: bool) -> None:
    """Write the report of one run, or of several, as one HTML page.

    It has the curves of the main metrics, each layer's expert load, a timeline, and the best and worst recent rollouts.
    The curves of several runs are laid over each other, beside the settings in which the runs differ.
    """
    from deploy.inspection.report import render_report
    from deploy.supervision.os_errors import explaining_os_errors

    distinct = {directory.resolve(): directory for directory in directories}
    histories = [open_history(directory) for directory in distinct.values()]
    page = render_report(histories, warn, loads_tasks=not no_tasks)
    if out is None:  # Printed below, so spelt as the user spelt DIR.
        out = directories[0] / histories[0].run_dir.report.name if len(histories) == 1 else Path(_COMPARISON)
    with explaining_os_errors("write the report"):
        out.write_text(page, encoding="utf-8")
    click.echo(out)


COMMANDS = audit, replay, inspect, export, report
