"""What rollbus needs of any engine, checked over HTTP alone against plain transformers."""

import asyncio
import base64
import http.client
import io
import json
import re

import numpy as np
import pytest

from schemas.routed_experts import decode_response
from tests.producers.checkpoints import EOS, LAYOUT, MAX_LENGTH, SPECIAL, VOCAB
from tests.producers.engine.client import ENDLESS, GENERATE, PROMPT, events, joined, request_body

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "w10 w20"}]
CHAT_PROMPT = [10, 20, 1]
LONG_PROMPT = list(range(100, 200))
"""It fills three of vLLM's cache blocks. Only full blocks enter the prefix cache."""


def logprobs_of(choice):
    entries = choice["logprobs"]["content"]
    assert [entry["token_id"] for entry in entries] == choice["token_ids"]
    return np.array([entry["logprob"] for entry in entries])


def assert_close(engine, found, expected):
    errors = np.abs(np.asarray(found) - np.asarray(expected))
    assert (errors > engine.server.tolerance).sum() <= np.ceil(engine.server.outliers * errors.size), errors


def assert_sampled_from(engine, checkpoint, choice, prompt=PROMPT, *, temperature=1, start=0, span=None):
    """The logprobs of the tokens in `span`, and the routes that led to them, are those of `checkpoint`."""
    tokens = choice["token_ids"]
    first, end = (span["start"], span["end"]) if span else (0, len(tokens))
    logits, router_logits = checkpoint.forward(prompt + tokens[:-1])
    expected = (logits[len(prompt) - 1 :] / temperature).log_softmax(-1)[range(len(tokens)), tokens]
    assert_close(engine, logprobs_of(choice)[first:end], expected[first:end])

    routes = decode_response({"choices": [choice]}, layout=LAYOUT, prompt_len=len(prompt), start=start)
    scores = router_logits[start:].numpy()
    # By score and not by id, so that a tie may fall either way.
    taken, best = np.sort(np.take_along_axis(scores, routes, -1)), np.sort(scores)[..., -LAYOUT.top_k :]
    rows = slice(first and len(prompt) - 1 + first - start, len(prompt) - 1 + end - start)
    assert_close(engine, taken[rows], best[rows])


def whole(label, length):
    return [{"version": label, "start": 0, "end": length}]


@pytest.mark.parametrize("temperature", [1, 0.6])
async def test_each_of_n_choices_has_its_own_logprobs_routes_and_version(engine, a, temperature):
    reply = await engine.generate(n=4, seed=1, temperature=temperature)

    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert len({tuple(choice["token_ids"]) for choice in reply["choices"]}) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (len(PROMPT), 32)
    for choice in reply["choices"]:
        assert (choice["finish_reason"], choice["weight_versions"]) == ("length", whole(engine.label, 8))
        assert_sampled_from(engine, a, choice, temperature=temperature)


async def test_requests_of_different_lengths_at_once_do_not_disturb_each_other(engine, a):
    prompts = [np.random.default_rng(size).integers(VOCAB, size=size).tolist() for size in (1, 2, 7, 33, 300)]

    choices = await asyncio.gather(
        *(engine.choice(each, seed=0, max_tokens=3 * i + 1) for i, each in enumerate(prompts))
    )

    for prompt, choice in zip(prompts, choices, strict=True):
        assert_sampled_from(engine, a, choice, prompt)


async def test_a_prompt_seen_before_still_gets_all_its_routes(engine, a):
    prompt = LONG_PROMPT
    await engine.choice(prompt)

    reply = await engine.generate(prompt, seed=0)

    assert_sampled_from(engine, a, reply["choices"][0], prompt)
    if (await engine.http.get("/version")).json()["version"][0].isdigit():  # The embedded engine caches no prefix.
        async with asyncio.timeout(60):
            while await engine.gauge("prefix_cache_hits_total") < 96:
                await asyncio.sleep(0.05)


