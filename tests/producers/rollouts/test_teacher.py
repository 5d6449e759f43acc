"""A worker's side of distillation, against a teacher whose replies a test can damage."""

import asyncio
import time
from contextlib import AsyncExitStack, contextmanager

import pytest
from aiohttp import web

from producers.rollouts.deadlines import Deadlines
from producers.rollouts.teacher import Teacher
from router.generate_wire import BadReply
from router.teacher import TeacherClient
from schemas.errors import EngineError
from tests.producers.rollouts.scripted_engine import serving


def logprob(position, token):
    return -position - token / 16


def scores(body, replaced=None):
    """vLLM's reply, with a likelier token listed first. `replaced` has other tables, by position."""
    tables = [
        {"99": {"logprob": -0.01}, str(token): {"logprob": logprob(position, token)}} if position else None
        for position, token in enumerate(body["token_ids"])
    ]
    for position, table in (replaced or {}).items():
        tables[position] = table
    return web.json_response({"choices": [], "prompt_logprobs": tables})


async def one_turn(task, chat):
    await chat.send(task.prompt)
    return 0


@pytest.fixture
async def server():
    async with serving() as server:
        server.default = scores
        yield server


@pytest.fixture
async def teach(server):
    async def teach(*urls, timeout_s=60, max_model_len=None, **options):
        client = await stack.enter_async_context(TeacherClient(urls or [server.url], **options))
        return Teacher(client, Deadlines(paused=False), timeout_s, max_model_len)

    async with AsyncExitStack() as stack:
        yield teach


async def test_each_sampled_token_of_each_turn_gets_its_own_logprob_and_no_other_token_any(play, teach, server):
    async def rewritten(task, chat):
        await chat.send("34")
        await chat.send("5")
        await chat.complete([{"role": "user", "content": "678"}])
        return 0

    _, samples = await play(rewritten, "sampling.temperature=0.5", teacher=await teach())

    assert [len(sample.spans) for sample in samples] == [2, 1]
    for sample in samples:
        sampled = {at for start, end, _ in sample.spans for at in range(start, end)}
        expected = [logprob(at, token) if at in sampled else 0 for at, token in enumerate(sample.tokens)]
        assert sample.columns["teacher_logprobs"].tolist() == expected
    assert sorted(each["token_ids"] for each in server.requests) == sorted(sample.tokens for sample in samples)
    assert {each["sampling_params"]["temperature"] for each in server.requests} == {1}


async def test_a_reply_that_nests_too_deeply_is_a_bad_reply(teach, server):
    server.default = lambda _: web.Response(text='{"unknown":' + "[" * 100_000)

    with pytest.raises(BadReply, match="not vLLM's"):
        await (await teach()).client.logprobs([1, 2])


async def test_equal_samples_are_scored_once(play, teach, server):
    _, samples = await play(one_turn, size=4, teacher=await teach())

    assert len(server.requests) == 1
    assert [sample.columns["teacher_logprobs"][-1] for sample in samples] == [logprob(5, 11)] * 4


async def test_a_group_outlives_its_own_deadline_while_the_teacher_is_down(play, teach, server, monkeypatch):
    waits, loop = [], asyncio.get_running_loop()

    @contextmanager
    def waiting_for(what):
        waits.append(what)
        yield

    async def after_the_groups_deadline(body):
        monkeypatch.setattr(loop, "time", lambda: time.monotonic() + 60)
        await asyncio.sleep(0.01)
        return scores(body)

    server.script = [503, 404, 500, after_the_groups_deadline]
    teacher = await teach(timeout_s=600, waiting_for=waiting_for)

    _, (sample,) = await play(one_turn, "rollouts.timeout_s=60", teacher=teacher)

    assert sample.columns["teacher_logprobs"][-1] == logprob(5, 11)
    assert waits == ["the teacher"]


async def test_a_dead_replicas_work_goes_to_another(play, teach, server):
    async with serving() as dead:
        pass
    teacher = await teach(dead.url, server.url)

    results = await asyncio.gather(*(teacher.client.logprobs([1, token]) for token in range(8)))

    assert [each[1] for each in results] == [logprob(1, token) for token in range(8)]


async def test_a_teacher_that_stays_down_ends_the_worker_and_drops_nothing(play, teach, server):
    server.default = 503

    with pytest.raises(EngineError, match=r"teacher\.timeout_s"):
        await play(one_turn, teacher=await teach(timeout_s=0.2))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (400, "answered 400"),
        (lambda body: web.json_response({"prompt_logprobs": None}), "0 prompt_logprobs for 6 tokens"),
        (lambda body: scores(body, {4: {"7": {"logprob": -1}}}), "no logprob for token 2 at position 4"),
        (lambda body: scores(body, {4: {"2": {"logprob": 3}}}), "sending logits"),
        (lambda body: scores(body, {4: {"2": {"logprob": -9999}}}), "not finite"),
        (lambda body: web.Response(text="<html>"), "not vLLM's"),
    ],
)
async def test_a_sample_that_cannot_be_scored_drops_its_group(play, teach, server, reply, cause):
    server.default = reply

    dropped = await play(one_turn, teacher=await teach())

    assert dropped.reason == "teacher_failed"
    assert cause in dropped.detail


async def test_a_prompt_that_the_teacher_finds_impossible_does_no_harm(play, teach, server):
    server.default = lambda body: scores(body, {1: {"4": {"logprob": -9999}}})

    _, (sample,) = await play(one_turn, teacher=await teach())

    assert sample.columns["teacher_logprobs"][1] == 0


async def test_a_reply_ends_one_token_before_the_teachers_limit(play, teach, engine):
    await play(one_turn, "inference.max_model_len=7", teacher=await teach(max_model_len=7))

    (request,) = engine.requests
    assert len(request["token_ids"]) + request["sampling_params"]["max_tokens"] == 6


async def test_an_environment_cannot_pose_as_the_teacher(play):
    async def rollout(task, chat):
        await chat.send(task.prompt)
        chat.set_column("teacher_logprobs", -1)

    assert "teacher_logprobs" in (await play(rollout)).detail
