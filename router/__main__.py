"""`python -m router`: the router, started by hand."""

import logging
import os
import time
from collections.abc import Sequence

import httpx

from router.endpoints import find_addresses
from router.vllm_router import ROUTER_ENV, router_command
from schemas.config.routers import VllmRouterConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError, EngineError
from schemas.runtime.entrypoint import service_command
from schemas.runtime.live import EngineAddress
from schemas.runtime.ports import PortClaims
from schemas.runtime.run_dir import RunDir

_log = logging.getLogger("rollbus.router")


@service_command
def main(config: RunConfig, run_dir: RunDir) -> None:
    """Serve the one public URL, once every engine is healthy."""
    router, server = config.inference.router, config.inference.server
    if not isinstance(router, VllmRouterConfig) or config.inference.external:
        raise ConfigError(
            "this command starts vllm-router, and the config does not use it: "
            'it has inference.router = "None", llm-d or inference.external'
        )
    addresses = find_addresses(config.inference, run_dir)
    timeout_s = config.supervisor.startup_timeout_s
    with PortClaims() as ports:
        port = ports.claim(server.host, server.port, key="inference.server.port")
        metrics_port = ports.claim("127.0.0.1", 0, key="the router's metrics")
        _wait_for(addresses.engines, timeout_s)
        _log.info("starting the router at %s, with its metrics on port %d", addresses.url, metrics_port)
        command = router_command(
            router,
            addresses.engines,
            host=server.host,
            port=port,
            metrics_port=metrics_port,
            startup_timeout_s=timeout_s,
        )
        os.execve(command[0], command, os.environ | ROUTER_ENV)


def _wait_for(engines: Sequence[EngineAddress], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    logged = None
    with httpx.Client(trust_env=False) as client:
        while missing := ", ".join(f"{each.name} at {each.url}" for each in engines if not _healthy(client, each)):
            if time.monotonic() > deadline:
                raise EngineError(f"waited {timeout_s:g} s (supervisor.startup_timeout_s) for {missing}")
            if missing != logged:
                _log.info("waiting for %s", missing)
                logged = missing
            time.sleep(0.25)


def _healthy(client: httpx.Client, engine: EngineAddress) -> bool:
    try:
        return client.get(f"{engine.url}/health").status_code == httpx.codes.OK
    except httpx.TransportError:
        return False


if __name__ == "__main__":
    main()
