"""The run that engines join or leave: whether it is live, whether it takes engines, and whether we may ask."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx

from deploy.console.status import read_status
from router.endpoints import find_addresses
from schemas.config.loading import load_config
from schemas.config.run import RunConfig
from schemas.engine_health import ABOUT
from schemas.engine_joining import why_none_can_join
from schemas.errors import RunError
from schemas.runtime.live import Addresses, config_in_use, read_addresses
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir

_CHECK_INTERVAL_S = 1.0
_TIMEOUT_S = 3


@dataclass(frozen=True)
class LiveRun:
    run_dir: RunDir
    config: RunConfig
    addresses: Addresses

    @property
    def router_host(self) -> str:
        return str(urlsplit(self.addresses.url).hostname)

    async def wait_for_end(self) -> None:
        """Return once the run's processes have gone, or another launch has taken their place."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_S)
            with suppress(OSError):  # A hiccup of the file system is no end.
                if await asyncio.to_thread(self._has_ended):
                    return

    def _has_ended(self) -> bool:
        return not read_status(self.run_dir).running or read_addresses(self.run_dir) not in (None, self.addresses)


def find_live_run(run_dir: RunDir) -> LiveRun:
    """Return the training run that is live in `run_dir`. Raises `RunError` if there is none that we can join."""
    is_running, launched = read_status(run_dir).running, read_addresses(run_dir)
    if not is_running or not (run_dir.recording.exists() or (launched and launched.own_bus_url)):
        raise RunError(f"no training run is live in {run_dir.path}")
    config = load_config(config_in_use(run_dir))
    if not resolve_mode(run_dir, config.max_steps).generates:
        raise RunError("a replay generates nothing, so it has no use for an engine")
    if reason := why_none_can_join(config.inference):
        raise RunError(f"no engine can join the run in {run_dir.path}, since {reason}")
    run = LiveRun(run_dir, config, find_addresses(config.inference, run_dir))
    _check_credential(run)
    return run


def _check_credential(run: LiveRun) -> None:
    """Try the credential on one of the run's own engines. The broker would take minutes to call it wrong."""
    path = run.run_dir.credential_file
    try:
        credential = run.run_dir.credential
    except (RunError, UnicodeDecodeError) as error:
        raise RunError(f"this needs the run's credential, which only the run's owner may read: {error}") from None
    is_wrong = not re.fullmatch(r"[!-~]+", credential)  # What a header can hold.
    if not is_wrong:
        with suppress(httpx.HTTPError):  # It is starting, or a login node does not reach it.
            url, headers = run.addresses.engines[0].url + ABOUT, {"Authorization": f"Bearer {credential}"}
            response = httpx.get(url, headers=headers, timeout=_TIMEOUT_S, trust_env=False)
            is_wrong = response.status_code == httpx.codes.UNAUTHORIZED
    if is_wrong:
        raise RunError(f"{path} is not the credential that the run was started with; put the original file back")
