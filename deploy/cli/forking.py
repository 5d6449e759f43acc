"""`rollbus fork`."""

import click

COMMANDS: tuple[click.Command, ...] = ()
