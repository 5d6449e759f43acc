import asyncio
import itertools
from contextlib import AsyncExitStack

import pytest

from consumers.engine_admin import fleet as fleet_module
from consumers.engine_admin.client import AdminClient
from consumers.engine_admin.fleet import Fleet
from tests.consumers.engine_admin.fleets import BASE, NEW, NEWER, bring_to, labels, running
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.waiting import eventually

UPDATE = ["pause", "collective_rpc", "update_weight_version", "resume"]
PAIR = ["decode", "prefill"]


@pytest.fixture(autouse=True)
def intervals(monkeypatch):
    """Polls are quick. No wait for another unit ends by itself, unless a test shortens it."""
    for name, value in {
        "POLL_INTERVAL": 0.05,
        "SHORT_POLL_INTERVAL": 0.05,
        "ORDER_WAIT": 600,
        "LATE_AFTER": 600,
    }.items():
        monkeypatch.setattr(fleet_module, f"_{name}_S", value)
    monkeypatch.setattr("consumers.engine_admin.health._CHECK_INTERVAL_S", 0.05)


@pytest.fixture
async def serve():
    async def serve(roles):
        calls = []
        engines = [MockEngine(f"{role}-{rank}", role, calls) for rank, role in enumerate(roles)]
        return [await stack.enter_async_context(engine.serve()) for engine in engines]

    async with AsyncExitStack() as stack:
        yield serve


def fleet_of(engines, pause_mode="wait", **options):
    return running([engine.address for engine in engines], pause_mode, **options)


def state(engine):
    return engine.label, engine.weights, engine.paused


def order(engines, path):
    return [name.partition("-")[0] for name, called in engines[0].calls if called == path]


def pauses(engine, key="mode"):
    return [query[key] for path, query, *_ in engine.requests if path == "pause"]


async def polled_again(engine):
    """Wait until the engine's unit has made a whole pass from now on."""
    engine.requests.clear()
    await eventually(lambda: [request[0] for request in engine.requests].count("weight_info") >= 2)


async def test_an_update_pauses_prefill_first_and_resumes_it_last(serve):
    engines = await serve(PAIR)
    async with fleet_of(engines) as fleet:
        await bring_to(fleet, NEW)

        for engine in engines:
            assert pauses(engine) == ["wait"]
            await polled_again(engine)
            assert (state(engine), engine.called()) == ((NEW.label, "new", False), UPDATE)
    assert (order(engines, "pause"), order(engines, "resume")) == (["prefill", "decode"], ["decode", "prefill"])


async def test_engines_serve_on_until_prefill_and_decode_have_both_read_the_weights(serve):
    engines = decode, prefill = await serve(PAIR)
    reading, prefill_reading = (each.hold("rollbus/read_ahead") for each in engines)
    async with fleet_of(engines) as fleet:
        fleet.want(NEW, paused=False)
        asked = ("rollbus/read_ahead", {}, {"path": "new"})
        await eventually(lambda: all(asked in [request[:3] for request in each.requests] for each in engines))
        prefill_reading.set()  # Only now, since it would not wait for an engine that has yet to begin.
        prefill.requests.clear()
        await eventually(lambda: len(prefill.requests) >= 3)  # Its health checks, which go on meanwhile.
        assert decode.calls == []

        reading.set()
        await bring_to(fleet, NEW)


@pytest.mark.parametrize(("status", "tries"), [(404, 1), (500, 2)])
async def test_an_engine_that_cannot_read_ahead_is_updated_all_the_same(serve, status, tries):
    [engine] = await serve(["both"])
    engine.replies["rollbus/read_ahead"] = status, ""
    async with fleet_of([engine]) as fleet:
        await bring_to(fleet, NEW)
        await bring_to(fleet, NEWER)

    assert [request[0] for request in engine.requests].count("rollbus/read_ahead") == tries


async def test_prefill_pauses_first_also_when_only_decode_needs_weights(serve):
    engines = await serve(PAIR)
    engines[1].label = NEW.label
    async with fleet_of(engines) as fleet:
        await bring_to(fleet, NEW, paused=True)

    assert order(engines, "pause") == ["prefill", "decode"]


