import base64
import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from schemas import routed_experts
from schemas.errors import RoutingError
from schemas.routed_experts import MoeLayout, decode_npy, decode_response, encode_npy, filler_routes

ROOT = Path(__file__).parents[2]
CASES = json.loads((ROOT / "tests/data/route-cases.json").read_text())["cases"]
LAYOUT = MoeLayout(num_layers=4, moe_layers=(1, 3), num_experts=8, top_k=2)


def random_routes(rows, layout, seed=0):
    scores = np.random.default_rng(seed).random((rows, len(layout.moe_layers), layout.num_experts))
    return scores.argsort()[..., : layout.top_k].astype(layout.dtype)


def over_all_layers(routes, layout):
    wide = np.zeros((len(routes), layout.num_layers, layout.top_k), routes.dtype)
    wide[:, layout.moe_layers] = routes
    return wide


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()


def raw(array, **keys):
    data = base64.b64encode(array.tobytes()).decode()
    return {"data": data, "shape": list(array.shape), "dtype": array.dtype.name, **keys}


def split(array):
    return raw(array.astype(np.int16), encoding="base64")


def reply(payload, completion_len, **keys):
    return {"choices": [{"token_ids": [9] * completion_len, "routed_experts": payload}], **keys}


def decode(routes, layout=LAYOUT, start=0):
    """`routes` as stock vLLM sends them with a one-token completion."""
    return decode_response(reply(npy(routes), 1), layout=layout, prompt_len=start + len(routes), start=start)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['name']}-{case['layout']['num_experts']}")
def test_each_listed_reply_gives_its_rows_or_is_refused(case):
    layout = MoeLayout(**case["layout"])
    arguments = {"layout": layout} | {key: case[key] for key in ("prompt_len", "start", "choice")}
    if case["rows"] is None:
        with pytest.raises(RoutingError):
            decode_response(case["body"], **arguments)
    else:
        rows = decode_response(case["body"], **arguments)
        assert rows.tolist() == case["rows"]
        assert rows.dtype == layout.dtype
        assert rows.flags.c_contiguous
        assert rows.flags.writeable


@pytest.mark.parametrize("seed", range(40))
def test_all_forms_of_the_same_routes_decode_alike(seed):
    rng = np.random.default_rng(seed)
    moe_layers = tuple(sorted(rng.choice(6, rng.integers(1, 7), replace=False).tolist()))
    layout = MoeLayout(6, moe_layers, int(rng.choice([8, 256, 257, 512])), int(rng.integers(1, 9)))
    prompt_len, completion_len = rng.integers(1, 6, size=2).tolist()
    start = int(rng.integers(prompt_len + 1))
    routes = random_routes(prompt_len + completion_len, layout, seed)
    sent = routes if seed % 2 else routes[:-1]
    wide = over_all_layers(sent, layout)

    for body in [
        reply(npy(wide[start:]), completion_len),
        reply(npy(np.asfortranarray(sent[start:])), completion_len),
        reply(raw(wide[start:], start=start), completion_len),
        reply(split(sent[prompt_len:]), completion_len, prompt_routed_experts=split(sent[None, :prompt_len])),
    ]:
        rows = decode_response(body, layout=layout, prompt_len=prompt_len, start=start)
        np.testing.assert_array_equal(rows, routes[start:-1], strict=True)
        assert rows.flags.c_contiguous


@pytest.mark.parametrize("seed", range(20))
def test_one_bad_id_anywhere_is_named_by_token_and_layer(seed):
    rng = np.random.default_rng(seed)
    layout = MoeLayout(30, tuple(range(2, 30)), 64, 8)
    routes = filler_routes(1500, layout)  # More than the check takes at a time.
    row, slot = int(rng.integers(1500)), int(rng.integers(28))
    one, other = rng.choice(8, 2, replace=False)
    routes[row, slot, one] = routes[row, slot, other] if seed % 2 else 64

    with pytest.raises(RoutingError, match=f"token {row + 3}, layer {slot + 2} "):
        decode(routes, layout, start=3)


def test_rows_that_the_engine_left_at_zero_are_refused():
    routes = random_routes(8, LAYOUT)
    routes[4:] = 0

    with pytest.raises(RoutingError, match="token 4, layer 1 "):
        decode(routes)
    with pytest.raises(RoutingError, match="token 0, layer 1 "):
        decode(np.zeros_like(routes))


def test_zero_is_a_real_expert():
    assert decode(np.array([[[0, 0], [0, 5], [0, 0], [5, 0]]], np.uint8)).tolist() == [[[0, 5], [5, 0]]]
    assert decode(np.zeros((1, 1, 1), np.uint8), MoeLayout(1, (0,), 8, 1)).tolist() == [[[0]]]


def test_the_model_sets_the_width_of_an_id():
    small, large = MoeLayout(1, (0,), 256, 2), MoeLayout(1, (0,), 512, 2)

    for layout, ids, sent_as in [
        (large, [3, 200], np.uint8),
        (large, [0, 255, 256, 511], np.uint16),
        (small, [0, 255], np.int16),
    ]:
        rows = decode(np.array(ids, sent_as).reshape(-1, 1, 2), layout)
        assert rows.ravel().tolist() == ids
        assert rows.dtype == (np.uint16 if layout is large else np.uint8)


@pytest.mark.parametrize(("experts", "bad"), [(512, 512), (512, -1), (512, 65536 + 3), (256, 256), (256, -1)])
def test_an_id_out_of_range_never_wraps_into_it(experts, bad):
    with pytest.raises(RoutingError, match=rf"token 0, layer 0 has \[1, {bad}\]"):
        decode(np.array([[[1, bad]]], np.int32), MoeLayout(1, (0,), experts, 2))


