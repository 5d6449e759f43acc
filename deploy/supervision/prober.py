"""Carrying out the health checks of a run's processes."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

import httpx

from deploy.planning.probes import HeartbeatProbe, HttpProbe, NatsProbe, Probe, TcpProbe
from schemas.engine_health import OUT_OF_ROTATION
from schemas.runtime.live import clear_heartbeat
from schemas.runtime.run_dir import RunDir

_TIMEOUT_S = 3


@dataclass(frozen=True)
class Fault:
    text: str
    status: int | None = None
    """The HTTP status, when the process did answer."""


class Prober:
    def __init__(self, run_dir: RunDir, client: httpx.AsyncClient) -> None:
        self._run_dir = run_dir
        self._client = client
        self._seen: dict[str, int | None] = {}

    async def check(self, probe: Probe) -> Fault | None:
        match probe:
            case HttpProbe():
                return await self._get(probe.url)
            case TcpProbe():
                return await _connect(probe)
            case NatsProbe():
                return await _ping(probe, self._run_dir.credential)
            case HeartbeatProbe():
                return self._check_heartbeats(probe.names)

    def forget(self, probe: Probe) -> None:
        """Remove a dead process's heartbeats, so that they are not taken for its successor's."""
        if isinstance(probe, HeartbeatProbe):
            for name in probe.names:
                clear_heartbeat(self._run_dir, name)

    async def _get(self, url: str) -> Fault | None:
        try:
            status = (await self._client.get(url, timeout=_TIMEOUT_S)).status_code
        except httpx.HTTPError:
            return Fault(f"no answer from {url}")
        return None if status in (httpx.codes.OK, OUT_OF_ROTATION) else Fault(f"{url} answers {status}", status)

    def _check_heartbeats(self, names: tuple[str, ...]) -> Fault | None:
        # Times are compared only with each other: a shared file system's clock need not agree with ours.
        written = {name: _modified_ns(self._run_dir.heartbeat(name)) for name in names}
        if silent := [name for name in names if written[name] in (None, self._seen.get(name))]:
            return Fault(f"no heartbeat from {', '.join(silent)}")
        self._seen |= written
        return None


def _modified_ns(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None


async def _connect(probe: TcpProbe) -> Fault | None:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(probe.host, probe.port), _TIMEOUT_S)
    except OSError:
        return Fault(f"no answer from {probe.host}:{probe.port}")
    writer.close()
    return None


async def _ping(probe: NatsProbe, token: str) -> Fault | None:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(probe.host, probe.port)
            try:
                if (await reader.readline()).startswith(b"INFO "):
                    writer.write(
                        b"CONNECT %s\r\nPING\r\n" % json.dumps({"auth_token": token, "verbose": False}).encode()
                    )
                    if await reader.readline() == b"PONG\r\n":
                        return None
            finally:
                writer.close()
    except (OSError, ValueError):
        pass
    return Fault(f"no answer from nats://{probe.host}:{probe.port}")
