"""One group against a scripted engine. The prompt is `34=`, which is `[3, 4, 10]`."""

import asyncio
import sys
from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from producers.envs.api import ConversationTooLong, DropGroup
from schemas.routed_experts import MoeLayout, encode_npy
from tests.producers.rollouts.scripted_engine import EOS, label, routes


async def one_turn(task, chat):
    return len((await chat.send(task.prompt)).text)


async def test_a_group_is_one_request_and_each_rollout_is_scored_and_stored(engine, play):
    event, samples = await play(one_turn, size=4)

    assert [request["sampling_params"]["n"] for request in engine.requests] == [4]
    assert [(rollout.reward, rollout.finish_reason) for rollout in event.rollouts] == [(2, "stop")] * 4
    for sample in samples:
        assert (sample.tokens, sample.logprobs) == ([3, 4, 10, 1, 2, EOS], [0, 0, 0, -2, -3, -12])
        assert_array_equal(sample.routes, routes(0, 5))


async def test_finished_and_dropped_groups_share_the_bucket_that_the_steps_size_gives(play):
    async def drop(task, chat):
        raise DropGroup("on purpose")

    finished, _ = await play(one_turn, "packer.groups_per_step=2048")
    dropped = await play(drop, "packer.groups_per_step=2048")

    assert {event.payload.name.rpartition("/")[0] for event in (finished, dropped)} == {"groups/000127"}


async def test_under_prefill_decode_each_rollout_has_its_own_request(engine, play):
    await play(one_turn, "inference.deployment={type='disaggregated'}", size=3)

    assert [request["sampling_params"]["n"] for request in engine.requests] == [1, 1, 1]
    assert len(set(engine.sessions)) == 1


async def test_a_group_larger_than_an_engines_batch_is_split(engine, play):
    await play(one_turn, "inference.max_num_seqs=2", size=5)

    assert sorted(request["sampling_params"]["n"] for request in engine.requests) == [1, 2, 2]


async def test_a_dense_model_asks_for_no_routes(engine, play):
    event, _ = await play(one_turn, layout=None)

    assert "routed_experts_prompt_start" not in engine.requests[0]["sampling_params"]
    assert len(event.payload.extents) == 1


async def test_expert_ids_above_255_reach_the_payload(engine, play):
    rows = np.array([[[0, 255]], [[256, 511]], [[3, 200]]], np.uint16)
    engine.default = {"tokens": [EOS], "routed_experts": encode_npy(rows)}

    _, (sample,) = await play(one_turn, layout=MoeLayout(1, (0,), 512, 2))

    assert_array_equal(sample.routes, rows)


async def test_each_token_carries_the_weights_that_sampled_it(engine, play):
    spans = [(9, 0, 0), (9, 0, 1), (10, 1, 3)]
    engine.default = {"weight_versions": [{"version": label(step), "start": a, "end": b} for step, a, b in spans]}

    event, (sample,) = await play(one_turn)

    assert sample.spans == [(3, 4, label(9)), (4, 6, label(10))]
    assert event.oldest_step == 9


async def test_an_abort_is_continued_and_only_the_whole_reply_is_scored(engine, play):
    engine.script = [{"tokens": [], "finish": "abort"}, {"tokens": [7, 8], "finish": "abort"}, 503, {"step": 1}]

    event, (sample,) = await play(one_turn)

    assert engine.requests[-1]["token_ids"] == [3, 4, 10, 7, 8]
    assert engine.requests[-1]["sampling_params"]["max_tokens"] == 6
    assert (event.rollouts[0].reward, event.rollouts[0].finish_reason) == (len("7812"), "stop")
    assert sample.spans == [(3, 5, label(0)), (5, 8, label(1))]
    assert_array_equal(sample.routes, np.concatenate([routes(0, 4), routes(4, 7, step=1)]))


async def test_an_abort_on_the_last_token_that_fits_is_the_end_of_the_reply(engine, play):
    engine.script = [{"tokens": [7, 8], "finish": "abort"}]

    event, _ = await play(one_turn, "inference.max_model_len=5")

    assert (event.rollouts[0].finish_reason, len(engine.requests)) == ("length", 1)


async def test_an_id_outside_the_vocabulary_never_reaches_an_engine(engine, play):
    assert (await play(one_turn, vocab_size=10)).reason == "request_refused"
    assert not engine.requests

    engine.script = [{"tokens": [12], "finish": "abort"}]
    assert (await play(one_turn)).reason == "bad_reply"
    assert len(engine.requests) == 1


def partly_zero():
    rows = routes(0, 5)
    rows[3:] = 0
    return encode_npy(rows)


@pytest.mark.parametrize(
    ("reply", "reason", "detail"),
    [
        (400, "request_refused", "scripted 400"),
        ({"logprobs": None}, "bad_reply", "logprobs"),
        ({"weight_versions": [{"version": "default", "start": 0, "end": 3}]}, "bad_reply", "'default'"),
        ({"routed_experts": partly_zero()}, "bad_routes", "token 3, layer 1"),
        ({"routed_experts": encode_npy(routes(0, 4))}, "bad_routes", "token 4 has no routes"),
        ({"routed_experts": encode_npy(routes(0, 7))}, "bad_routes", "got 7 rows"),
    ],
)
async def test_an_engines_fault_drops_the_group_whatever_the_environment_makes_of_it(
    engine, play, reply, reason, detail
):
    async def swallows(task, chat):
        with suppress(Exception):
            await chat.send(task.prompt)
        return 0

    async def renames(task, chat):
        await swallows(task, chat)
        raise DropGroup("mine")

    engine.default = reply
    for rollout in one_turn, swallows, renames:
        drop = await play(rollout, size=2)
        assert drop.reason == reason
        assert detail in drop.detail


def throw(error):
    raise error


@pytest.mark.parametrize(
    ("score", "reason"),
    [
        (lambda: 1 / 0, "env_failed"),
        (sys.exit, "env_failed"),
        (lambda: throw(TimeoutError()), "env_failed"),
        (lambda: throw(asyncio.CancelledError()), "env_failed"),
        (lambda: throw(DropGroup("sandbox", OSError("\ud800"))), "sandbox"),
        (lambda: None, "reward_invalid"),
        (lambda: "1", "reward_invalid"),
        (lambda: float("nan"), "reward_invalid"),
        (lambda: np.ones(2), "reward_invalid"),
        (lambda: 10**400, "reward_invalid"),
    ],
)
async def test_one_bad_rollout_drops_its_group_by_name(play, score, reason):
    scores = iter([lambda: 1, score, lambda: 1])

    async def rollout(task, chat):
        await chat.send(task.prompt)
        return next(scores)()

    assert (await play(rollout, size=3)).reason == reason


async def test_a_rollout_that_samples_nothing_is_dropped(play):
    assert (await play(lambda task, chat: asyncio.sleep(0, 1.0))).reason == "env_failed"


async def test_a_group_that_never_ends_is_dropped(engine, play):
    engine.default = 503

    assert (await play(one_turn, "rollouts.timeout_s=0.1")).reason == "timeout"


async def test_a_full_context_drops_the_group_unless_the_environment_scores_it(play):
    async def until_full(task, chat):
        with suppress(ConversationTooLong):
            while True:
                await chat.send(task.prompt)
        return 1

    assert (await play(one_turn, "inference.max_model_len=3")).reason == "too_long"
    _, (sample,) = await play(until_full, "inference.max_model_len=13")
    assert len(sample.tokens) == 12