async def test_routes_are_a_npy_file_over_all_layers_with_zeros_in_the_dense_one(engine):
    routes = np.load(io.BytesIO(base64.b64decode((await engine.choice())["routed_experts"])))

    assert (routes.dtype, routes.shape) == (np.uint8, (len(PROMPT) + 7, 4, 2))
    assert routes.any(axis=(0, 2)).tolist() == [True, False, True, True]


@pytest.mark.parametrize(("start", "max_tokens"), [(4, 8), (len(PROMPT), 8), (len(PROMPT), 1)])
async def test_routes_begin_at_the_row_asked_for(engine, a, start, max_tokens):
    choice = await engine.choice(seed=0, routed_experts_prompt_start=start, max_tokens=max_tokens)

    assert_sampled_from(engine, a, choice, start=start)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.5, "top_k": 3}], ids=["plain", "truncated"])
async def test_prompt_logprobs_are_the_models_own_whatever_the_sampling_the_batch_and_the_cache(engine, a, sampling):
    prompts = [np.random.default_rng(size).integers(VOCAB, size=size).tolist() for size in (2, 7, 33, 700)]
    await engine.choice(LONG_PROMPT)
    prompts.append(LONG_PROMPT)

    unscored, *replies = await asyncio.gather(
        engine.generate(), *(engine.generate(each, prompt_logprobs=0, max_tokens=2, **sampling) for each in prompts)
    )

    assert unscored["prompt_logprobs"] is None
    for prompt, reply in zip(prompts, replies, strict=True):
        first, *tables = reply["prompt_logprobs"]
        assert first is None
        assert [list(table) for table in tables] == [[str(token)] for token in prompt[1:]]
        expected = a.forward(prompt)[0].log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert_close(engine, [entry["logprob"] for table in tables for entry in table.values()], expected)
        if not sampling:
            assert_sampled_from(engine, a, reply["choices"][0], prompt)


async def test_prompt_logprobs_add_the_likeliest_tokens_with_their_ranks_and_text(engine):
    tables = (await engine.generate(prompt_logprobs=2))["prompt_logprobs"][1:]
    bare = (await engine.generate(prompt_logprobs=0, detokenize=False))["prompt_logprobs"][1:]

    for token, table in zip(PROMPT[1:], tables, strict=True):
        assert table[str(token)].keys() == {"logprob", "rank", "decoded_token"}
        assert table[str(token)]["decoded_token"].strip() == f"w{token}"
        ranked = sorted(table.values(), key=lambda entry: entry["rank"])
        assert [entry["rank"] for entry in ranked[:2]] == [1, 2]
        assert len(ranked) == 2 + (table[str(token)]["rank"] > 2)
        assert ranked[0]["logprob"] >= ranked[1]["logprob"] >= ranked[-1]["logprob"]
    assert [entry["decoded_token"] for table in bare for entry in table.values()] == [None] * (len(PROMPT) - 1)


async def test_detokenize_keeps_special_tokens_and_takes_more_than_the_models_length(engine):
    reply = await engine.post("/detokenize", {"tokens": [10, EOS, SPECIAL] * MAX_LENGTH})

    assert reply["prompt"].split() == ["w10", "<eos>", f"w{SPECIAL}"] * MAX_LENGTH


async def test_a_seed_repeats_its_tokens_and_no_seed_does_not(engine):
    seeded, again, free, other = [(await engine.choice(seed=seed))["token_ids"] for seed in (7, 7, None, None)]

    assert seeded == again
    assert free != other


async def test_greedy_tokens_and_top_logprobs_are_the_models_likeliest(engine, a):
    choice = await engine.choice(temperature=0, logprobs=3)

    logits, _ = a.forward(PROMPT + choice["token_ids"][:-1])
    expected = logits[len(PROMPT) - 1 :].log_softmax(-1).topk(3).values
    tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in choice["logprobs"]["content"]]
    assert_close(engine, tops, expected)
    assert_sampled_from(engine, a, choice)


