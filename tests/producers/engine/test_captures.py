"""Requests that real vLLM answered are sent again, and the replies must have the same keys and types."""

import asyncio
import base64
import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.producers.engine.client import ENDLESS, GENERATE, events, request_body

CAPTURES = Path(__file__).parents[2] / "data" / "vllm-captures"
NEED_NO_SETTING_UP = [
    *(f"generate_{name}" for name in ("ok", "n2", "prompt_start", "cache_salt", "stream")),
    *(f"error_400_{name}" for name in ("empty", "out_of_vocab", "pause_mode", "prompt_start", "temperature")),
    *(f"admin_{name}" for name in ("health", "version", "load", "v1_models", "get_world_size", "weight_info")),
    *(f"admin_{name}" for name in ("pause_abort", "pause_keep", "pause_wait", "is_paused", "resume")),
    *(f"admin_{name}" for name in ("abort_requests", "reset_prefix_cache", "init_weight_transfer_engine_unconfigured")),
    "error_404_model",
]


def capture(name):
    return json.loads((CAPTURES / f"{name}.json").read_text())


def shape(value, key=None):
    """Keys and types at every depth. A list has the distinct shapes of its items."""
    if isinstance(value, dict):
        # A model's permissions are constants that vLLM keeps for OpenAI's old clients.
        return {key: shape(each, key) for key, each in value.items() if key != "permission"}
    if isinstance(value, list):
        shapes = [shape(each) for each in value]
        return [each for index, each in enumerate(shapes) if each not in shapes[:index]]
    if key == "routed_experts" and value:
        routes = np.load(io.BytesIO(base64.b64decode(value)))
        return routes.dtype, routes.shape[1:], routes.any(axis=(0, 2)).tolist()
    return value if key in ("finish_reason", "code", "status", "object", "output_mode") else type(value)


def parsed(text, content_type):
    return events(text) if content_type.startswith("text/event-stream") else text and json.loads(text)


def assert_like(name, response):
    real = capture(name)["response"]
    content_type = real["headers"].get("content-type", "")
    body = parsed(real["body"], content_type) if isinstance(real["body"], str) else real["body"]
    assert (response.status_code, response.headers.get("content-type", "")) == (real["status"], content_type)
    assert shape(parsed(response.text, content_type)) == shape(body)


async def send(engine, name, **changes):
    request = capture(name)["request"]
    body = request["body"] and request["body"] | changes
    return await engine.http.request(request["method"], request["path"], json=body, headers=engine.authorization)


@pytest.mark.parametrize("name", NEED_NO_SETTING_UP)
async def test_a_reply_has_the_shape_of_vllms(engine, name):
    sampling = (capture(name)["request"]["body"] or {}).get("sampling_params")
    changes = {"sampling_params": sampling | {"ignore_eos": True}} if sampling else {}

    assert_like(name, await send(engine, name, **changes))


async def test_a_stopped_reply_has_the_shape_of_vllms(engine):
    body = request_body(temperature=0, stop_token_ids=(await engine.choice(temperature=0))["token_ids"][2:3])

    assert_like("generate_stop", await engine.http.post(GENERATE, json=body))


async def test_aborted_replies_have_the_shape_of_vllms(engine):
    running = asyncio.create_task(engine.http.post(GENERATE, json=request_body(max_tokens=ENDLESS)))
    await engine.until(running=1)
    await engine.admin("/pause?mode=keep")
    queued = asyncio.create_task(send(engine, "generate_aborted_before_forward"))
    await engine.until(waiting=1)

    await engine.admin("/abort_requests", {})

    assert_like("generate_aborted", await running)
    assert_like("generate_aborted_before_forward", await queued)


async def test_an_updates_replies_have_the_shape_of_vllms(engine, b):
    await engine.admin("/pause?mode=keep")

    reload = await send(engine, "admin_collective_rpc_reload_weights", kwargs={"weights_path": str(b.path)})
    label = await send(engine, "admin_update_weight_version")

    assert_like("admin_collective_rpc_reload_weights", reload)
    assert_like("admin_update_weight_version", label)
