"""Where the one public URL and the engines behind it are."""

from schemas.config.inference import InferenceConfig
from schemas.config.run import RunConfig
from schemas.errors import ConfigError
from schemas.live import Addresses, EngineAddress, EngineRole, read_addresses
from schemas.run_dir import RunDir


def find_addresses(config: RunConfig, run_dir: RunDir) -> Addresses:
    """The launcher's addresses while it runs, else those that the config gives services started by hand."""
    return read_addresses(run_dir) or _from_config(config.inference)


def http_url(host: str, port: int) -> str:
    """How to reach a server that binds `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def engine_name(rank: int, role: EngineRole) -> str:
    return f"{'engine' if role == 'both' else role}-{rank}"


def _from_config(inference: InferenceConfig) -> Addresses:
    host, port = inference.server.host, inference.server.port
    first = inference.first_engine_port
    if not port or not first:
        key = "backend_port" if port else "server.port"
        raise ConfigError(f"inference.{key} = 0 asks a launcher for a free port, and none is running; name a port")
    engines = [
        EngineAddress(engine_name(rank, role), http_url(host, first + rank), role)
        for rank, role in enumerate(inference.deployment.engine_roles)
    ]
    return Addresses(url=http_url(host, port), engines=engines)