async def test_a_stop_token_ends_the_choice_and_is_part_of_it(engine):
    tokens = (await engine.choice(seed=3))["token_ids"]

    choice = await engine.choice(seed=3, stop_token_ids=[tokens[4]])

    assert choice["token_ids"] == tokens[: tokens.index(tokens[4]) + 1]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", tokens[4])


async def test_a_stop_string_across_tokens_ends_its_own_choice_with_the_token_that_completes_it(engine, a):
    free = [each["token_ids"] for each in (await engine.generate(n=2, seed=3))["choices"]]
    stop = f"{free[0][2]} w{free[0][3]} w"  # It begins inside the third token, and ends inside the fifth.

    stopped, other = (await engine.generate(n=2, seed=3, stop=["never", stop]))["choices"]

    assert (stopped["token_ids"], stopped["finish_reason"], stopped["stop_reason"]) == (free[0][:5], "stop", stop)
    assert stopped["weight_versions"] == whole(engine.label, 5)
    assert_sampled_from(engine, a, stopped)
    assert (other["token_ids"], other["finish_reason"]) == (free[1], "length")


@pytest.mark.parametrize(
    ("settings", "length", "reason"),
    [
        ({"stop": "w"}, 1, "stop"),
        ({"stop": [" w"], "max_tokens": 1}, 1, "stop"),
        ({"stop": ["w"], "min_tokens": 1, "max_tokens": 1}, 1, "length"),
        ({"stop": ["w"], "min_tokens": 3}, 4, "stop"),
        ({"stop": [f"w{PROMPT[-1]} w"]}, 8, "length"),
    ],
    ids=["one string", "at the last token", "as a prefill leg", "after min_tokens", "begun in the prompt"],
)
async def test_where_a_stop_string_counts(engine, a, settings, length, reason):
    choice = await engine.choice(seed=3, **settings)

    assert (len(choice["token_ids"]), choice["finish_reason"]) == (length, reason)
    assert_sampled_from(engine, a, choice)


async def test_four_stop_strings_are_taken_and_a_fifth_is_taken_or_refused(engine):
    """vLLM 0.32 takes it. 0.35 and the embedded engine answer 400."""
    assert (await engine.choice(stop=list("abcw")))["stop_reason"] == "w"

    response = await engine.http.post(GENERATE, json=request_body(stop=list("abcdw")))

    assert response.status_code == 400 or response.json()["choices"][0]["stop_reason"] == "w"


async def test_a_special_token_is_a_stop_string_only_if_special_tokens_are_not_skipped(engine):
    settings = {"n": 32, "seed": 0, "temperature": 2, "max_tokens": 64, "stop": [f"w{SPECIAL}"]}

    skipping, showing = [
        (await engine.generate(skip_special_tokens=flag, **settings))["choices"] for flag in (True, False)
    ]

    assert any(SPECIAL in choice["token_ids"][:-1] for choice in skipping)
    assert any(choice["finish_reason"] == "stop" for choice in showing)
    for choice in showing:
        assert SPECIAL not in choice["token_ids"][:-1]
        assert (choice["finish_reason"] == "stop") == (choice["token_ids"][-1] == SPECIAL)


@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (5, 1), (10, 0.7)])
async def test_top_k_and_then_top_p_truncate_and_the_logprobs_are_over_what_is_left(engine, a, top_k, top_p):
    choice = await engine.choice(seed=0, temperature=0.8, top_k=top_k, top_p=top_p, logprobs=20)

    logits = a.forward(PROMPT + choice["token_ids"][:-1])[0][len(PROMPT) - 1 :] / 0.8
    found, expected = [], []
    for row, entry in zip(logits, choice["logprobs"]["content"], strict=True):
        kept = {top["token_id"]: top["logprob"] for top in entry["top_logprobs"] if top["logprob"] > -9999}
        likeliest = row.topk(top_k).values
        size = min(int((likeliest.softmax(-1).cumsum(-1) < top_p).sum()) + 1, top_k)
        # In bfloat16, ties and rounding move the edge of the set.
        assert abs(len(kept) - size) <= (2 if engine.server.outliers else 0)
        assert row[list(kept)].min() >= likeliest[size - 1] - 2 * engine.server.tolerance
        found.append(entry["logprob"])
        expected.append(row[entry["token_id"]] - row[list(kept)].logsumexp(-1))
    assert_close(engine, found, expected)
    assert choice["sampling_mask"] is None  # This engine was not started to return them.


