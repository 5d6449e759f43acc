"""The commands with which engines join and leave a live run."""

from collections.abc import Sequence
from pathlib import Path

import click

from deploy.cli.options import directory_argument
from schemas.runtime.options import set_option


@click.command()
@directory_argument
@set_option
@click.option("--submit", is_flag=True, help="Start them as a SLURM job, by default as many as the run has itself.")
@click.option("--url", "urls", multiple=True, metavar="URL", help="Of an engine that runs already. Repeatable.")
def join(directory: Path, overrides: Sequence[str], submit: bool, urls: Sequence[str]) -> None:
    """Add engines to a live run.

    Starts an engine on this machine, with the run's model and settings. It gets the current weights and then requests,
    until the run ends. Ctrl-C and SIGTERM have it answer the requests that it has, and leave. With --set, engines may
    differ from the run's in number, parallelism and vLLM's arguments. It needs to read DIR/credential.
    """
    import asyncio

    from deploy.joining.live_run import find_live_run
    from deploy.joining.preparing import joining_config
    from deploy.joining.running_engines import join_running_engines
    from deploy.joining.serving import join_from_here
    from deploy.slurm.joining import submit_joining_job
    from schemas.runtime.run_dir import RunDir

    if urls and (submit or overrides):
        raise click.UsageError("--url is for an engine that runs already, so it takes neither --submit nor --set")
    run = find_live_run(RunDir(directory))
    if urls:
        asyncio.run(join_running_engines(run, urls))
    elif submit:
        submit_joining_job(run, joining_config(run, overrides, whole_deployment=True))
    else:
        join_from_here(run, joining_config(run, overrides, whole_deployment=False))


@click.command()
@directory_argument
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def leave(directory: Path, names: Sequence[str]) -> None:
    """Drain engines that have joined a run, and wait until they have left.

    NAME is an engine's, as `rollbus status` lists it, such as joined-1-0. joined-1 stands for all that joined with it.
    """
    import asyncio

    from deploy.joining import leaving
    from deploy.joining.live_run import find_live_run
    from schemas.runtime.run_dir import RunDir

    asyncio.run(leaving.leave(find_live_run(RunDir(directory)), names))


COMMANDS = join, leave
