"""The `rollbus` program."""

import sys
from typing import Any

import click

from deploy.cli import doctor, forking, joining, launching, live, recorded, rescoring, steering, viewing
from deploy.cli.estimate import estimate
from deploy.cli.verify import verify
from schemas.errors import RollbusError, first_error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        """End with one message and no traceback on any error of ours."""
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, click.ClickException, BrokenPipeError):
            raise
        except Exception as raised:
            from deploy.console.lines import printable
            from deploy.supervision.failures import exit_code
            from schemas.runtime.files import write_failure

            error = first_error(raised)
            error = write_failure(error) or error
            if not isinstance(error, RollbusError):
                raise
            click.echo(f"error: {printable(str(error))}", err=True)
            sys.exit(exit_code(error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollbus")
def main() -> None:
    """Asynchronous reinforcement learning for mixture-of-experts language models."""


main.add_command(estimate)
main.add_command(verify)
for _module in (launching, doctor, live, steering, joining, recorded, viewing, forking, rescoring):
    for _command in _module.COMMANDS:
        main.add_command(_command)
