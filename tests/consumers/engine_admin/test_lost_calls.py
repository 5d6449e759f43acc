"""The admin's client against the real middleware, over a connection that goes half open."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from consumers.engine_admin.client import AdminClient
from producers.middleware.asgi import answer_json
from producers.middleware.guard import EngineMiddleware
from schemas.engine_health import CALL_HEADER, WITHDRAW
from schemas.errors import EngineError
from schemas.runtime.live import EngineAddress
from tests.chaos.proxy import Proxy
from tests.consumers.engine_admin.mock_engine import MockEngine
from tests.producers.middleware.serving import listening
from tests.waiting import eventually

ASK_AFTER_S = "consumers.engine_admin.client._ASK_AFTER_S"


@pytest.fixture
def asking(monkeypatch):
    """The client asks after a call only once this event is set, and then often. So no call is withdrawn on its way."""
    asking, fail_if_lost = asyncio.Event(), AdminClient._fail_if_lost

    async def once_asking(client, headers):
        await asking.wait()
        await fail_if_lost(client, headers)

    monkeypatch.setattr(AdminClient, "_fail_if_lost", once_asking)
    monkeypatch.setattr(ASK_AFTER_S, 0.05)
    return asking


@pytest.fixture
async def engine():
    """Its calls wait for `may_answer`. `arrived` has the paths that passed the middleware, `answered` all that ended."""
    arrived, answered, may_answer = [], [], asyncio.Event()

    async def app(scope, receive, send):
        arrived.append(scope["path"])
        await may_answer.wait()
        await answer_json(send, {})

    guarded = EngineMiddleware(app, credential="key", gated=False)

    async def counted(scope, receive, send):
        await guarded(scope, receive, send)
        answered.append(scope["path"])

    async with listening(counted) as port:
        proxy = await asyncio.to_thread(Proxy, lambda: port)
        address = EngineAddress("engine-0", f"http://127.0.0.1:{proxy.port}", "both")
        may_answer.set()
        async with AdminClient(address, "key", 900) as client:
            yield SimpleNamespace(client=client, proxy=proxy, arrived=arrived, answered=answered, may_answer=may_answer)
        may_answer.set()
        proxy.close()


async def test_a_call_that_is_lost_fails_long_before_its_time_out_and_the_next_one_works(engine, asking):
    await engine.client.resume()
    cut = engine.proxy.half_open(lambda port: True)
    call = asyncio.create_task(engine.client.reload("/weights"))
    await eventually(lambda: cut.has_struck)
    asking.set()

    with pytest.raises(EngineError, match=r"engine-0 .* did not answer /collective_rpc: the network lost the call"):
        await call
    assert engine.arrived == ["/resume"]

    asking.clear()
    await engine.client.reload("/weights")
    assert engine.arrived == ["/resume", "/collective_rpc"]


async def test_a_call_whose_answer_is_lost_fails_once_the_engine_has_done_it(engine, asking):
    engine.may_answer.clear()
    call = asyncio.create_task(engine.client.reload("/weights"))
    await eventually(lambda: engine.arrived)
    engine.proxy.half_open(lambda port: True)
    engine.may_answer.set()
    asking.set()

    with pytest.raises(EngineError, match="the network lost the call or its answer"):
        await call


async def test_a_slow_call_is_waited_for(engine, asking, monkeypatch):
    engine.may_answer.clear()
    call = asyncio.create_task(engine.client.reload("/weights"))
    await eventually(lambda: engine.arrived)
    asking.set()
    await eventually(lambda: engine.answered.count(WITHDRAW) >= 3 or call.done())
    monkeypatch.setattr(ASK_AFTER_S, 60)  # It is also the time that an answer has for its way back.
    engine.may_answer.set()

    await call
    assert engine.arrived == ["/collective_rpc"]


async def test_a_slow_call_to_an_engine_without_the_middleware_is_waited_for(asking):
    asking.set()
    async with MockEngine("engine-0").serve() as mock, AdminClient(mock.address, "key", 900) as client:
        mock.replies[WITHDRAW[1:]], may_answer = (404, '{"detail": "Not Found"}'), mock.hold("resume")
        call = asyncio.create_task(client.resume())
        await eventually(lambda: len(mock.requests) >= 4 or call.done())
        may_answer.set()

        await call
    assert mock.called() == ["resume"]


async def test_a_withdrawn_call_that_arrives_after_all_is_refused_and_withdrawing_needs_the_credential(engine):
    async with httpx.AsyncClient(
        base_url=engine.client.address.url, headers={CALL_HEADER: "late"}, trust_env=False, verify=False
    ) as http:
        assert (await http.delete(WITHDRAW)).status_code == 401
        http.headers["Authorization"] = "Bearer key"
        assert (await http.delete(WITHDRAW)).json() == {"withdrawn": True}

        assert (await http.post("/resume")).status_code == 409
    assert engine.arrived == []