async def test_decode_does_not_wait_out_a_prefill_engine_whose_pause_waits_for_decode(serve, monkeypatch):
    monkeypatch.setattr(fleet_module, "_ORDER_WAIT_S", 0.05)
    decode, prefill = engines = await serve(PAIR)
    kv_released = prefill.hold("pause")
    async with fleet_of(engines, "keep") as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: pauses(decode))
        kv_released.set()
        await bring_to(fleet, NEW)

    assert (pauses(prefill), pauses(decode)) == (["keep"], ["abort"])


async def test_prefill_does_not_wait_out_one_hung_decode_engine(serve, monkeypatch):
    monkeypatch.setattr(fleet_module, "_ORDER_WAIT_S", 0.05)
    engines = await serve(["decode", *PAIR])
    engines[0].hold("collective_rpc")
    async with fleet_of(engines) as fleet:
        fleet.want(NEW, paused=False)

        await eventually(lambda: labels(fleet) == [None, NEW.label, NEW.label])


@pytest.mark.parametrize("mode", ["keep", "wait", "abort"])
async def test_the_pause_for_an_update_clears_the_prefix_cache_and_an_operators_pause_keeps_it(serve, mode):
    engines = await serve(PAIR)
    async with fleet_of(engines, mode) as fleet:
        await bring_to(fleet, BASE)
        await bring_to(fleet, BASE, paused=True)
        await bring_to(fleet, NEW, paused=True)

    assert [pauses(engine, "clear_cache") for engine in engines] == [["true", "false", "true"]] * 2


async def test_a_pause_that_has_failed_is_tried_again_as_an_abort(serve):
    [engine] = await serve(["both"])
    engine.replies["pause"] = 500, "blocks are still held"
    async with fleet_of([engine], "keep") as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: pauses(engine))
        engine.replies.clear()
        await bring_to(fleet, NEW)
        await bring_to(fleet, NEWER)

    assert (pauses(engine)[:2], pauses(engine)[-1]) == (["keep", "abort"], "keep")


async def test_a_group_is_left_alone_until_all_its_ranks_answer_and_other_groups_are_not(serve):
    engines = await serve(["both"] * 4)
    engines[0].group = engines[1].group = asyncio.Barrier(2)
    engines[1].replies["health"] = 503, "starting"
    async with fleet_of(engines, group_size=2) as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: labels(fleet) == [None, None, NEW.label, NEW.label] and engines[0].rotation == "out")
        await polled_again(engines[0])
        assert engines[0].called() == []
        assert "both-1" in fleet.states()[0].problem

        engines[1].replies.clear()
        await bring_to(fleet, NEW)

    assert [engine.called() for engine in engines] == [UPDATE] * 4


async def test_no_rank_of_a_group_is_resumed_if_one_fails_to_load(serve):
    engines = await serve(["both"] * 2)
    engines[1].replies["collective_rpc"] = 500, "no tensors"
    async with fleet_of(engines, group_size=2) as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: engines[1].called().count("collective_rpc") >= 3)

        assert (order(engines, "resume"), labels(fleet)) == ([], [None, None])


async def test_a_fresh_engine_is_not_made_to_load_the_model_that_it_has(serve):
    engines = await serve(PAIR)
    engines[1].label, engines[1].weights = "7-0000abcd", "from before"
    async with fleet_of(engines) as fleet:
        await bring_to(fleet, BASE)

    assert order(engines, "collective_rpc") == ["prefill"]
    assert {state(engine) for engine in engines} == {(BASE.label, "base", False)}


async def test_a_failed_reload_is_never_resumed_and_is_reported_once(serve, caplog):
    failing, healthy = engines = await serve(PAIR)
    async with fleet_of(engines) as fleet:
        await bring_to(fleet, BASE)
        failing.replies["collective_rpc"] = 500, "no tensors"
        fleet.want(NEW, paused=False)
        await eventually(lambda: labels(fleet) == [None, NEW.label])
        report = fleet.states()

        await fleet.changes.until(lambda: fleet.states() != report or failing.called().count("collective_rpc") >= 4)

        assert fleet.states() == report
        assert "no tensors" in report[0].problem
        assert (state(failing), state(healthy)) == ((BASE.label, "broken", True), (NEW.label, "new", False))
        assert caplog.text.count("no tensors") == 1
        fleet.want(None, paused=False)
        await polled_again(failing)
        assert failing.paused
        failing.replies.clear()
        await bring_to(fleet, NEW)
        assert state(failing) == (NEW.label, "new", False)


