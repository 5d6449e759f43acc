"""The command line that every service and launcher shares: `[CONFIG] [--out DIR] [--set KEY=VALUE]...`."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from schemas.config.limits import check_limits
from schemas.config.loading import load_config
from schemas.config.run import RunConfig, demo_config_path
from schemas.errors import EXIT_FAILED, EXIT_REFUSED, RollbusError, RunError, first_error
from schemas.runtime.escaping import escape_logs, print_exception, spell_out_controls
from schemas.runtime.files import write_failure
from schemas.runtime.gc_tuning import tune_gc
from schemas.runtime.limits import raise_limits
from schemas.runtime.live import config_in_use
from schemas.runtime.options import set_option
from schemas.runtime.run_dir import RunDir
from schemas.runtime.shielding import obey_parents_sigterm


def service_command(function: Callable[..., None]) -> click.Command:
    """Make `function(config, run_dir, **its_own_options)` the command line of a service."""

    @click.command(help=f"{function.__doc__}\n\nWithout CONFIG: the run directory's if it has one, else the demo's.")
    @click.argument("config_path", metavar="[CONFIG]", required=False, type=click.Path(path_type=Path))
    @click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        default="runs/manual",
        show_default=True,
        help="The run directory. Every service of a run needs the same one.",
    )
    @set_option
    def command(config_path: Path | None, out: Path, overrides: Sequence[str], **options: Any) -> None:
        escape_logs()
        logging.getLogger("rollbus").setLevel(logging.INFO)
        obey_parents_sigterm()
        tune_gc()
        raise_limits()
        with reporting_errors():
            function(*open_run(_as_launched(config_path, RunDir(out)), out, overrides), **options)

    # Building a command of `function` is how click hands over the options that decorate it.
    command.params += click.command()(function).params
    return command


def _as_launched(config_path: Path | None, run_dir: RunDir) -> Path | None:
    """Replace the run's `config.toml` by what its launcher adopted, so that a service which restarts takes no edit."""
    is_the_runs = config_path is None or config_path.resolve() == run_dir.config.resolve()
    in_use = config_in_use(run_dir) if is_the_runs else run_dir.config
    return config_path if in_use == run_dir.config else in_use


def open_run(config_path: Path | None, out: Path, overrides: Sequence[str] = ()) -> tuple[RunConfig, RunDir]:
    """Load the config and check the run directory. Without a path: the directory's config, else the demo's."""
    run_dir = RunDir(out)
    run_dir.refuse_if_foreign()
    default = run_dir.config if run_dir.config.exists() else demo_config_path()
    config = load_config(config_path or default, overrides)
    check_limits(config)
    return config, run_dir


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Turn a `RollbusError`, also one from inside a task group, into one line on stderr and an exit code."""
    try:
        yield
    except (RollbusError, ModuleNotFoundError, OSError, ExceptionGroup) as raised:
        error = first_error(raised)
        error = write_failure(error) or error
        if isinstance(error, ModuleNotFoundError):  # No restart would bring the package.
            print_exception(error)
            error = RunError(f"{error}. Install it for {sys.executable}")
        if not isinstance(error, RollbusError):
            raise
        with suppress(OSError):  # The log may be on the disk that has failed.
            click.echo(spell_out_controls(f"error: {error}"), err=True)
        sys.exit(EXIT_FAILED if error.retryable else EXIT_REFUSED)
