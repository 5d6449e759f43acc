"""The options that `python -m producers.engine` and `python -m producers.vllm` share, and their defaults."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import click

from schemas.config.deployment import EngineRole
from schemas.config.inference import InferenceConfig
from schemas.errors import ConfigError

_Function = Callable[..., None]


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Where one engine listens, and which requests it takes."""

    host: str
    port: int
    role: EngineRole


def engine_options(*, lowest_port: int) -> Callable[[_Function], _Function]:
    """Add the shared options to a command. `lowest_port` is 0 for an engine that can pick a free port itself."""
    options = [
        click.option("--rank", type=click.IntRange(min=0), default=0, help="This engine's rank in the deployment."),
        click.option("--host", help="The address to bind.  [default: inference.server.host]"),
        click.option(
            "--port", type=click.IntRange(lowest_port, 65535), help="[default: inference.backend_port plus the rank]"
        ),
        click.option(
            "--role",
            type=click.Choice(get_args(EngineRole)),
            help="Which legs of a disaggregated request it takes.  [default: what the deployment gives its rank]",
        ),
        click.option(
            "--gated/--no-gated", default=True, show_default=True, help="Refuse to generate until weights are labelled."
        ),
        click.option("--teacher", is_flag=True, help="Serve teacher.name, as the replica --rank. It is never gated."),
        click.option(
            "--joins",
            metavar="DIR",
            type=click.Path(file_okay=False, path_type=Path),
            help="The directory of the run whose credential it demands.  [default: --out]",
        ),
    ]

    def add_options(function: _Function) -> _Function:
        for option in reversed(options):
            function = option(function)
        return function

    return add_options


def resolve_options(
    inference: InferenceConfig, rank: int, *, host: str | None, port: int | None, role: EngineRole | None
) -> EngineOptions:
    """Fill in from the config the options that were not given."""
    slots = inference.deployment.slots
    if rank >= len(slots):
        raise ConfigError(
            f"--rank {rank}: inference.deployment has {len(slots)} engines, counted from 0; `rollbus join` adds engines to a live run"
        )
    if port is None:
        port = 0 if inference.first_engine_port == 0 else inference.first_engine_port + rank
    return EngineOptions(host=host or inference.server.host, port=port, role=role or slots[rank].role)
