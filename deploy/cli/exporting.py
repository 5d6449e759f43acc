"""`rollbus export`."""

from collections.abc import Iterable
from pathlib import Path

import click

from deploy.cli.options import directory_argument
from deploy.cli.reading import INDEX, open_history, print_lines, refuse_step_0, wants_evaluations, warn


@click.command()
@directory_argument
@click.option("--step", type=INDEX, help="Only this step's rollouts.  [default: all, trained on or not]")
@click.option("--eval", "held_out", is_flag=True, help="Write the evaluations' rollouts, and not those for training.")
@click.option(
    "--dropped", is_flag=True, help="Write the groups that workers gave up, with their tasks and transcripts."
)
@click.option("--routes", is_flag=True, help="Include each token's experts, in JSON Lines.")
@click.option("--bundle", is_flag=True, help="Write --step as a directory that `rollbus replay` takes on any machine.")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    help="A new file, which is Parquet if it ends in .parquet, or the bundle's directory.  [default: standard output]",
)
def export(
    directory: Path, step: int | None, held_out: bool, dropped: bool, routes: bool, bundle: bool, out: Path | None
) -> None:
    """Write rollouts as Parquet or JSON Lines, or a step as a bundle.

    Parquet has a row for each rollout of training and of evaluations, with its task and its text. JSON Lines have
    tokens and logprobs too. A bundle holds the last checkpoint before its step, and the rollouts of the steps since.
    """
    if dropped and (held_out or routes or bundle):
        raise click.UsageError("--dropped goes only with --step and --out")
    held_out = wants_evaluations(directory, held_out)
    if held_out and (routes or bundle):
        raise click.UsageError("an evaluation's rollouts have no routes, and make no bundle")
    if bundle:
        if not (step and out):
            raise click.UsageError("--bundle needs --step, from 1 on, and --out")
        _write_bundle(directory, step, out)
    elif out and out.suffix.lower() == ".parquet":
        if routes:
            raise click.UsageError("Parquet rows hold no tokens or routes; for --routes, give --out a .jsonl file")
        _write_parquet(directory, out, step, held_out=held_out, dropped=dropped)
    else:
        _write_lines(_json_lines(directory, step, held_out=held_out, dropped=dropped, routes=routes), out)


def _write_bundle(directory: Path, step: int, out: Path) -> None:
    from deploy.startup.replay import choose_steps, prepare_replay
    from deploy.supervision.os_errors import explaining_os_errors

    history = open_history(directory)
    steps = choose_steps(history, step, step, history.config.max_steps)
    history.use_config_of(steps, warn)
    with explaining_os_errors("write the bundle"):
        prepare_replay(history, history.config, steps, out, portable=True)
    click.echo(f"wrote steps {steps[0]} to {steps[-1]} to {out}")


def _write_parquet(directory: Path, out: Path, step: int | None, *, held_out: bool, dropped: bool) -> None:
    from deploy.inspection.parquet import export_parquet
    from schemas.runtime.run_dir import RunDir

    count = export_parquet(
        RunDir(directory), out, step=step, only_evaluations=held_out, only_given_up=dropped, warn=warn
    )
    print_lines([f"wrote {count:,} rows to {out}"])


def _json_lines(directory: Path, step: int | None, *, held_out: bool, dropped: bool, routes: bool) -> Iterable[str]:
    from deploy.inspection.evaluations import export_evaluations
    from deploy.inspection.export import export_dropped, export_rollouts
    from schemas.runtime.run_dir import RunDir

    if held_out:
        return export_evaluations(RunDir(directory), step, warn)
    refuse_step_0(step)
    history = open_history(directory)
    return export_dropped(history, step) if dropped else export_rollouts(history, step, routes=routes, warn=warn)


def _write_lines(lines: Iterable[str], out: Path | None) -> None:
    from deploy.supervision.os_errors import explaining_os_errors

    if out is None:
        print_lines(lines)
    else:
        with explaining_os_errors("write the rollouts"), out.open("x") as file:
            file.writelines(f"{line}\n" for line in lines)
