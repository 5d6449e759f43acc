"""`rollbus leave`."""

import time
from collections.abc import Sequence

from deploy.console.display import say
from deploy.joining.live_run import LiveRun
from deploy.joining.roster_view import open_roster
from deploy.joining.serving import require_reachable
from schemas.errors import RunError
from schemas.events.roster import JoinedEngine, by_unit
from schemas.runtime.tasks import background

_MARGIN_S = 30
"""How long past `inference.drain_timeout_s` to wait for the engine admin."""


async def leave(run: LiveRun, names: Sequence[str]) -> None:
    """Drain the joined engines that `names` stand for, and wait until they have left. Raises `RunError`."""

    async def fail_when_the_run_ends() -> None:
        await run.wait_for_end()
        raise RunError("the run has ended, and its joined engines end with it")

    require_reachable(run)
    async with background(fail_when_the_run_ends()), open_roster(run) as view:
        leaving = list(dict.fromkeys(each for name in names for each in _engines_meant(name, run, view.engines)))
        await view.ask_to_drain(leaving)
        say(f"draining {', '.join(leaving)}")
        deadline = time.monotonic() + run.config.inference.drain_timeout_s + _MARGIN_S
        while view.listed(leaving):
            if time.monotonic() > deadline:
                raise RunError("the engine admin has not drained them yet; `rollbus status` says who waits for what")
            await view.changed(1)
        for name in leaving:
            departure = view.departures.get(name)
            say(f"{name}: left the run" + (f": {departure.reason}" if departure else ""))


def _engines_meant(name: str, run: LiveRun, roster: list[JoinedEngine]) -> list[str]:
    """`name` is an engine's, which stands for its whole unit, or what the names of one job's engines begin with."""
    if any(engine.name == name for engine in run.addresses.engines):
        raise RunError(f"{name} is one of the run's own engines, and only an engine that has joined can leave")
    units = [[engine.name for engine in unit] for unit in by_unit(roster)]
    meant = [each for unit in units if name in unit or unit[0].rpartition("-")[0] == name for each in unit]
    if not meant:
        present = ", ".join(engine.name for engine in roster) or "none"
        raise RunError(f"no joined engine is called {name!r:.80}; the run has {present}")
    return meant
