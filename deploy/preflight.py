"""Finding what would stop a run, before anything is started or written. Ports are checked as they are claimed."""

import asyncio

from bus.connection import check_server
from consumers.packer.advantages import load_advantage
from deploy.model_files import check_model
from producers.envs.mixture import load_mixture
from schemas.config.run import RunConfig


def preflight(config: RunConfig, *, training: bool) -> None:
    """Raises a `RollbusError`. The model comes last, because it may have to be downloaded."""
    if training:
        load_advantage(config.packer.advantage)
        load_mixture(config)
        if config.bus.url:
            asyncio.run(check_server(config.bus))
    check_model(config.model)
