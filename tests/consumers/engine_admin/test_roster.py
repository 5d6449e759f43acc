"""What the engine admin does with the engines on the roster."""

import asyncio

import pytest

from schemas.events import PauseSet
from tests.bus.histories import weights
from tests.consumers.engine_admin.joinable_run import empty_router, joinable_run, set_about
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.waiting import eventually


@pytest.fixture(scope="module")
def router():
    with empty_router() as client:
        yield client


async def test_an_engine_that_loads_slowly_holds_nothing_back_and_gets_requests_only_once_it_is_current(joined, router):
    async with joined() as service, joinable_run(service, router) as run:
        slow = await run.engine("joined-1-0")
        first_load = slow.hold("collective_rpc")
        await run.list(slow)
        await eventually(lambda: "collective_rpc" in slow.called())
        await run.publish_weights(2)
        await eventually(lambda: run.ledger.served_step == 2)
        assert (service.run_dir.path / weights(1).path).exists()
        served = []
        service.observers.append(lambda _: served.append(run.ledger.served_step))

        reading = slow.hold("rollbus/read_ahead")
        first_load.set()
        await eventually(lambda: sum(path == "rollbus/read_ahead" for path, *_ in slow.requests) == 2)
        assert (slow.label, slow.paused, slow.rotation, run.is_routed(slow)) == (weights(1).label, False, "out", False)

        reading.set()
        await run.until_it_serves(slow, 2)
        assert slow.weights == str(service.run_dir.path / weights(2).path)
        assert set(served) == {2}


async def test_an_engine_that_is_always_a_step_behind_is_told_why_it_gets_no_requests(joined, router):
    async with joined() as service, joinable_run(service, router) as run:
        slow = await run.engine("joined-1-0")
        load = slow.hold("collective_rpc")
        await run.list(slow)
        for step in 2, 3, 4:
            await eventually(lambda step=step: sum(path == "collective_rpc" for path, *_ in slow.requests) == step - 1)
            await run.publish_weights(step)
            await run.until_it_serves(run.own, step)
            finishing, load = load, slow.hold("collective_rpc")
            finishing.set()

        await eventually(lambda: "longer to load weights" in run.state(slow).problem)
        load.set()
        await run.until_it_serves(slow, 4)


async def test_a_group_joins_a_paused_run_as_one_unit_and_stays_paused(joined, router):
    async with joined() as service, joinable_run(service, router) as run:
        await service.reach(await run.log.publish(PauseSet(paused=True)))
        ranks = [await run.engine(f"joined-1-{rank}") for rank in range(2)]
        ranks[0].group = ranks[1].group = asyncio.Barrier(2)

        await run.list(*ranks, unit="joined-1-0")

        for rank in ranks:
            await run.until_it_serves(rank, 1)
            assert rank.called() == ["pause", "collective_rpc", "update_weight_version"]


async def test_a_draining_engine_gets_weights_and_no_requests_and_leaves_with_its_last_answer(joined, router):
    async with joined() as service, joinable_run(service, router) as run:
        engine = await run.engine("joined-1-0")
        set_about(engine, service.config, service.run_dir, in_flight=1)
        await run.list(engine)
        await run.until_it_serves(engine, 1)

        await run.list(engine, draining=True)
        await eventually(lambda: any(path == "rollbus/engine" for path, *_ in engine.requests))
        assert not run.is_routed(engine)
        await run.publish_weights(2)
        await eventually(lambda: engine.label == weights(2).label and not engine.paused)
        await eventually(lambda: run.state(engine).label is None)
        assert not run.departures

        set_about(engine, service.config, service.run_dir, in_flight=0)
        assert (await run.departure(engine)).reason == "drained"
        await eventually(lambda: not run.state(engine))


async def test_past_the_deadline_a_draining_engines_requests_are_aborted(joined, router):
    async with joined("inference.drain_timeout_s=0.3") as service, joinable_run(service, router) as run:
        engine = await run.engine("joined-1-0")
        set_about(engine, service.config, service.run_dir, in_flight=1)

        await run.list(engine, draining=True)

        assert "inference.drain_timeout_s" in (await run.departure(engine)).reason
        assert [query["mode"] for path, query, *_ in engine.requests if path == "pause"][-1] == "abort"
        assert engine.paused


async def test_a_dead_engine_loses_its_requests_and_holds_nothing_back_and_is_given_up(joined, router):
    async with joined("supervisor.silence_timeout_s=0.5") as service, joinable_run(service, router) as run:
        async with MockEngine("joined-1-0").serve() as engine:
            await run.list(engine)
            await run.until_it_serves(engine, 1)

        await run.publish_weights(2)

        assert (await run.departure(engine)).may_return
        assert run.ledger.roster.engines == []
        await eventually(lambda: not run.is_routed(engine))
        await eventually(lambda: run.ledger.served_step == 2)


async def test_another_runs_engine_and_an_entry_without_the_credential_get_nothing_and_end_nothing(joined, router):
    async with joined() as service, joinable_run(service, router) as run:
        foreign, unsigned = await run.engine("foreign"), await run.engine("unsigned")
        foreign.replies["weight_info"] = 401, "another credential"

        await run.list(foreign)
        assert (await run.departure(foreign)).refused
        await run.list(unsigned, proof="é")
        assert "credential" in (await run.departure(unsigned)).reason

        assert (foreign.called(), unsigned.requests) == ([], [])
        await run.publish_weights(2)
        await run.until_it_serves(run.own, 2)


async def test_the_router_loses_an_engine_that_no_roster_lists_and_gets_back_one_that_it_forgot(joined, router):
    async with MockEngine("stale").serve() as stale, joined() as service, joinable_run(service, router, [stale]) as run:
        await eventually(lambda: not run.is_routed(stale))
        engine = await run.engine("joined-1-0")
        await run.list(engine)
        await run.until_it_serves(engine, 1)

        await run.tell_router("/remove_worker", engine)

        await run.until_it_serves(engine, 1)
        assert run.is_routed(run.own)
