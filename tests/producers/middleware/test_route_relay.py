"""A prefill and a decode engine, behind the real router or with the test passing `kv_transfer_params` as it does."""

import asyncio
import os
import subprocess
from contextlib import AsyncExitStack

import httpx
import numpy as np
import pytest
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse

from consumers.engine_admin.client import AdminClient
from producers.middleware.guard import EngineMiddleware
from router.generate import GenerateClient, Session
from router.generate_wire import Request
from router.readiness import await_generation
from router.vllm_router import ROUTER_ENV, router_command
from schemas.config.routers import VllmRouterConfig
from schemas.engine_names import NAME_HEADER
from schemas.errors import RoutingError
from schemas.routed_experts import decode_response, encode_npy
from schemas.runtime.live import EngineAddress
from schemas.runtime.ports import PortClaims
from tests.producers.checkpoints import LAYOUT, save_checkpoint
from tests.producers.engine.client import GENERATE, PROMPT, events, joined, request_body
from tests.producers.middleware.serving import serving
from tests.producers.rollouts.scripted_engine import at_once, routes


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return [save_checkpoint(tmp_path_factory.mktemp("weights"), seed) for seed in (0, 1)]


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


@pytest.mark.parametrize("length", [1, 3])
async def test_a_stop_string_may_begin_or_end_in_the_first_token(pair, length):
    prefill, decode = pair
    tokens = (await decode.choice(seed=0))["token_ids"][:length]
    body = request_body(seed=0, stop=[" ".join(f"w{token}" for token in tokens)])

    reply = await decode.post(GENERATE, await decode_leg(prefill, body))

    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == len(PROMPT)
    assert reply["choices"][0]["token_ids"] == tokens
    assert_same_choices(reply, await decode.post(GENERATE, body))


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


@pytest.fixture
async def routed(pair):
    """The worker's own client, on a stock router in front of `pair`."""
    engines = [
        EngineAddress(role, each.server.url, role) for role, each in zip(("prefill", "decode"), pair, strict=True)
    ]
    with PortClaims() as claims:
        ports = {key: claims.claim("127.0.0.1", 0, key=key) for key in ("port", "metrics_port")}
        command = router_command(VllmRouterConfig(), engines, host="127.0.0.1", startup_timeout_s=120, **ports)
        with subprocess.Popen(command, env=os.environ | ROUTER_ENV, stdout=subprocess.DEVNULL) as router:
            try:
                async with GenerateClient(f"http://127.0.0.1:{ports['port']}", LAYOUT, at_once) as client:
                    await await_generation(client, 120, asyncio.timeout)
                    yield client
            finally:
                router.kill()


async def test_behind_the_real_router_each_turn_equals_one_engines_and_decode_computes_no_prompt(
    routed, pair, checkpoints
):
    _, decode = pair
    prompt, start = PROMPT, 0
    async with serving(checkpoints[0], "both") as single, GenerateClient(single.server.url, LAYOUT, at_once) as alone:
        for max_tokens in 1, 8, 1, 5:
            request = Request(prompt, max_tokens, temperature=0, routes_from=start)

            [split], [whole] = [await client.generate(request, Session("turns")) for client in (routed, alone)]

            assert split.tokens == whole.tokens
            assert len(split.routes) == len(prompt) + len(split.tokens) - 1 - start
            np.testing.assert_array_equal(split.routes, whole.routes)
            prompt, start = [*prompt, *split.tokens, 7, 8, 9], len(prompt) + len(split.tokens) - 1
    assert await decode.gauge("external_prefix_cache_hits_total") == await decode.gauge("prompt_tokens_total") > 0


async def test_behind_the_real_router_a_reply_has_the_names_that_the_admin_gave_decode_and_prefill(routed, pair):
    async def engines():
        (completion,) = await routed.generate(Request(PROMPT, 2, temperature=0), Session("names"))
        return completion.engines

    assert await engines() == ()
    for name, engine in zip(("prefill-0", "decode-1"), pair, strict=True):
        async with AdminClient(EngineAddress(name, engine.server.url), "secret", 60) as admin:
            await admin.status()
        await engine.http.get("/health", headers={NAME_HEADER: "without-the-credential"})

    assert await engines() == ("decode-1", "prefill-0")


async def through_a_decoder_that_sends(rows, transfer):
    """The routes of a prompt of 4 and a completion of 3, from a decode engine that ignores where it is told to start."""

    async def app(scope, receive, send):
        await HttpRequest(scope, receive).body()
        choice = {"index": 0, "token_ids": [5, 6, 7], "routed_experts": encode_npy(rows)}
        await JSONResponse({"choices": [choice]})(scope, receive, send)

    transport = httpx.ASGITransport(EngineMiddleware(app, credential="secret", gated=False))
    async with httpx.AsyncClient(transport=transport, base_url="http://decode") as http:
        body = request_body([1, 2, 3, 4]) | {"kv_transfer_params": {"do_remote_prefill": True, **transfer}}
        return decode_response((await http.post(GENERATE, json=body)).json(), layout=LAYOUT, prompt_len=4)


@pytest.mark.parametrize(
    "junk", [np.zeros((4, 3, 2), np.uint8), routes(0, 4, step=1, layout=LAYOUT)], ids=["zeros", "plausible"]
)
async def test_decodes_rows_for_a_prompt_that_it_never_ran_are_never_used(junk):
    real = routes(0, 6, layout=LAYOUT)
    from_decode = np.concatenate([junk, real[4:]])

    joined = await through_a_decoder_that_sends(from_decode, {"prompt_routed_experts": encode_npy(real[:4])})

    np.testing.assert_array_equal(joined, real)
    for transfer in [{}, *({"prompt_routed_experts": encode_npy(real[:rows])} for rows in (0, 2, 3))]:
        with pytest.raises(RoutingError, match="no routed experts"):
            await through_a_decoder_that_sends(from_decode, transfer)
