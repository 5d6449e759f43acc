"""The commands with which engines join and leave a live run."""

import click

COMMANDS: tuple[click.Command, ...] = ()
