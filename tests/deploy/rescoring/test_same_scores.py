"""With the reward that the run had, nothing changes. These rewards are checksums of all that they are given."""

import shutil
from datetime import datetime
from itertools import cycle
from pathlib import Path

import pytest
from transformers.utils import chat_template_utils

from tests.deploy.launching import files_under, rollbus
from tests.deploy.rescoring.recording import GROUPS, SIZE
from tests.deploy.rescoring.scores import name
from tests.producers.chat.families import BY_NAME
from tests.producers.rollouts.scripted_engine import EOS

TASKS = "env.a.tasks=tasks.jsonl"


def assert_nothing_changes(report, steps):
    assert [failure["detail"] for failure in report["failure_examples"]] == []
    assert (report["first_step"], report["first_reward_step"], report["first_step_is_certain"]) == (None, None, True)
    assert sum(counts["rollouts"] for counts in report["envs"].values()) == steps * GROUPS * SIZE
    assert (report["fork_command"], report["notes"]) == (None, [])


def ends_in_every_way(family):
    """Replies that end by themselves, inside their reasoning, at a stop string, and after an abort and new weights."""
    endings = cycle(["whole", "cut", "stop string", "aborted", "whole"])

    def script(prompt, template):
        ending = next(endings)
        text = family.write("Let me think. Zürich?", "It is 3. STOP here" if ending == "stop string" else "It is 3.")
        tokens = template.encode(text.removeprefix("<think>\n") if prompt.endswith("<think>\n") else text)
        if ending == "aborted":
            return [{"tokens": tokens[:5], "finish": "abort"}, {"tokens": tokens[5:], "step": 1}]
        if ending == "cut":
            thinking = template.encode(family.thinking.partition("{}")[0] + "Let me think on. " * 100)
            return [{"tokens": thinking[:120], "finish": "length"}]
        return [{"tokens": tokens}]

    return script


class LastYear(datetime):
    @classmethod
    def now(cls):
        return datetime(2020, 2, 29)


@pytest.mark.parametrize(
    "family", ["Qwen3", "Qwen3.5", "DeepSeek-R1", "gpt-oss", pytest.param("Granite 3.1", marks=pytest.mark.models)]
)
def test_a_reward_gets_what_the_worker_gave_it_under_published_templates_on_another_day(run, family, monkeypatch):
    family = BY_NAME[family]
    model = f"model.name={family.model(run.directory / 'model')}"
    envs = TASKS, f"env.a.reward={name('of_everything')}", "env.a.args.salt=7", "env.a.system_prompt=Be brief."
    envs += f"env.b.type={name('RescorableTwoTurns')}", "env.b.args.stop=['is']"
    with monkeypatch.context() as then:
        then.setattr(chat_template_utils, "datetime", LastYear)
        run.train(3, model, *envs, "sampling.max_tokens=120", "sampling.stop=STOP", script=ends_in_every_way(family))
    finished = [rollout for results in run.results.values() for group in results for rollout in group.rollouts]

    assert {rollout.finish_reason for rollout in finished} == {"stop", "length"}
    assert_nothing_changes(run.report(), 3)
    assert run.report("env.a.args.salt=8")["envs"]["a"]["rewards_changed"] == 3 * SIZE


def of_every_length():
    replies = cycle([{"tokens": [1, EOS]}, {"tokens": [EOS]}, {"tokens": [2, 3, 4], "finish": "length"}])
    return lambda *_: [next(replies)]


@pytest.mark.parametrize(
    "settings",
    [
        (TASKS, f"env.a.reward={name('of_everything_in_a_process')}", "packer.advantage=normalized"),
        (TASKS, f"env.a.reward={name('of_the_group')}", "env.a.score_groups=true", "env.a.at_limit=mask"),
        (TASKS, f"env.a.reward={name('of_everything')}", "env.a.overlong_buffer_tokens=2", "env.a.at_limit=zero"),
        (f"env.a.type={name('RescorableTwoTurns')}", "env.a.turn_discount=0.5", "env.a.overlong_buffer_tokens=2"),
        ("env.a.type=reverse_digits",),
    ],
    ids=["in a process", "for a group", "shaped", "credit for turns", "reverse_digits"],
)
def test_each_kind_of_reward_and_shaping_gives_what_was_recorded_and_the_run_is_not_written(run, settings):
    run.train(3, *settings, script=of_every_length())
    before = files_under(run.out)

    assert_nothing_changes(run.report(), 3)
    assert files_under(run.out) == before


@pytest.mark.runs
def test_reasoning_gyms_verifier_gives_what_was_recorded(run):
    family = BY_NAME["Qwen3"]
    answers = cycle(["<answer>7</answer>", "no idea"])

    def script(prompt, template):
        total = sum(map(int, prompt.rpartition("problem: ")[2].partition(" =")[0].replace("- ", "+ -").split(" + ")))
        return [{"tokens": template.encode(family.write("Add.", next(answers).replace("7", str(total))))}]

    env = "env.a.type=reasoning_gym", "env.a.name=chain_sum", "env.a.args.size=4"
    run.train(1, f"model.name={family.model(run.directory / 'model')}", "sampling.max_tokens=99", *env, script=script)

    assert_nothing_changes(report := run.report(), 1)
    assert report["envs"]["a"]["new_reward_mean"] == 0.5


def test_steps_from_before_a_resume_are_read_with_the_sampling_of_their_time(run):
    settings = TASKS, f"env.a.reward={name('of_everything')}", "env.a.overlong_buffer_tokens=2"
    run.train(2, *settings, "sampling.stop='3'", script=of_every_length())
    run.train(4, *settings, "sampling.max_tokens=4", script=of_every_length())

    assert_nothing_changes(run.report(), 4)


def test_a_run_of_format_1_is_rescored(tmp_path):
    recorded = shutil.copytree(Path(__file__).parents[2] / "data" / "format-1", tmp_path / "recorded")

    assert "No reward and no trained advantage changes in steps 1 to 4." in rollbus("rescore", recorded)
    assert "The first step touched is 1." in rollbus("rescore", recorded, "--set", "packer.advantage=mean")
