"""`rollbus join --url`: engines that somebody has started already."""

import re
from collections.abc import Sequence

from deploy.joining.engine_checks import ask_engine
from deploy.joining.live_run import LiveRun
from deploy.joining.membership import Membership
from deploy.joining.preparing import joined_name, take_number
from deploy.joining.roster_view import open_roster
from deploy.joining.serving import leave_on_signals, require_reachable
from schemas.errors import ConfigError, RunError
from schemas.runtime.live import EngineAddress


async def join_running_engines(run: LiveRun, urls: Sequence[str]) -> None:
    """Have the engines at `urls` serve `run` until they have left or it has ended. They run on afterwards."""
    urls = [url.removesuffix("/") for url in urls]
    for url in urls:
        if not re.fullmatch(r"https?://(\[[0-9a-fA-F:]+\]|[A-Za-z0-9_.-]+):[0-9]{1,5}", url) or _port(url) > 65535:
            raise ConfigError(f"--url takes an engine's own address as http://HOST:PORT, not {url!r:.200}")
        if urls.count(url) > 1:
            raise ConfigError(f"--url {url} is given twice")
    require_reachable(run)
    abouts = [await ask_engine(run, url, run.config) for url in urls]
    async with open_roster(run) as view:
        # Two names for one engine would have it load two sets of weights at once, and mix up their labels.
        taken = {each.name: each.url for each in view.engines} | {each.name: each.url for each in run.addresses.engines}
    for url, about in zip(urls, abouts, strict=True):
        if name := next((name for name, known in taken.items() if name == about.name or known == url), None):
            raise RunError(f"the engine at {url} is in the run already, as {name}")
    size = abouts[0].started_with.group_size
    places = [(about.started_with.group_size, about.started_with.rank % size) for about in abouts]
    if places != [(size, rank) for rank in range(size)] * (len(urls) // size):
        raise ConfigError(f"these engines work in data-parallel groups of {size}; give --url for each rank, in order")
    number = take_number(run.run_dir)
    engines = [EngineAddress(joined_name(number, rank), url) for rank, url in enumerate(urls)]
    membership = Membership(run, [engines[first : first + size] for first in range(0, len(engines), size)])
    leave_on_signals(membership)
    await membership.run()


def _port(url: str) -> int:
    return int(url.rpartition(":")[2])
