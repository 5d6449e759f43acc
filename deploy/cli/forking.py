"""`rollbus fork`."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploy.cli.options import directory_argument
from schemas.runtime.options import set_option

if TYPE_CHECKING:
    from schemas.config.run import RunConfig


@click.command()
@directory_argument
@click.option("--step", required=True, type=click.IntRange(min=0), help="The last step that the fork shares with DIR.")
@click.option(
    "--out", required=True, metavar="NEW", type=click.Path(file_okay=False, path_type=Path), help="A new run directory."
)
@click.option("--no-run", is_flag=True, help="Only prepare NEW, for `rollbus submit` or `run`. It trains nothing.")
@set_option
@click.option(
    "--unset", multiple=True, metavar="KEY", help="Leave out a key or a section, such as teacher or env.NAME."
)
def fork(directory: Path, step: int, out: Path, no_run: bool, overrides: Sequence[str], unset: Sequence[str]) -> None:
    """Go on from any step of a run, in a new run.

    NEW has the weights, the optimiser's state, the settings and the place in the data that DIR had after the step,
    and trains on to max_steps. If the step has no checkpoint, the steps since the last one are first trained again on
    the recorded rollouts. --set may change the reward, the tasks, the seed, the loss, the rate and the ranks. DIR may
    be running, is never changed, and can be deleted afterwards.
    """
    from deploy.console.display import say
    from deploy.forking.making import catch_up_lines, make_fork
    from deploy.local.launcher import launch
    from deploy.supervision.machine import this_node
    from schemas.runtime.mode import resolve_mode
    from schemas.runtime.run_dir import RunDir

    run_dir = RunDir(out)
    check = None if no_run else _check_this_machine
    config = make_fork(RunDir(directory), step, run_dir, overrides, unset=unset, check=check)
    if not no_run:
        sys.exit(launch(config, run_dir, resolve_mode(run_dir, config.max_steps)))
    was_a_gpu_job = RunDir(directory).job_script.exists() and config.slurm.gpus_per_node > 0
    for line in catch_up_lines(run_dir, config, on_gpus=was_a_gpu_job or bool(this_node().gpus)):
        say(line)
    arguments = shlex.join([str(out / run_dir.config.name), "--out", str(out)])
    say(f"wrote {run_dir.path}; start it with `rollbus submit {arguments}`, or with `run` in the place of `submit`")


def _check_this_machine(config: "RunConfig") -> None:
    """Refuse a fork that cannot run here, as when a live parent has its ports, before its directory is made."""
    from deploy.local.placement import place_on
    from deploy.supervision.machine import this_node
    from schemas.runtime.mode import RunMode
    from schemas.runtime.ports import PortClaims

    with PortClaims() as ports:
        place_on(this_node(), config, ports, RunMode("train", config.max_steps))


COMMANDS = (fork,)
