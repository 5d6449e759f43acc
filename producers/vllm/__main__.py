"""`python -m producers.vllm`: this process becomes stock vLLM's API server for one rank."""

import logging
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import click
import msgspec

from producers.engine.options import engine_options, resolve_options
from producers.engine.unlisted import warn_if_unlisted
from producers.middleware import guard
from producers.vllm.command import (
    Rank,
    adapter_variables,
    served_adapter,
    vllm_arguments,
    vllm_variables,
    with_environments_programs,
)
from schemas.config.deployment import EngineRole
from schemas.config.model import ModelConfig
from schemas.config.run import RunConfig
from schemas.engine_joining import started_with
from schemas.errors import ConfigError
from schemas.model.hf_config import read_settings
from schemas.model.teacher import teacher_as_served
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.entrypoint import service_command
from schemas.runtime.package_links import with_linked_packages
from schemas.runtime.run_dir import RunDir

_SIDE_CHANNEL_PORT = 5600
_GROUP_PORT = 13345


@service_command
@engine_options(lowest_port=1)
@click.option("--address", default="127.0.0.1", show_default=True, help="At which other engines reach this node.")
@click.option("--group-address", help="Of the first rank of its data-parallel group.  [default: --address]")
@click.option("--group-port", type=int, help=f"Where that group meets.  [default: {_GROUP_PORT} plus its number]")
@click.option("--side-channel-port", type=int, help=f"For NIXL.  [default: {_SIDE_CHANNEL_PORT} plus the rank]")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(0, 1, min_open=True),
    help="The fraction of its GPUs' memory to take, unless inference.vllm.args says.  [default: vLLM's own]",
)
def main(
    config: RunConfig,
    run_dir: RunDir,
    rank: int,
    host: str | None,
    port: int | None,
    role: EngineRole | None,
    gated: bool,
    teacher: bool,
    joins: Path | None,
    address: str,
    group_address: str | None,
    group_port: int | None,
    side_channel_port: int | None,
    gpu_memory: float | None,
) -> None:
    """Serve the model with vLLM."""
    if teacher:
        config, gated = teacher_as_served(config), False
    inference = config.inference
    options = resolve_options(inference, rank, host=host, port=port, role=role)
    place = Rank(
        number=rank,
        role=options.role,
        host=options.host,
        port=options.port,
        address=address,
        group_address=group_address or address,
        group_port=group_port or _GROUP_PORT + rank // inference.parallel.data,
        side_channel_port=None if options.role == "both" else side_channel_port or _SIDE_CHANNEL_PORT + rank,
        gpu_memory=gpu_memory,
    )
    if gated and not joins:
        warn_if_unlisted(inference, run_dir, options.host, options.port)
    served_run = RunDir(joins) if joins else run_dir
    _exec_vllm(config, run_dir, served_run, place, run_dir.vllm_scratch(rank, teacher=teacher), gated=gated)


def _exec_vllm(
    config: RunConfig, run_dir: RunDir, served_run: RunDir, rank: Rank, scratch: Path, *, gated: bool
) -> None:
    """Replace this process with vLLM's API server. Its files go in `run_dir`, and it demands `served_run`'s credential."""
    run_dir.create()
    model, inference = config.model, config.inference
    if model.random_init:
        directory = _save_random_init(model, config.seed, run_dir.random_model, scratch / "draft")
    else:
        directory = model.directory
    env = with_linked_packages(os.environ | vllm_variables(inference, rank), scratch / "path", "producers", "schemas")
    about = started_with(config, served_run, rank.number, rank.role, gated=gated)
    env |= {
        guard.CREDENTIAL_FILE_VARIABLE: str(served_run.credential_file),
        guard.STARTED_WITH_VARIABLE: msgspec.json.encode(about).decode(),
        guard.GATED_VARIABLE: "1" if gated else "0",
        guard.STEP_ZERO_VARIABLE: "0" if model.random_init else "1",
        guard.LOAD_TIMEOUT_VARIABLE: str(inference.admin_timeout_s),
        guard.STALL_TIMEOUT_VARIABLE: str(inference.stall_timeout_s),
    }
    settings = read_settings(directory)
    if adapter := served_adapter(config, settings, gated=gated):
        env |= adapter_variables(config, rank.role, scratch / "adapter")
    python = inference.vllm.python or sys.executable
    arguments = vllm_arguments(
        inference,
        model,
        rank,
        directory,
        settings,
        with_routes=config.with_routes,
        with_sampling_mask=config.sampling.truncates,
        adapter=adapter,
    )
    command = [python, "-m", "producers.vllm.entry", *arguments]
    logging.getLogger("rollbus.engine").info("%s", shlex.join(command))
    try:
        os.execvpe(python, command, with_environments_programs(env, python))
    except OSError as error:
        raise ConfigError(f"inference.vllm.python: cannot run {python}: {error.strerror}") from None


def _save_random_init(model: ModelConfig, seed: int, directory: Path, draft: Path) -> str:
    """Save a randomly initialised model in `directory`, unless another rank has, and return that path.

    vLLM starts only from files, and NIXL pairs only engines that started from the same path.
    """
    if not directory.exists():
        from producers.engine.model import load_model

        load_model(model, seed).save_pretrained(draft)
        load_tokenizer(model).save_pretrained(draft)
        with suppress(OSError):  # Another rank was first.
            draft.rename(directory)
    return str(directory)


if __name__ == "__main__":
    main()