def test_the_layer_axis_counts_all_layers_or_moe_layers_and_nothing_else():
    wide = np.array([[[0, 1], [2, 3], [4, 5], [6, 7]]], np.uint8)

    assert decode(wide).tolist() == [[[2, 3], [6, 7]]]
    assert decode(wide[:, :2]).tolist() == [[[0, 1], [2, 3]]]
    with pytest.raises(RoutingError, match="cover 3 layers"):
        decode(wide[:, :3])


def test_a_one_token_completion_needs_no_part_of_its_own_and_a_longer_one_does():
    prompt = random_routes(5, LAYOUT)

    rows = decode_response(reply(None, 1, prompt_routed_experts=split(prompt)), layout=LAYOUT, prompt_len=5)

    np.testing.assert_array_equal(rows, prompt)
    with pytest.raises(RoutingError, match="no routed experts"):
        decode_response(reply(None, 2, prompt_routed_experts=split(prompt)), layout=LAYOUT, prompt_len=5)


def test_refused_forms_are_named():
    routes = random_routes(2, LAYOUT)
    base85 = {"data": base64.b85encode(routes.tobytes()).decode(), "shape": [2, 2, 2]}

    for payload, name in [(routes.tolist(), "nested lists"), (base85, "base85"), (base85 | {"start": 0}, "base85")]:
        with pytest.raises(RoutingError, match=name):
            decode_response(reply(payload, 1), layout=LAYOUT, prompt_len=2)


@pytest.mark.parametrize("key", ["data", "shape", "start", "dtype", "encoding"])
@pytest.mark.parametrize("junk", [None, 1.5, -1, "é", [], {}, [2, 2, "2"], [-2, -2, 2], [0, 2**70, 2], "object"])
def test_a_malformed_field_is_a_routing_error(key, junk):
    payload = raw(random_routes(2, LAYOUT), start=0) | {key: junk}

    with pytest.raises(RoutingError):
        decode_response(reply(payload, 1), layout=LAYOUT, prompt_len=2)


@pytest.mark.parametrize("body", [{}, {"choices": []}, {"choices": [None]}, {"choices": [{"token_ids": None}]}])
def test_a_reply_without_the_choice_is_a_routing_error(body):
    with pytest.raises(RoutingError, match="no choice 0"):
        decode_response(body, layout=LAYOUT, prompt_len=2)


def test_a_shape_over_the_limit_is_refused_before_anything_is_allocated():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (2**29, 2, 2)})
    claims = [base64.b64encode(header.getvalue()).decode(), {"data": "A" * 2**22, "shape": [2**29, 2, 2], "start": 0}]

    tracemalloc.start()
    try:
        for payload in claims:
            with pytest.raises(RoutingError, match="over the limit"):
                decode_response(reply(payload, 1), layout=LAYOUT, prompt_len=2**29)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_a_string_over_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(routed_experts, "MAX_ROUTE_BYTES", 1000)

    with pytest.raises(RoutingError, match="characters are over the limit"):
        decode_npy(npy(random_routes(300, LAYOUT)))


@pytest.mark.parametrize("rows", [0, 1, 1000])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int64])
def test_npy_strings_are_those_of_numpy(rows, dtype):
    routes = random_routes(rows, LAYOUT).astype(dtype)[:, ::-1]

    assert encode_npy(routes) == npy(routes)
    np.testing.assert_array_equal(decode_npy(npy(routes)), routes, strict=True)


@pytest.mark.parametrize("array", [np.empty((1, 2, 2), object), np.ones((1, 2, 2), ">u2"), np.ones((2, 2), np.uint8)])
def test_npy_files_of_anything_but_ids_are_refused(array):
    with pytest.raises(RoutingError):
        decode_npy(npy(array))


@pytest.mark.parametrize(
    "fields",
    [(4, (), 8, 2), (4, (3, 1), 8, 2), (4, (4,), 8, 2), (4, (1,), 2, 3), (4, (1,), 2**17, 2), (4, (1,), 2**16, 257)],
)
def test_an_impossible_layout_is_refused(fields):
    with pytest.raises(RoutingError):
        MoeLayout(*fields)


@pytest.mark.parametrize(
    ("experts", "top_k", "shards"), [(16, 2, 4), (128, 8, 32), (160, 6, 8), (384, 8, 64), (60, 4, 4), (7, 7, 1)]
)
def test_any_number_of_filler_rows_loads_experts_and_their_shards_evenly(experts, top_k, shards):
    layout = MoeLayout(3, (0, 2), experts, top_k)
    for rows in range(2 * experts):
        filler = filler_routes(rows, layout)

        np.testing.assert_array_equal(decode(filler, layout), filler, strict=True)
        for layer in filler.swapaxes(0, 1):
            load = np.bincount(layer.ravel(), minlength=experts)
            assert np.ptp(load) <= 1
            assert np.ptp(load.reshape(shards, -1).sum(axis=1)) <= 1


def test_filler_rows_are_the_callers_to_overwrite():
    expected = filler_routes(4, LAYOUT).tolist()

    filler_routes(4, LAYOUT)[:] = 0

    assert filler_routes(4, LAYOUT).tolist() == expected


def test_the_codec_needs_only_numpy_and_pybase64():
    script = (
        "import sys, numpy, pybase64; before = set(sys.modules); import schemas.routed_experts; "
        "print({name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )

    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)

    assert loaded.stdout.strip() == "{'schemas'}"
