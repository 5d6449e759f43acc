"""Which engines a group's events name."""

import pytest
from aiohttp import web

from producers.rollouts import groups
from schemas.engine_api import NOT_FINITE
from schemas.engine_names import NAME_HEADER
from schemas.events import encode_event


def named(engine, name, **reply):
    def answer(body):
        response = engine.reply(body, **reply)
        response.headers[NAME_HEADER] = name
        return response

    return answer


async def two_turns(task, chat):
    await chat.send(task.prompt)
    await chat.send(task.prompt)
    return 1


async def test_a_rollout_names_each_engine_that_sampled_a_part_of_it_once(engine, play):
    engine.script = [
        named(engine, "sampled-nothing", tokens=[], finish="abort"),
        named(engine, "engine-1", tokens=[1], finish="abort"),
        named(engine, "decode-2,prefill-0"),
        named(engine, "engine-1"),
    ]

    event, _ = await play(two_turns)

    assert event.engines == [["engine-1", "decode-2", "prefill-0"]]


async def test_each_rollout_has_its_own_engines(engine, play):
    engine.script = [named(engine, "engine-0"), named(engine, "engine-0"), named(engine, "engine-1")]

    event, _ = await play(two_turns, size=2)

    assert sorted(event.engines) == [["engine-0"], ["engine-0", "engine-1"]]


@pytest.mark.parametrize("header", ["", "a b", "<b>", "é", "x" * 41, "a,b,c", "a,", "../up"])
async def test_a_malformed_name_costs_the_group_nothing_but_that_name(engine, play, header):
    engine.default = named(engine, header)

    event, _ = await play(two_turns)

    assert (event.engines, len(event.rollouts)) == ([], 1)


async def test_names_are_left_out_of_an_event_that_has_no_room_for_them(engine, play, monkeypatch):
    unnamed, _ = await play(two_turns, size=8)
    monkeypatch.setattr(groups, "MAX_EVENT_BYTES", len(encode_event(unnamed)) + 20)
    engine.default = named(engine, "engine-0")

    event, _ = await play(two_turns, size=8)

    assert (event.engines, event.rollouts) == ([], unnamed.rollouts)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        ({"tokens": [1], "logprobs": {"content": [{"logprob": -9999}]}}, "bad_reply"),
        ({"tokens": [99]}, "bad_reply"),
        ({"routed_experts": None}, "bad_routes"),
    ],
)
async def test_a_drop_names_every_engine_that_answered_and_its_detail_the_one_at_fault(engine, play, damage, reason):
    engine.script = [named(engine, "engine-0"), named(engine, "joined-1-0", **damage)]

    drop = await play(two_turns)

    assert (drop.reason, drop.engines) == (reason, ["engine-0", "joined-1-0"])
    assert drop.detail.startswith("joined-1-0: ")


async def test_a_drop_for_errors_about_nan_names_the_engines_that_gave_them(engine, play):
    def nan(name):
        error = {"error": {"message": "the logits are not finite"}}
        return web.json_response(error, status=500, headers={NAME_HEADER: name})

    engine.script = [nan("engine-1"), 503, nan("engine-1"), nan("engine-2")]

    drop = await play(two_turns)

    assert drop.detail.startswith(f"engine-1, engine-2: the engine's numbers are {NOT_FINITE}")
