"""A run that engines can join: a real broker, router and engine admin, and one mock engine of its own."""

import json
import os
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

import httpx
import msgspec

from consumers.engine_admin.service import administer
from router.vllm_router import ROUTER_ENV, router_command
from schemas.config.routers import VllmRouterConfig
from schemas.engine_joining import joining_proof, started_with
from schemas.events import RosterChanged
from schemas.events.roster import JoinedEngine
from schemas.runtime.live import Addresses, write_addresses
from schemas.runtime.ports import PortClaims
from schemas.runtime.tasks import background
from tests.bus.histories import weights
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.router.test_vllm_router import answers
from tests.waiting import eventually, wait_until


@contextmanager
def empty_router():
    """Run the stock router with no engine, and give a client of it."""
    with PortClaims() as claims:
        ports = {key: claims.claim("127.0.0.1", 0, key=key) for key in ("port", "metrics_port")}
        command = router_command(VllmRouterConfig(), [], host="127.0.0.1", startup_timeout_s=120, **ports)
        with (
            subprocess.Popen(command, env=os.environ | ROUTER_ENV, stdout=subprocess.DEVNULL) as router,
            httpx.Client(base_url=f"http://127.0.0.1:{ports['port']}", trust_env=False, verify=False) as client,
        ):
            try:
                wait_until(lambda: answers(client))
                yield client
            finally:
                router.kill()


def set_about(engine, config, run_dir, in_flight=0):
    """Have a mock engine answer as the middleware of one that was started with `config`."""
    about = {"name": None, "in_flight": in_flight, "started_with": started_with(config, run_dir, 0, "both", gated=True)}
    engine.replies["rollbus/engine"] = 200, json.dumps(msgspec.to_builtins(about))


class JoinableRun:
    def __init__(self, service, router, stack):
        self.service, self.ledger, self.log = service, service.ledger, service.log
        self.departures = {}
        self._router, self._stack = router, stack
        service.observers.append(self._note_departures)

    def _note_departures(self, entry):
        self.departures |= {each.name: each for each in getattr(entry.event, "departures", ())}

    async def engine(self, name):
        engine = await self._stack.enter_async_context(MockEngine(name).serve())
        set_about(engine, self.service.config, self.service.run_dir)
        return engine

    async def list(self, *engines, **fields):
        """Make `engines` the roster."""
        entries = []
        for engine in engines:
            name, url = engine.name, engine.address.url
            signed = {"proof": joining_proof(self.service.run_dir, name, url)} | fields
            entries.append(JoinedEngine(name=name, url=url, **signed))
        await self.service.reach(await self.log.publish(RosterChanged(engines=entries)))

    async def publish_weights(self, step):
        (self.service.run_dir.path / weights(step).path).mkdir(parents=True)
        await self.log.publish(weights(step))

    async def tell_router(self, path, engine):
        async with httpx.AsyncClient(base_url=self._router.base_url, trust_env=False, verify=False) as client:
            (await client.post(path, params={"url": engine.address.url}, timeout=60)).raise_for_status()

    def is_routed(self, engine):
        return engine.address.url in self._router.get("/list_workers").json()["urls"]

    def state(self, engine):
        return next((state for state in self.ledger.engines if state.name == engine.name), None)

    async def until_it_serves(self, engine, step):
        await eventually(lambda: (state := self.state(engine)) and state.label == weights(step).label)
        await eventually(lambda: self.is_routed(engine))

    async def departure(self, engine):
        return await eventually(lambda: self.departures.get(engine.name))


@asynccontextmanager
async def joinable_run(service, router, stale=()):
    """Give the run once it serves step 1. The router begins with the engines `stale` too."""
    async with AsyncExitStack() as stack:
        run = JoinableRun(service, router, stack)
        run.own = await run.engine("engine-0")
        for engine in run.own, *stale:
            await run.tell_router("/add_worker", engine)
        write_addresses(service.run_dir, Addresses(url=str(router.base_url), engines=[run.own.address]))
        await run.publish_weights(1)
        async with background(administer(service, service.config)):
            await run.until_it_serves(run.own, 1)
            yield run