async def test_the_end_of_sequence_token_stops_a_choice_unless_it_is_ignored(engine):
    settings = {"n": 32, "seed": 0, "temperature": 2, "max_tokens": 64}
    ignoring, heeding = [(await engine.generate(ignore_eos=flag, **settings))["choices"] for flag in (True, False)]

    assert any(EOS in choice["token_ids"][:-1] for choice in ignoring)
    assert any(choice["finish_reason"] == "stop" for choice in heeding)
    for choice in heeding:
        assert EOS not in choice["token_ids"][:-1]
        assert (choice["finish_reason"] == "stop") == (choice["token_ids"][-1] == EOS)


async def test_a_stream_adds_up_to_the_plain_reply(engine, a):
    response = await engine.http.post(GENERATE, json=request_body(seed=5) | {"stream": True})

    choice = joined(events(response.text))
    assert choice["token_ids"] == (await engine.choice(seed=5))["token_ids"]
    assert_sampled_from(engine, a, choice)


async def test_weights_a_then_b_then_a_again_reproduce_a(engine, a, b):
    seen = []
    for checkpoint in (a, b, a):
        await engine.update(checkpoint)
        seen.append(choice := await engine.choice(seed=0))
        assert_sampled_from(engine, checkpoint, choice)
        assert choice.pop("weight_versions") == whole(engine.label, 8)
        assert await engine.admin("/weight_info", method="GET") == {"weight_version": engine.label}

    assert seen[0] == seen[2] != seen[1]


async def test_an_update_leaves_no_kv_of_the_old_weights_in_the_prefix_cache(engine, b):
    await engine.choice(LONG_PROMPT)

    await engine.update(b)

    assert_sampled_from(engine, b, await engine.choice(LONG_PROMPT, seed=0), LONG_PROMPT)


async def test_a_request_that_spans_an_update_labels_each_token_with_the_weights_that_sampled_it(engine, a, b):
    old = engine.label
    async with engine.under_way() as result:
        await engine.update(b, mode="keep")
        await engine.choice()  # It shares its steps with the request under way.
        await engine.admin("/abort_requests", {})
        choice = await result()

    before, after = choice["weight_versions"]
    assert (before["version"], after["version"]) == (old, engine.label)
    assert 0 == before["start"] < before["end"] == after["start"] < after["end"] == len(choice["token_ids"])
    assert_sampled_from(engine, a, choice, span=before)
    assert_sampled_from(engine, b, choice, span=after)


async def test_a_keep_pause_holds_a_new_request_until_the_resume(engine, b):
    await engine.admin("/pause?mode=keep")
    request = asyncio.create_task(engine.choice(seed=0))
    await asyncio.wait([request], timeout=0.5)

    await engine.load(b)
    assert not request.done()
    await engine.admin("/resume")

    assert (await request)["weight_versions"] == whole(engine.label, 8)
    assert_sampled_from(engine, b, await request)


async def test_a_wait_pause_returns_once_requests_have_ended_on_the_old_weights(engine, b):
    old = engine.label
    async with engine.under_way(max_tokens=100) as result:
        await engine.update(b, mode="wait")
        choice = await result()

    assert (choice["finish_reason"], choice["weight_versions"]) == ("length", whole(old, 100))


