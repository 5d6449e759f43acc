"""Embedded engines on loopback, in the test's own process."""

import asyncio
import socket
from contextlib import asynccontextmanager

import httpx
import uvicorn

from producers.engine.app import build_app
from producers.engine.server import load_frontend
from producers.middleware.guard import EngineMiddleware
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from tests.producers.engine.client import Engine, Server


@asynccontextmanager
async def listening(app):
    """Serve an ASGI app, and yield its port."""
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield listener.getsockname()[1]
    finally:
        server.should_exit = True
        await task


@asynccontextmanager
async def serving(checkpoint, role, **options):
    config = load_config(demo_config_path(), [f"model.name={checkpoint.path}"])
    frontend = load_frontend(config.model, config.inference, "secret", role, seed=0, **options)
    async with listening(EngineMiddleware(build_app(frontend), credential="secret", gated=False)) as port:
        url = f"http://127.0.0.1:{port}"
        decoding = asyncio.create_task(frontend.scheduler.run())
        try:
            async with (
                frontend.transfer,
                httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, verify=False) as http,
            ):
                yield Engine(Server(url, "secret", frontend.model_name, tolerance=2e-4), http)
        finally:
            decoding.cancel()
