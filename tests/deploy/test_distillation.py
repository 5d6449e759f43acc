"""Distillation from end to end, with the demo's final weights as the teacher."""

import json
import os
import shutil
import signal
from statistics import mean

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.deploy.launching import EXAMPLES, FREE_PORTS, assert_whole, rollbus

RECIPE = ("run", EXAMPLES / "recipes" / "distillation.toml")


def errors_of_the_recorded_scores(run, step, teacher):
    """For each sampled token of a step, how far its recorded logprob is from plain transformers' for `teacher`."""
    model, errors = AutoModelForCausalLM.from_pretrained(teacher, dtype=torch.float32), []
    for rollout in map(json.loads, rollbus("export", run.out, "--step", step).splitlines()):
        (sample,) = rollout["samples"]
        tokens, recorded = sample["tokens"], sample["columns"]["teacher_logprobs"]
        with torch.inference_mode():
            logprobs = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
        for part in sample["parts"]:
            if part["weights"]:
                span = range(part["start"], part["end"])
                errors += [abs(recorded[at] - logprobs[at - 1, tokens[at]].item()) for at in span]
    return torch.tensor(errors)


@pytest.mark.runs
@pytest.mark.timeout(1500)
def test_without_reward_a_student_learns_from_a_teacher_that_dies_once_and_replays_without_it(launch):
    demo = launch(command=("demo",), out="demo")
    assert demo.wait() == 0, demo.output
    assert [log.name for log in (demo.out / "logs").glob("engine-*")] == ["engine-0.log"]
    (teacher,) = (demo.out / "weights").glob("180-*")
    # Sampling is not seeded, and now and then the demo ends before it has learnt every position.
    teachers_reward = mean(line["reward_mean"] for line in demo.metrics[-5:])
    assert teachers_reward > 0.4

    run = launch(*FREE_PORTS, f"teacher.name={teacher}", command=RECIPE)
    run.wait_until(lambda: len(run.metrics) >= 5, "five steps")
    assert "teacher-0" in rollbus("status", run.out)
    os.kill(run.processes["teacher-0"]["pid"], signal.SIGKILL)

    assert run.wait() == 0, run.output
    assert "teacher-0 was ended by signal 9" in run.output
    assert not assert_whole(run, 180)["dropped"]
    assert {line["reward_mean"] for line in run.metrics} == {0}
    first, *_, last = map(json.loads, (run.out / "eval.jsonl").read_text().splitlines())
    assert first["eval/reverse/reward_mean"] < 0.15
    assert last["eval/reverse/reward_mean"] > 0.7 * teachers_reward
    assert run.metrics[-1]["teacher_kl"] < run.metrics[0]["teacher_kl"] / 4
    for step in range(5, 12):  # Those around the kill.
        assert errors_of_the_recorded_scores(run, step, teacher).max() < 1e-3

    shutil.rmtree(teacher)
    replay = launch(command=("replay", run.out, "--from", "1"), out="replay")
    assert replay.wait() == 0, replay.output
    assert [line["loss"] for line in replay.metrics] == [line["loss"] for line in run.metrics]
    assert not (replay.out / "logs" / "teacher-0.log").exists()
