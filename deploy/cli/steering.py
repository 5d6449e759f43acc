"""`rollbus set`."""

import click

COMMANDS: tuple[click.Command, ...] = ()