async def test_an_abort_pause_ends_a_request_with_what_it_has(engine, a):
    async with engine.under_way() as result:
        await engine.admin("/pause?mode=abort")
        choice = await result()

    assert choice["finish_reason"] == "abort"
    assert 0 < len(choice["token_ids"]) < ENDLESS
    assert_sampled_from(engine, a, choice)


@pytest.mark.parametrize("mode", ["abort", "wait"])
async def test_the_other_pauses_turn_new_requests_away_or_hold_them(engine, b, mode):
    """vLLM 0.32 holds them. 0.35 and the embedded engine answer 503."""
    await engine.admin(f"/pause?mode={mode}")
    request = asyncio.create_task(engine.http.post(GENERATE, json=request_body()))
    await asyncio.wait([request], timeout=0.5)
    await engine.load(b)
    await engine.admin("/resume")

    response = await request
    assert response.status_code == 503 or response.json()["choices"][0]["weight_versions"] == whole(engine.label, 8)


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
async def test_pause_and_resume_are_safe_to_repeat_and_leave_the_engine_healthy(engine, mode):
    for path, paused in [(f"/pause?mode={mode}", True)] * 2 + [("/resume", False)] * 2:
        await engine.admin(path)
        assert await engine.admin("/is_paused", method="GET") == {"is_paused": paused}
        assert (await engine.http.get("/health")).status_code == 200

    assert (await engine.choice())["finish_reason"] == "length"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_aborts_its_request(engine, stream):
    generated = await engine.gauge("generation_tokens_total")
    body = request_body(max_tokens=ENDLESS) | {"stream": stream}
    request = asyncio.create_task(engine.http.post(GENERATE, json=body))
    await engine.until(running=1)

    request.cancel()
    await engine.until(running=0)

    assert await engine.gauge("generation_tokens_total") - generated < ENDLESS


async def test_the_model_is_listed_under_the_name_that_requests_may_give(engine):
    [card] = (await engine.http.get("/v1/models")).json()["data"]

    assert (card["id"], card["max_model_len"]) == (engine.server.model, MAX_LENGTH)
    assert (await engine.post(GENERATE, request_body() | {"model": card["id"]}))["model"] == card["id"]


async def test_a_chat_is_its_templates_tokens_continued(engine):
    plain = await engine.choice(CHAT_PROMPT, temperature=0, ignore_eos=False)

    reply = await engine.post(CHAT, {"messages": MESSAGES, "temperature": 0, "max_tokens": 8, "logprobs": True})

    [choice] = reply["choices"]
    assert (reply["object"], choice["message"]["role"]) == ("chat.completion", "assistant")
    assert choice["message"]["content"].split() == [f"w{token}" for token in plain["token_ids"]]
    assert reply["usage"]["prompt_tokens"] == len(CHAT_PROMPT)
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    np.testing.assert_allclose(logprobs, logprobs_of(plain), atol=engine.server.tolerance)


async def test_a_streamed_chat_adds_up_to_the_plain_one(engine):
    body = {"messages": MESSAGES, "seed": 0, "max_completion_tokens": 8}
    [plain] = (await engine.post(CHAT, body))["choices"]

    parts = [each["choices"][0] for each in events((await engine.http.post(CHAT, json=body | {"stream": True})).text)]

    assert "".join(part["delta"].get("content", "") for part in parts) == plain["message"]["content"]
    assert parts[-1]["finish_reason"] == plain["finish_reason"] == "length"


