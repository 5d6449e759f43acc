"""What a dropped group keeps, and how it is shown."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

from bus.payload_files import PayloadFiles
from deploy.inspection.dropped import dropped_lines, dropped_view
from producers.envs.api import Task
from schemas.dropped_payload import MAX_DROPPED_BYTES, DroppedGroup, Passage, decode_dropped, encode_dropped
from tests.producers.rollouts.scripted_engine import label


def said(view):
    return [[tuple(passage.values()) for passage in transcript] for transcript in view["transcripts"]]


async def test_a_dropped_group_keeps_its_task_its_transcripts_and_the_traceback(engine, play, run_dir):
    async def rollout(task, chat):
        await chat.send(task.prompt)
        await chat.complete([{"role": "user", "content": "56"}])
        raise ValueError("no\x1b[2J")

    engine.script = [{"tokens": [1, 2]}, {"tokens": [7], "step": 1}]
    task = Task("34", answer=np.arange(2), fields={"level": 3, "odd": {1j}, "broken": "\ud800"})

    view = dropped_view(PayloadFiles(run_dir), await play(rollout, task=task))

    assert (view["prompt"], view["answer"], view["cut"], view["missing"]) == ("34", [0, 1], False, None)
    assert view["fields"] == {"level": 3, "odd": "{1j}", "broken": "?"}
    assert said(view) == [[("34=", None, True), ("12", label(0), False), ("56=", None, True), ("7", label(1), False)]]
    text = "\n".join(dropped_lines(json.loads(json.dumps(view))))
    assert "in rollout" in text
    assert "given, as a new history: '56='" in text
    assert "ValueError: no\\x1b[2J" in text
    assert "\x1b" not in text


async def test_a_transcript_ends_with_the_prompt_that_got_no_reply(engine, play, run_dir):
    async def rollout(task, chat):
        await chat.send(task.prompt)
        await chat.send("9")

    engine.script = [{}, 400]

    (transcript,) = said(dropped_view(PayloadFiles(run_dir), await play(rollout)))

    assert [weights for _, weights, _ in transcript] == [None, label(0), None]
    assert transcript[-1] == ("9=", None, False)


async def test_a_task_of_another_kind_or_one_that_cannot_be_read_is_still_dropped(play, run_dir):
    class Unreadable:
        @property
        def prompt(self):
            raise OSError

    async def rollout(task, chat):
        raise ValueError

    views = [dropped_view(PayloadFiles(run_dir), await play(rollout, task=task)) for task in ("text", Unreadable())]

    assert [view["prompt"] for view in views] == ["text", "[reading the task raised OSError]"]


async def test_a_drop_is_shown_without_its_payload(engine, play, run_dir):
    engine.default = 400
    drop, files = await play(lambda task, chat: chat.send(task.prompt)), PayloadFiles(run_dir)
    payloads = {
        "none were recorded": None,
        "missing": replace(drop.payload, inline=None),
        "damaged": replace(drop.payload, inline=drop.payload.inline[::-1]),
    }

    for problem, payload in payloads.items():
        view = dropped_view(files, replace(drop, payload=payload))

        assert view.keys() == dropped_view(files, drop).keys()
        first, second = dropped_lines(view)
        assert "env task 0  dropped as request_refused" in first
        assert problem in second


@pytest.mark.parametrize("seed", range(6))
def test_any_group_fits_the_limit_and_keeps_both_ends_of_each_transcript(seed):
    rng = random.Random(seed)
    rollouts, passages, length = rng.choice([(2, 2, 300_000), (70, 200, 1), (16, 20, 500)])
    middle = [Passage(rng.choice("a\x00日") * length, label(0)) for _ in range(passages)]
    transcripts = [[Passage("<", None, True), *middle, Passage(">")]] * rollouts
    group = DroppedGroup(prompt="p", answer=1, fields={"tests": "t" * 400_000}, transcripts=transcripts)

    data = encode_dropped(group)

    kept = decode_dropped(data)
    assert MAX_DROPPED_BYTES // 3 < len(data) <= MAX_DROPPED_BYTES
    assert (kept.prompt, kept.answer, kept.cut, len(kept.transcripts)) == ("p", 1, True, min(rollouts, 64))
    assert "characters left out" in kept.fields
    assert {(each[0].text, each[-1].text) for each in kept.transcripts} == {("<", ">")}
