"""A prefill and a decode engine on loopback. The test passes `kv_transfer_params` between them as the router does."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
import numpy as np
import pytest
import uvicorn

from producers.engine.app import build_app
from producers.engine.server import load_service
from producers.vllm.middleware import EngineMiddleware
from schemas.config.loading import load_config
from schemas.config.run import demo_config_path
from schemas.routed_experts import decode_response
from tests.producers.checkpoints import LAYOUT, save_checkpoint
from tests.producers.engine.client import GENERATE, PROMPT, Engine, Server, events, joined, request_body


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [save_checkpoint(tmp_path_factory.mktemp("weights"), seed) for seed in (0, 1)]


@asynccontextmanager
async def serving(checkpoint, role):
    service = load_service(load_config(demo_config_path(), [f"model.name={checkpoint.path}"]), "secret", role)
    app = EngineMiddleware(build_app(service), credential="secret", gated=False)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    decoding, listening = asyncio.create_task(service.scheduler.run()), asyncio.create_task(server.serve([listener]))
    try:
        async with (
            service.transfer,
            httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, verify=False) as http,
        ):
            yield Engine(Server(url, "secret", service.model_name, tolerance=2e-4), http)
    finally:
        server.should_exit = True
        decoding.cancel()
        await listening


@pytest.fixture
async def pair(checkpoints):
    async with AsyncExitStack() as stack:
        yield [await stack.enter_async_context(serving(checkpoints[0], role)) for role in ("prefill", "decode")]


async def decode_leg(prefill, body):
    sampling = body["sampling_params"] | {"max_tokens": 1, "min_tokens": 1}
    leg = body | {"sampling_params": sampling, "kv_transfer_params": {"do_remote_decode": True}}
    return body | {"kv_transfer_params": (await prefill.post(GENERATE, leg))["kv_transfer_params"]}


def assert_same_choices(reply, expected, start=0):
    assert [each["token_ids"] for each in reply["choices"]] == [each["token_ids"] for each in expected["choices"]]
    for choice in range(len(expected["choices"])):
        where = {"layout": LAYOUT, "prompt_len": len(PROMPT), "start": start, "choice": choice}
        np.testing.assert_array_equal(decode_response(reply, **where), decode_response(expected, **where))


async def test_tokens_and_routes_equal_one_engines_and_decode_does_not_compute_the_prompt(pair):
    prefill, decode = pair
    for start, max_tokens in [(0, 8), (0, 1), (4, 8), (len(PROMPT), 8), (len(PROMPT), 1)]:
        body = request_body(n=2, seed=0, max_tokens=max_tokens, routed_experts_prompt_start=start)

        reply = await decode.post(GENERATE, await decode_leg(prefill, body))

        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT)
        assert_same_choices(reply, await decode.post(GENERATE, body), start)


async def test_a_streamed_reply_gets_the_prompts_routes_too(pair):
    prefill, decode = pair
    body = request_body(seed=0)

    response = await decode.http.post(GENERATE, json=await decode_leg(prefill, body) | {"stream": True})

    assert_same_choices({"choices": [joined(events(response.text))]}, await decode.post(GENERATE, body))


@pytest.mark.parametrize("updated", ["prefill", "decode"])
async def test_an_update_between_the_legs_makes_decode_compute_the_prompt_and_its_routes(pair, checkpoints, updated):
    prefill, decode = pair
    body = request_body(seed=0, routed_experts_prompt_start=2)
    leg = await decode_leg(prefill, body)
    await (prefill if updated == "prefill" else decode).update(checkpoints[1])

    reply = await decode.post(GENERATE, leg)

    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert_same_choices(reply, await decode.post(GENERATE, body), start=2)


async def test_a_leg_for_another_prompt_or_the_other_role_is_refused(pair):
    prefill, decode = pair
    leg = await decode_leg(prefill, request_body())

    assert (await decode.http.post(GENERATE, json=leg | {"token_ids": PROMPT[::-1]})).status_code == 400
    assert (await prefill.http.post(GENERATE, json=leg)).status_code == 400