BAD_REQUESTS = {
    "no tokens": (GENERATE, request_body([]), 400),
    "an id past the vocabulary": (GENERATE, request_body([1, VOCAB + 1000]), 400),
    "a negative id": (GENERATE, request_body([-1]), 400),
    "text for ids": (GENERATE, request_body("hello"), 400),
    "a prompt past the model's length": (GENERATE, request_body([1] * (MAX_LENGTH + 1)), 400),
    "no sampling_params": (GENERATE, {"token_ids": PROMPT}, 400),
    "a negative temperature": (GENERATE, request_body(temperature=-1), 400),
    "top_p of zero": (GENERATE, request_body(top_p=0), 400),
    "an empty stop string": (GENERATE, request_body(stop=[""]), 400),
    "a negative top_k": (GENERATE, request_body(top_k=-2), 400),
    "no choices": (GENERATE, request_body(n=0), 400),
    "max_tokens of zero": (GENERATE, request_body(max_tokens=0), 400),
    "too many logprobs": (GENERATE, request_body(logprobs=21), 400),
    "too many prompt logprobs": (GENERATE, request_body(prompt_logprobs=21), 400),
    "a scored prompt with no room for a token": (GENERATE, request_body([1] * MAX_LENGTH, prompt_logprobs=0), 400),
    "routes from past the prompt": (GENERATE, request_body(routed_experts_prompt_start=len(PROMPT) + 1), 400),
    "a slash in the salt": (GENERATE, request_body() | {"cache_salt": "a/b"}, 400),
    "another model": (GENERATE, request_body() | {"model": "other"}, 404),
    "broken JSON": (GENERATE, '{"token_ids": [1', 400),
    "a chat with no messages": (CHAT, {}, 400),
    "a chat with another model": (CHAT, {"messages": MESSAGES, "model": "other"}, 404),
    "an unknown pause": ("/pause?mode=nap", {}, 400),
    "a number for a label": ("/update_weight_version", {"new_version": 7}, 400),
}


@pytest.mark.parametrize(("path", "body", "status"), BAD_REQUESTS.values(), ids=BAD_REQUESTS)
async def test_a_bad_request_is_refused_with_a_reason_and_harms_nothing(engine, path, body, status):
    headers = {"Content-Type": "application/json", **engine.authorization}

    response = await engine.http.post(
        path, content=body if isinstance(body, str) else json.dumps(body), headers=headers
    )

    assert response.status_code == response.json()["error"]["code"] == status
    assert response.json()["error"]["message"]
    assert (await engine.choice(max_tokens=1))["weight_versions"] == whole(engine.label, 1)


@pytest.mark.parametrize("server", ["embedded"], indirect=True)
async def test_a_huge_request_is_refused_before_it_takes_much_memory(engine):
    lists = b"[]," * 3_000_000
    requests = [
        (CHAT, {"messages": [{"role": "user", "content": "w1 " * 5_000_000}]}, 400, r"at least \d{5} tokens"),
        (CHAT, {"messages": MESSAGES[:1] * 10_001}, 400, "length <= 10000"),
        (GENERATE, request_body() | {"request_id": "x" * 5000}, 400, "length <= 4096"),
        (GENERATE, b'{"sampling_params": {"bad_words": [%s[]]}}' % lists, 413, "JSON values"),
        ("/detokenize", {"tokens": [1] * 1_100_000}, 400, "length <= 1048576"),
    ]
    for path, body, status, message in requests:
        response = await engine.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))

        assert response.status_code == status
        assert re.search(message, response.json()["error"]["message"])
    assert (await engine.choice(max_tokens=1))["weight_versions"] == whole(engine.label, 1)


async def test_no_spelling_of_an_admin_path_gets_past_the_credential(engine):
    spellings = ["/pause", "/pause/", "//pause", "/./pause", "/%70ause", "/pause%0A", "/PAUSE", "/pause;/health"]
    spellings += [
        "/health/../pause",
        "/health/%2e%2e/pause",
        "/health%2f..%2fpause",
        "/pause?/health",
        "/pause#/health",
    ]
    for target in [*spellings, f"{engine.server.url}/pause"]:
        # Unlike httpx, it sends a path as it is written.
        connection = http.client.HTTPConnection(engine.server.url.removeprefix("http://"), timeout=120)
        connection.request("POST", target)
        assert connection.getresponse().status == 401, target
        connection.close()

    assert await engine.admin("/is_paused", method="GET") == {"is_paused": False}
