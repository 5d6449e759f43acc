"""Asking an engine how it was started, and deciding whether it can join a run."""

import httpx
import msgspec

from deploy.joining.live_run import LiveRun
from schemas.config.run import RunConfig
from schemas.engine_health import ABOUT, OUT_OF_ROTATION
from schemas.engine_joining import StartedWith, settings_that_differ
from schemas.errors import EngineError, RunError

_TIMEOUT_S = 10


class About(msgspec.Struct, frozen=True):
    name: str | None
    """What an engine admin last called it."""
    started_with: StartedWith


async def ask_engine(run: LiveRun, url: str, config: RunConfig) -> About:
    """Return what the engine at `url` says of itself, if it can serve a run with `config`.

    Raises `EngineError` if it is not up or not healthy, and `RunError` if it never can.
    """
    directory = run.run_dir.path
    advice = f"start it with `python -m producers.vllm --out {directory}`, or with producers.engine"
    try:
        async with httpx.AsyncClient(base_url=url, timeout=_TIMEOUT_S, trust_env=False) as client:
            health = await client.get("/health")
            if health.status_code not in (httpx.codes.OK, OUT_OF_ROTATION):
                raise EngineError(f"{url} answered /health with {health.status_code}: {health.text[:200]}")
            response = await client.get(ABOUT, headers={"Authorization": f"Bearer {run.run_dir.credential}"})
    except httpx.HTTPError as error:
        raise EngineError(f"no engine answers at {url}: {str(error) or type(error).__name__}") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise RunError(f"the engine at {url} demands another credential than that of the run in {directory}; {advice}")
    try:
        about = msgspec.json.decode(response.content, type=About)
    except msgspec.DecodeError:
        raise RunError(f"the server at {url} does not say which model and settings it has; {advice}") from None
    if problem := _problem_with(about.started_with, run, config):
        raise RunError(f"the engine at {url} cannot join the run: {problem}")
    return about


def _problem_with(started: StartedWith, run: LiveRun, config: RunConfig) -> str | None:
    if started.run != run.run_dir.namespace:
        return "it was started for another copy of the run's directory"
    if not started.gated:
        return "it was started with --no-gated or --teacher, so it would sample before it has the run's weights"
    if started.role != "both":
        return f"it is a {started.role} engine, and the run's engines do both prefill and decode"
    return settings_that_differ(started.settings, config)
