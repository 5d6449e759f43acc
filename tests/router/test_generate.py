import asyncio
import os
import subprocess
from contextlib import AsyncExitStack, ExitStack

import numpy as np
import pytest
from aiohttp import web

from router.generate import GenerateClient, Session
from router.generate_wire import BadReply, Request, RequestRefused
from router.readiness import await_generation
from router.vllm_router import ROUTER_ENV, router_command
from schemas.config.routers import VllmRouterConfig
from schemas.engine_api import NOT_FINITE
from schemas.errors import EngineError, RoutingError, RunError
from schemas.routed_experts import encode_npy
from schemas.runtime.live import EngineAddress
from schemas.runtime.ports import PortClaims
from tests.producers.rollouts.scripted_engine import EOS, LAYOUT, at_once, label, routes, serving
from tests.waiting import eventually

REQUEST = Request([3, 4, 5], max_tokens=3, temperature=0.7)
SHORT = {"tokens": [1]}
TOO_DEEP = '{"unknown":' + "[" * 100_000


@pytest.fixture
async def engine():
    async with serving() as engine:
        yield engine


@pytest.fixture
async def client(engine):
    async with GenerateClient(engine.url, LAYOUT, at_once) as client:
        yield client


def versions(*bounds):
    return [{"version": label(0), "start": start, "end": end} for start, end in bounds]


async def test_a_completion_has_its_tokens_logprobs_and_the_rows_asked_for(engine, client):
    completions = await client.generate(Request([3, 4, 5], 3, 0.7, routes_from=2, n=2), Session("s"))

    assert engine.requests[0]["sampling_params"]["temperature"] == 0.7
    assert len(completions) == 2
    for completion in completions:
        assert (completion.tokens, completion.logprobs.tolist()) == ([1, 2, EOS], [-2, -3, -12])
        np.testing.assert_array_equal(completion.routes, routes(2, 5))


async def test_passing_failures_are_waited_out_each_under_a_new_session_id(engine, client):
    engine.script = [503, 500, 429, 502]

    (completion,) = await client.generate(REQUEST, Session("s"))

    assert completion.finish_reason == "stop"
    assert len(set(engine.sessions)) == 5


@pytest.mark.parametrize(
    ("status", "words"),
    [(500, "its logits are not finite."), (400, "Out of range float values are not JSON compliant")],
)
async def test_an_engine_that_computes_nan_is_not_waited_for(engine, client, status, words):
    def not_finite(_):
        return web.json_response({"error": {"message": words}}, status=status)

    engine.script = [not_finite, not_finite]
    assert await client.generate(REQUEST, Session("one bad engine"))

    engine.default = not_finite
    with pytest.raises(BadReply, match=NOT_FINITE):
        await client.generate(REQUEST, Session("bad weights"))


async def test_an_error_whose_body_nests_too_deeply_is_waited_out_like_any_other(engine, client):
    engine.script = [lambda _: web.Response(text=TOO_DEEP, status=503)]

    assert await client.generate(REQUEST, Session("s"))


async def test_a_server_that_is_not_there_yet_is_waited_for():
    session = Session("s")
    with PortClaims() as ports:
        port = ports.claim("127.0.0.1", 0, key="port")
        async with GenerateClient(f"http://127.0.0.1:{port}", None, at_once) as client:
            reply = asyncio.create_task(client.generate(REQUEST, session))
            assert "did not answer" in await eventually(lambda: session.last_error)
            async with serving(port):
                assert (await reply)[0].tokens == [1, 2, EOS]


async def test_a_refusal_is_not_tried_again_and_keeps_the_engines_words(engine, client):
    engine.default = 400

    with pytest.raises(RequestRefused, match="400: scripted 400"):
        await client.generate(REQUEST, Session("s"))
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (lambda _: web.Response(text="<html>"), "not vLLM's"),
        (lambda _: web.Response(text=TOO_DEEP), "not vLLM's"),
        (lambda _: web.json_response({"choices": []}), "1 choices and got 0"),
        ({"tokens": []}, "0 tokens"),
        ({"finish": None}, "finish_reason None"),
        ({"finish": "error"}, "finish_reason 'error'"),
        ({"tokens": [1, 2, 3, 4]}, "at most 3"),
        ({"logprobs": None}, "0 logprobs for 3"),
        ({"tokens": [1], "logprobs": {"content": [{"logprob": -9999.0}]}}, "not finite"),
        ({"tokens": [1], "logprobs": {"content": [{"logprob": 0.01}]}}, "positive logprob"),
        ({"tokens": [1], "logprobs": {"content": [{"logprob": -1, "token_id": 0}]}}, "logprob of token 0"),
        ({"tokens": [1], "logprobs": {"content": [{"logprob": -1, "token": "token_id:12"}]}}, "of token_id:12"),
        ({"weight_versions": None}, "weight_versions"),
        ({"weight_versions": versions((0, 1), (2, 3))}, "weight_versions"),
        ({"weight_versions": versions((0, 5), (5, 3))}, "weight_versions"),
    ],
)
async def test_a_reply_that_cannot_be_trained_on_is_refused(engine, client, reply, message):
    engine.default = reply

    with pytest.raises(BadReply, match=message):
        await client.generate(REQUEST, Session("s"))