async def test_an_operators_pause_freezes_requests_and_outlasts_an_update(serve):
    [engine] = await serve(["both"])
    async with fleet_of([engine]) as fleet:
        fleet.want(None, paused=True)
        await eventually(lambda: engine.paused)
        await bring_to(fleet, NEW, paused=True)

        assert (pauses(engine), order([engine], "resume")) == (["keep", "keep"], [])
        await bring_to(fleet, NEW)
        assert state(engine) == (NEW.label, "new", False)


async def test_an_engine_that_is_unreachable_blocks_no_other_and_is_updated_on_its_return(serve):
    engines = await serve(PAIR)
    engines[0].replies["health"] = 503, ""
    async with fleet_of(engines) as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: labels(fleet) == [None, NEW.label])

        engines[0].replies.clear()
        await bring_to(fleet, NEW)


@pytest.mark.parametrize("path", ["weight_info", *UPDATE])
async def test_an_engine_that_hangs_anywhere_holds_up_no_other_and_leaves_the_rotation(serve, monkeypatch, path):
    hung, *others = engines = await serve(["both"] * 4)
    async with fleet_of(engines) as fleet:
        await bring_to(fleet, BASE)
        thaw = hung.hold(path)
        if path == "weight_info":  # A poll that is already past this call would go on to the update.
            await eventually(lambda: hung.hung_at)

        for weights in NEW, NEWER:
            fleet.want(weights, paused=False)
            await eventually(lambda weights=weights: hung.hung_at and labels(fleet)[1:] == [weights.label] * 3)
        assert {state(engine) for engine in others} == {(NEWER.label, "newer", False)}
        monkeypatch.setattr(fleet_module, "_LATE_AFTER_S", 0)
        await eventually(lambda: hung.rotation == "out")

        assert labels(fleet)[0] is None
        assert "much longer" in fleet.states()[0].problem
        assert {engine.rotation for engine in others} == {"in"}
        assert (NEW.label in fleet.labels_in_use()) == (path != "weight_info")
        thaw.set()
        await bring_to(fleet, NEWER)
        await eventually(lambda: hung.rotation == "in")


async def test_a_call_to_an_engine_that_keeps_failing_its_health_check_is_given_up(serve):
    [engine] = await serve(["both"])
    engine.hold("collective_rpc")
    async with fleet_of([engine]) as fleet:
        fleet.want(NEW, paused=False)
        await eventually(lambda: "collective_rpc" in engine.called())
        engine.replies["health"] = 503, "gone"
        await eventually(lambda: "gone" in (fleet.states()[0].problem or ""))
        engine.requests.clear()
        await eventually(lambda: len(engine.requests) > 3)

        engine.held, engine.replies = {"never answered": engine.held["collective_rpc"]}, {}
        engine.restart()

        await bring_to(fleet, NEW)


class Killed(Exception):
    pass


class Dying:
    """A client whose process dies after a number of calls that change an engine."""

    def __init__(self, client, count, limit):
        self.address, self._client, self._count, self._limit = client.address, client, count, limit

    def __getattr__(self, name):
        if name not in ("status", "check_in") and next(self._count) >= self._limit:
            raise Killed
        return getattr(self._client, name)


@pytest.mark.parametrize("limit", range(8))
async def test_a_pass_cut_off_anywhere_is_completed_by_the_next_admin(serve, limit):
    engines, count = await serve(PAIR), itertools.count()
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(AdminClient(engine.address, "key", 60)) for engine in engines]
        dying = Fleet([Dying(client, count, limit) for client in clients], "wait")
        dying.want(NEW, paused=False)
        with pytest.raises(Killed):
            await dying.run()

    async with fleet_of(engines) as fleet:
        await bring_to(fleet, NEW)

    assert {state(engine) for engine in engines} == {(NEW.label, "new", False)}
    assert all(pauses(engine).count("wait") == 1 for engine in engines)
