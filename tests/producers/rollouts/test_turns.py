"""Conversations of many turns. A user's `5` is `[5, 10]`, and the engine's usual reply is `[1, 2, EOS]`."""

import asyncio
import json
import shutil
import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from producers.rollouts.prompts import build_prompt
from schemas.config.model import TINY_MODEL, ModelConfig
from schemas.routed_experts import MoeLayout, encode_npy
from tests.producers.rollouts.scripted_engine import EOS, label, routes
from tests.waiting import eventually


async def two_turns(task, chat):
    await chat.send("5")
    await chat.send("6")
    return 1


def starts(engine):
    return [request["sampling_params"]["routed_experts_prompt_start"] for request in engine.requests]


async def test_the_boundary_row_comes_from_the_next_turn_and_earlier_rows_stay(engine, play):
    engine.script = [{"step": 3}, {"step": 4}]

    event, (sample,) = await play(two_turns)

    assert sample.tokens == [5, 10, 1, 2, EOS, 6, 10, 1, 2, EOS]
    assert sample.logprobs == [0, 0, -2, -3, -12] * 2
    assert (sample.spans, event.oldest_step) == ([(2, 5, label(3)), (7, 10, label(4))], 3)
    assert starts(engine) == [0, 4]
    assert_array_equal(sample.routes, np.concatenate([routes(0, 4, step=3), routes(4, 9, step=4)]))


async def test_a_reply_that_was_cut_short_is_closed_by_the_template_and_not_trained_to_stop(engine, play):
    engine.script = [{"tokens": [1, 2], "finish": "length"}]

    _, (sample,) = await play(two_turns)

    assert sample.tokens[:7] == [5, 10, 1, 2, EOS, 6, 10]
    assert sample.spans[0] == (2, 4, label(0))


@pytest.fixture
def merging(tmp_path):
    """A tokenizer that encodes `12` as `[12]`, and `123` as `[12, 3]` although it has `23` too."""
    directory = shutil.copytree(ModelConfig(name=TINY_MODEL).source, tmp_path / "model")
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"12": 12, "23": 13}
    tokenizer["model"]["merges"] = [["1", "2"], ["2", "3"]]
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    return f"model.name={directory}"


@pytest.mark.parametrize(("sampled", "encoded"), [([1, 2], [12]), ([1, 13], [12, 3])])
async def test_sampled_ids_are_never_encoded_again(engine, play, merging, sampled, encoded):
    async def echo(task, chat):
        await chat.send((await chat.send("5")).text)
        return 1

    engine.script = [{"tokens": [*sampled, EOS]}]

    _, samples = await play(echo, merging, vocab_size=14)

    assert engine.requests[1]["token_ids"] == [5, 10, *sampled, EOS, *encoded, 10]
    assert len(samples) == 1


@pytest.mark.parametrize("edited", ["", "1", "21", "123"])
async def test_a_rewritten_history_starts_a_new_sample(engine, play, edited):
    async def edits(task, chat):
        await chat.send("5")
        turns = [("user", "5"), ("assistant", edited), ("user", "6")]
        await chat.complete([{"role": role, "content": content} for role, content in turns])
        return 1

    _, (first, second) = await play(edits)

    prompt = [5, 10, *map(int, edited), EOS, 6, 10]
    assert (first.tokens, second.tokens) == ([5, 10, 1, 2, EOS], [*prompt, 1, 2, EOS])
    assert second.spans == [(len(prompt), len(prompt) + 3, label(0))]
    assert_array_equal(second.routes, routes(0, len(prompt) + 2))


async def test_a_later_turn_without_routes_is_a_named_drop(engine, play):
    engine.script = [{}, {"routed_experts": None}]

    drop = await play(two_turns)

    assert drop.reason == "bad_routes"
    assert "no routed experts" in drop.detail


async def test_a_turn_that_the_environment_gives_up_leaves_nothing_behind(engine, play):
    async def impatient(task, chat):
        await chat.send("5")
        turn = asyncio.create_task(chat.send("9"))
        await eventually(lambda: len(engine.requests) == 3)
        turn.cancel()
        await asyncio.wait([turn])
        await chat.send("6")
        return 1

    engine.script = [{}, {"tokens": [7], "finish": "abort"}, lambda _: asyncio.Future()]

    _, (sample,) = await play(impatient)

    assert sample.tokens == [5, 10, 1, 2, EOS, 6, 10, 1, 2, EOS]


async def test_two_turns_at_once_are_refused(play):
    drop = await play(lambda task, chat: asyncio.gather(chat.send("5"), chat.send("6")))

    assert "one turn at a time" in drop.detail


async def test_a_hundred_turns_cost_what_their_tokens_cost(engine, play, streams):
    async def long(task, chat):
        for _ in range(100):
            await chat.send("5" * 99)
        return 1

    layout = MoeLayout(48, tuple(range(48)), num_experts=128, top_k=8)
    engine.default = {"tokens": [1] * 199 + [EOS]}
    bus = streams.connection
    bus.config = bus.config.model_copy(update={"spill_bytes": 1 << 30})

    event, (sample,) = await play(long, "sampling.max_tokens=200", layout=layout)

    assert engine.rows_sent == 100 * 300 - 1
    assert event.payload.on_bus
    assert event.payload.size == 29_999 * 48 * 8 + 30_000 * 8
    assert_array_equal(sample.routes, routes(0, 29_999, layout=layout))


@pytest.mark.parametrize("order", [1, -1])
async def test_turns_that_come_in_different_widths_keep_their_ids(engine, play, order):
    layout = MoeLayout(num_layers=1, moe_layers=(0,), num_experts=512, top_k=2)
    turns = [np.array([3, 200], np.uint8), np.array([300, 511], np.uint16)][::order]

    def reply_with(ids, body):
        rows = len(body["token_ids"]) + 2 - body["sampling_params"]["routed_experts_prompt_start"]
        return {"routed_experts": encode_npy(np.tile(ids, (rows, 1, 1)))}

    async def rollout(task, chat):
        await chat.send("1")
        await chat.send("2")
        return 0

    engine.script = [partial(reply_with, ids) for ids in turns]
    _, [sample] = await play(rollout, layout=layout)

    assert sample.routes[[0, -1], 0].tolist() == [ids.tolist() for ids in turns]


async def test_a_long_conversation_is_rendered_off_the_event_loop_to_the_same_tokens(play, monkeypatch):
    async def rollout(task, chat):
        for text in task.prompt, "5", "6":
            await chat.send(text)
        return 1

    def noting(*arguments):
        on_loop.append(threading.current_thread() is threading.main_thread())
        return build_prompt(*arguments)

    on_loop = []
    _, (expected,) = await play(rollout)
    monkeypatch.setattr("producers.rollouts.chat._TOKENS_WORTH_A_THREAD", 7)
    monkeypatch.setattr("producers.rollouts.chat.build_prompt", noting)

    _, (sample,) = await play(rollout)

    assert on_loop == [True, True, False]
    assert sample.tokens == expected.tokens
