"""`rollbus rescore`."""

import click

COMMANDS: tuple[click.Command, ...] = ()
