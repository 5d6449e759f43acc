"""The commands that start a run from a config."""

import secrets
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from deploy.cli.options import gpu_options
from schemas.runtime.options import set_option

if TYPE_CHECKING:
    from schemas.config.run import RunConfig
    from schemas.runtime.mode import RunMode
    from schemas.runtime.run_dir import RunDir

_RUNS = Path("runs")
_FREE_PORTS = ("inference.server.port=0", "inference.backend_port=0")
_ARRANGING_ENGINES = ("inference.deployment", "inference.parallel", "inference.external", "inference.router")
_ONE_ENGINE = ("inference.deployment.engines_per_node=1", "inference.router.policy=round_robin")
_config_argument = click.argument("config_path", metavar="CONFIG", type=click.Path(path_type=Path))


def _launch_options(command: Callable[..., None]) -> Callable[..., None]:
    out = click.option(
        "--out",
        metavar="DIR",
        type=click.Path(file_okay=False, path_type=Path),
        help="The run directory. By default, a new one under runs/.",
    )
    return out(set_option(command))


@click.command()
@_launch_options
def demo(out: Path | None, overrides: Sequence[str]) -> None:
    """Train a tiny model from reward alone.

    A randomly initialised mixture of experts learns to reverse digits. It needs no GPU and no download, and takes
    free ports. It starts one engine, unless a --set says how engines are deployed.
    """
    from schemas.config.run import demo_config_path

    # The config has two engines, for trying the services by hand. The second would only slow a laptop down.
    arranges_engines = any(each.strip().startswith(_ARRANGING_ENGINES) for each in overrides)
    engines = () if arranges_engines else _ONE_ENGINE
    _launch(demo_config_path(), out, [*_FREE_PORTS, *engines, *overrides])


@click.command()
@_config_argument
@_launch_options
def run(config_path: Path, out: Path | None, overrides: Sequence[str]) -> None:
    """Train on this machine.

    Starts the broker, the engines, the router and every service for the TOML file CONFIG, restarts what dies, and
    exits 0 after max_steps. An existing run directory is resumed. Each process logs to DIR/logs. Ctrl-C and SIGTERM
    stop the run after a checkpoint, and a second Ctrl-C stops it at once.
    """
    _launch(config_path, out, overrides)


@click.command()
@_config_argument
@_launch_options
def inference(config_path: Path, out: Path | None, overrides: Sequence[str]) -> None:
    """Serve a model without training it.

    Starts the engines and the router for the TOML file CONFIG, prints the one URL, and serves until Ctrl-C or SIGTERM.
    """
    _launch(config_path, out, overrides, serve=True)


@click.command("eval")
@_config_argument
@_launch_options
def evaluate(config_path: Path, out: Path | None, overrides: Sequence[str]) -> None:
    """Score a model without training it.

    Starts the engines and the router for the TOML file CONFIG, runs its held-out tasks on model.name, and writes
    DIR/eval.jsonl. If CONFIG holds no task out, every task is run.
    """
    from deploy.local.launcher import launch
    from schemas.config.loading import load_config
    from schemas.runtime.mode import EVALUATION
    from schemas.runtime.run_dir import RunDir

    config = load_config(config_path, overrides, evaluating=True)
    sys.exit(launch(config, RunDir(out or new_directory(f"{config_path.stem}-eval")), EVALUATION))


@click.command()
@_config_argument
@_launch_options
@click.option(
    "--dry-run", is_flag=True, help="Write the files and show what would run where. Needs no SLURM and no model."
)
@click.option("--inference-only", is_flag=True, help="A job of just the router and the engines.")
@gpu_options
def submit(
    config_path: Path,
    out: Path | None,
    overrides: Sequence[str],
    dry_run: bool,
    inference_only: bool,
    gpu: str | None,
    gpu_memory_gib: float | None,
) -> None:
    """Train, or serve, as a SLURM job.

    Writes DIR/job.sbatch for the TOML file CONFIG, prints its estimate, submits it, and prints the job's id last. DIR
    must be on a file system that the nodes share. An existing run directory is resumed.
    """
    from deploy.estimate.run import Options
    from deploy.slurm.submit import submit

    hardware = Options(gpu=gpu, gpu_memory_gib=gpu_memory_gib)
    submit(*_open(config_path, out, overrides, serve=inference_only), hardware, dry_run=dry_run)


def _launch(config_path: Path, out: Path | None, overrides: Sequence[str], *, serve: bool = False) -> None:
    from deploy.local.launcher import launch

    sys.exit(launch(*_open(config_path, out, overrides, serve=serve)))


def _open(
    config_path: Path, out: Path | None, overrides: Sequence[str], *, serve: bool
) -> "tuple[RunConfig, RunDir, RunMode]":
    from schemas.config.loading import load_config
    from schemas.runtime.mode import resolve_mode
    from schemas.runtime.run_dir import RunDir

    config = load_config(config_path, overrides)
    run_dir = RunDir(out or new_directory(config_path.stem))
    return config, run_dir, resolve_mode(run_dir, config.max_steps, serve=serve)


def new_directory(name: str) -> Path:
    return _RUNS / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


COMMANDS = demo, run, evaluate, inference, submit
