"""Puts the engine together and runs it until it is told to stop or its decoding fails."""

import asyncio
import logging
import signal
import socket

import msgspec
import uvicorn
import uvloop

from producers.engine.app import build_app
from producers.engine.frontend import Frontend
from producers.engine.kv_transfer import KvTransfer
from producers.engine.model import load_model
from producers.engine.runner import Runner
from producers.engine.scheduler import Scheduler
from producers.middleware.asgi import App
from producers.middleware.guard import EngineMiddleware
from schemas.config.deployment import EngineRole
from schemas.config.inference import InferenceConfig
from schemas.config.model import ModelConfig
from schemas.engine_joining import StartedWith
from schemas.errors import ConfigError, ModelError
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.gc_tuning import tune_gc

log = logging.getLogger("rollbus.engine")

_KEEP_ALIVE_S = 600
"""Longer than clients keep an idle connection, so that none is closed under a request on its way."""


def serve(
    frontend: Frontend,
    listener: socket.socket,
    *,
    credential: str,
    gated: bool,
    has_step_zero: bool,
    load_timeout_s: float,
    started_with: StartedWith,
) -> None:
    """Serve `frontend` behind the middleware until the process is told to stop."""
    app = EngineMiddleware(
        build_app(frontend),
        credential=credential,
        gated=gated,
        has_step_zero=has_step_zero,
        load_timeout_s=load_timeout_s,
        started_with=msgspec.to_builtins(started_with),
    )
    tune_gc()
    uvloop.run(_run(app, frontend, listener))


def load_frontend(
    config: ModelConfig,
    inference: InferenceConfig,
    credential: str,
    role: EngineRole,
    *,
    seed: int,
    with_sampling_mask: bool = False,
) -> Frontend:
    """Load the model and build the engine around it. `seed` is for a model with random weights."""
    model = load_model(config, seed)
    tokenizer = load_tokenizer(config)
    runner = Runner(model)
    if role != "both" and not runner.model.has_cache:
        raise ModelError(f"{config.name} has no KV cache that could move from prefill to decode")
    scheduler = Scheduler(runner, inference.max_num_seqs)
    return Frontend(
        model,
        tokenizer,
        scheduler,
        KvTransfer(credential, role),
        name=config.name,
        max_model_len=inference.max_model_len,
        with_sampling_mask=with_sampling_mask,
    )


async def _run(app: App, frontend: Frontend, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen()
    except OSError as error:
        raise ConfigError(f"the engine cannot listen on {host}:{port}: {error}") from None
    settings = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=1,
    )
    log.info("serving %s on %s:%d", frontend.model_name, host, port)
    async with frontend.transfer, asyncio.TaskGroup() as tasks:
        decoding = tasks.create_task(frontend.scheduler.run())
        # uvicorn raises the signal again once it has stopped, which would end the process here.
        signal.signal(signal.SIGTERM, lambda *_: None)
        await uvicorn.Server(settings).serve([listener])
        decoding.cancel()
    log.info("stopping after %d choices", frontend.scheduler.finish_reasons.total())
