"""Arguments that several commands take."""

from collections.abc import Callable
from pathlib import Path

import click

directory_argument = click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
no_tasks_option = click.option(
    "--no-tasks",
    is_flag=True,
    help="Do not load the runs' environments, which runs their code. Expected answers are then left out.",
)


def positive_number(text: str) -> float:
    """An option's type. click's own range lets `nan` through."""
    if not 1e-6 <= (number := float(text)) <= 1e9:
        raise ValueError(f"{text} is not a positive number from 1e-6 to 1e9")
    return number


def gpu_options(command: Callable[..., None]) -> Callable[..., None]:
    name = click.option(
        "--gpu",
        metavar="NAME",
        help="The GPU to estimate for, such as a100, h100, h200 or b200.  [default: what [slurm] names, or h100]",
    )
    memory = click.option(
        "--gpu-memory", "gpu_memory_gib", metavar="GIB", type=positive_number, help="Its memory, if not the usual."
    )
    return name(memory(command))
