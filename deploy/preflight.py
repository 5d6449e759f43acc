"""Finding what would stop a run, before anything is started or written. Ports are checked as they are claimed."""

import asyncio

from bus.connection import check_server
from consumers.packer.advantages import load_advantage
from deploy.model_files import check_model
from deploy.resuming import Identity, check_identity, identify
from producers.envs.mixture import load_mixture
from schemas.config.run import RunConfig
from schemas.errors import RunError
from schemas.run_dir import RunDir


def preflight(config: RunConfig, run_dir: RunDir, *, training: bool) -> Identity:
    """Raises a `RollbusError`. The model comes last, because it may have to be downloaded."""
    run_dir.refuse_if_foreign(run_dir.config)
    if not training:
        if run_dir.recording.exists():
            raise RunError(f"{run_dir.path} holds a training run; give inference another --out")
        check_model(config.model, config.inference.max_model_len)
        return {}
    load_advantage(config.packer.advantage)
    mixture = load_mixture(config)
    if config.bus.url:
        asyncio.run(check_server(config.bus))
    identity = identify(config, mixture, check_model(config.model, config.inference.max_model_len))
    check_identity(run_dir, identity)
    return identity
