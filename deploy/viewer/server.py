"""The process of `rollbus view`."""

import gc
import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Callable, Collection, Mapping

import uvicorn

from deploy.viewer.app import make_app
from deploy.viewer.watched_run import WatchedRun
from schemas.errors import ConfigError
from schemas.runtime.escaping import escape_logs
from schemas.runtime.run_dir import RunDir

_MOST_HEADER_BYTES = 256 << 10
_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def listen(host: str, port: int) -> socket.socket:
    """Raises `ConfigError`."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise ConfigError(f"cannot listen on {host}:{port}: {reason}; give another --host or --port") from None


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(
    run_dirs: Mapping[str, RunDir],
    listener: socket.socket,
    allowed_hosts: Collection[str],
    on_ready: Callable[[], None],
    *,
    loads_tasks: bool,
) -> None:
    """Serve until SIGINT or SIGTERM."""
    escape_logs()
    os.environ.setdefault("HF_HUB_OFFLINE", "1")  # Tokenizers and data sets come from the cache.
    # The import takes seconds, which the first rollout should not wait for. It reads the variable above.
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    sys.dont_write_bytecode = True  # An environment's code may lie in the run directory.
    # A search makes millions of small objects without cycles, and frequent collections would take half of its time.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    runs = {name: WatchedRun(name, run_dir, loads_tasks=loads_tasks) for name, run_dir in run_dirs.items()}
    config = uvicorn.Config(
        make_app(runs, allowed_hosts),
        http="h11",
        h11_max_incomplete_event_size=_MOST_HEADER_BYTES,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=2,
    )
    server = uvicorn.Server(config)
    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises the signal again once it has shut down.
        signal.signal(number, server.handle_exit)
    on_ready()
    server.run(sockets=[listener])
