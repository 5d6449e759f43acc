"""Telling whoever starts an engine by hand that the live run will not use it until it joins."""

import logging
import shlex
from urllib.parse import urlsplit

from router.endpoints import http_url
from schemas.config.inference import InferenceConfig
from schemas.engine_joining import why_none_can_join
from schemas.runtime.live import read_addresses, read_heartbeats
from schemas.runtime.run_dir import RunDir

logger = logging.getLogger("rollbus.engine")
_WILDCARDS = ("0.0.0.0", "::")


def warn_if_unlisted(inference: InferenceConfig, run_dir: RunDir, host: str, port: int) -> None:
    """Log how the engine at `host` and `port` can join, if a run is live in `run_dir` and may not know of it."""
    url = http_url(host, port)
    if addresses := read_addresses(run_dir):
        listed = [engine.url for engine in addresses.engines]
        if url in listed or (host in _WILDCARDS and any(urlsplit(each).port == port for each in listed)):
            return
        situation = "the run is live, and this engine is not one of its own, so it gets no weights and no requests"
    elif any(beat.role == "engine_admin" for beat, _ in read_heartbeats(run_dir).values()):
        situation = "an engine admin is running, and gives this engine no weights unless its own config lists it"
    else:
        return
    if reason := why_none_can_join(inference):
        logger.warning("%s. No engine can join this run, since %s", situation, reason)
    else:
        command = shlex.join(["rollbus", "join", str(run_dir.path), "--url", url])
        logger.warning("%s. To have it join the run: %s", situation, command)