@pytest.mark.parametrize("entry", [{"token_id": 1}, {"token": "token_id:1"}, {"token": "a word"}, {"logprob": 1e-6}])
async def test_each_form_of_an_honest_logprob_is_taken(engine, client, entry):
    engine.default = {**SHORT, "logprobs": {"content": [{"logprob": -1, **entry}]}}

    assert (await client.generate(REQUEST, Session("s")))[0].tokens == [1]


async def test_an_engine_without_kept_sets_is_refused_before_any_task_is_spent(engine, client):
    engine.default = SHORT

    with pytest.raises(RunError, match="--return-sampling-mask"):
        await await_generation(client, 60, asyncio.timeout, top_k=512)


async def test_only_a_sampled_token_proves_readiness(engine, client):
    engine.script = [404, 503, {"tokens": [], "finish": "abort"}, SHORT]

    await await_generation(client, 60, asyncio.timeout)

    assert len(engine.requests) == 4


async def test_an_engine_without_routes_is_refused_before_any_task_is_spent(engine, client):
    engine.default = {**SHORT, "routed_experts": None}

    with pytest.raises(RunError, match="--enable-return-routed-experts"):
        await await_generation(client, 60, asyncio.timeout)


async def test_readiness_gives_up_with_the_last_answer(engine, client):
    limit = asyncio.timeout(None)
    engine.script = [404, lambda _: limit.reschedule(0) or 404]

    with pytest.raises(EngineError, match=r"no request passed .* scripted 404"):
        await await_generation(client, 60, lambda _: limit)


@pytest.fixture
async def routed():
    """The real router with the default policy, and the two engines behind it."""
    async with AsyncExitStack() as stack:
        engines = [await stack.enter_async_context(serving()) for _ in range(2)]
        ports = stack.enter_context(PortClaims())
        port, metrics_port = (ports.claim("127.0.0.1", 0, key="port") for _ in range(2))
        listed = [EngineAddress(f"engine-{rank}", engine.url) for rank, engine in enumerate(engines)]
        command = router_command(
            VllmRouterConfig(), listed, host="127.0.0.1", port=port, metrics_port=metrics_port, startup_timeout_s=120
        )
        stack.callback(stack.enter_context(subprocess.Popen(command, env=os.environ | ROUTER_ENV)).kill)
        yield f"http://127.0.0.1:{port}", *engines


@pytest.mark.parametrize(("finish_sessions", "backlog"), [(True, {1}), (False, {20})])
async def test_a_slow_engine_is_spared_only_if_the_router_hears_that_sessions_end(routed, finish_sessions, backlog):
    url, slow, _ = routed
    async with GenerateClient(url, LAYOUT, at_once, finish_sessions=finish_sessions) as client:
        with ExitStack() as unfinished:
            for group in range(40):
                with ExitStack() as scope:
                    before = len(slow.requests)
                    await client.generate(REQUEST, scope.enter_context(client.session(f"group-{group}")))
                    if len(slow.requests) > before:
                        unfinished.push(scope.pop_all())
                await eventually(lambda: not client._finishing)

    assert len(slow.requests) in backlog


async def test_an_engine_that_refuses_everything_does_not_draw_every_group(routed):
    url, refusing, serves = routed
    refusing.default = 503
    async with asyncio.timeout(120), GenerateClient(url, LAYOUT, at_once, finish_sessions=True) as client:
        with ExitStack() as sessions:
            for group in range(10):
                await client.generate(REQUEST, sessions.enter_context(client.session(f"group-{group}")))

    assert len(serves.requests) == 10
    assert len(refusing.requests) <= 11


async def test_an_engine_that_ignores_a_start_of_one_shifts_no_row(engine, client):
    engine.script = [{"routed_experts": encode_npy(routes(0, 4))}]

    with pytest.raises(RoutingError, match="token 1 was asked for"):
        await client.generate(Request([3, 4], 8, 1.0, routes_from=1), Session("s"))


async def test_an_engine_without_the_token_endpoint_is_refused_at_once_in_its_own_words(engine, client):
    engine.default = 403

    with pytest.raises(RunError, match=r"scripted 403.*vLLM 0\.35"):
        await await_generation(client, 60, asyncio.timeout)
