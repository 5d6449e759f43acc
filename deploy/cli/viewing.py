"""`rollbus view`."""

from collections.abc import Sequence
from pathlib import Path

import click

from deploy.cli.options import no_tasks_option
from deploy.cli.reading import print_lines, warn


@click.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=7655, type=click.IntRange(0, 65535), show_default=True, help="0 takes a free one.")
@click.option(
    "--allow-host",
    "allowed_hosts",
    metavar="NAME",
    multiple=True,
    help="Answer to this host name too, such as a proxy's. localhost and IP addresses are always allowed.",
)
@no_tasks_option
def view(directories: Sequence[Path], host: str, port: int, allowed_hosts: Sequence[str], no_tasks: bool) -> None:
    """Browse the curves and rollouts of finished and live runs.

    It serves a web page until Ctrl-C, and changes nothing in the runs. A DIR that is no run stands for the runs in it.
    """
    from deploy.console.wording import counted
    from deploy.viewer.directories import find_runs
    from deploy.viewer.server import is_loopback, listen, serve, url_of

    runs = find_runs(directories)
    with listen(host, port) as listener:
        if not is_loopback(listener):
            warn("the viewer asks for no password, so anybody who can reach this address can read these runs")
        ready = f"viewing {counted(len(runs), 'run')} at {url_of(listener)} until Ctrl-C"
        serve(runs, listener, [host, *allowed_hosts], lambda: print_lines([ready]), loads_tasks=not no_tasks)


COMMANDS = [view]
