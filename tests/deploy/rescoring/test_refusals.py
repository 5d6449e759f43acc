"""What rescore refuses, and what it says then."""

import pytest

from deploy.rescoring import repeatability
from tests.deploy.rescoring.recording import write_tasks
from tests.deploy.rescoring.scores import name

TASKS = "env.a.tasks=tasks.jsonl"


@pytest.mark.parametrize("reward", ["by_chance", "by_the_clock", "by_the_count_of_calls", "by_the_process"])
def test_a_reward_that_answers_differently_when_asked_again_is_refused(run, reward):
    said = run.train(2, TASKS).refusal(f"env.a.reward={name(reward)}")

    assert "env.a cannot be rescored: its reward is no function of the transcript" in said


def test_a_reward_that_seldom_varies_is_refused_though_real_changes_fill_the_examples(run, monkeypatch):
    monkeypatch.setattr(repeatability, "_GROUPS_OF_AN_ENV", 0)  # As in a long run, the even sample misses the group.
    run.train(3, TASKS, f"env.a.reward={name('right')}")
    first, early, later = (f"{run.results[step][0].task:03}" for step in (1, 2, 3))
    args = f"env.a.args={{early = '{early}', mended = ['{first}', '{later}']}}"

    said = run.refusal(f"env.a.reward={name('once_for')}", args, options=["--examples=2"])

    assert f"of group {run.results[2][0].group} the reward -1.0, and 1.0 when asked again" in said


def test_settings_that_would_change_the_rollouts_are_refused(run):
    run.train(1, TASKS)
    write_tasks(run.directory / "shifted.jsonl", [f"{number:03}" for number in range(1, 41)])
    others = "sampling.temperature=0.5", "seed=1", "env.a.weight=2", "trainer.lr=0.1", "env.a.system_prompt=1="

    for setting in *others, f"env.a.tasks={run.directory / 'shifted.jsonl'}":
        assert "`rollbus fork`" in run.refusal(setting), setting
    assert "no environment 'b'; it has a" in run.refusal("env.b.reward=zero")
    assert "there is no file" in run.refusal("env.a.reward=missing.py:reward")


def test_an_environment_that_scores_in_its_own_rollout_is_refused_if_named_and_otherwise_left_out(run):
    run.train(2, TASKS, f"env.b.type={name('TwoTurns')}")

    everything, advantages = run.report(), run.report("packer.advantage=leave_one_out")

    assert "computes its reward in its own rollout" in run.refusal(options=["--env=b"])
    assert "computes its reward in its own rollout" in run.refusal("env.b.reward=zero")
    assert "state that is not recorded" in run.refusal("env.a={type = 'verifiers', name = 'any'}")
    assert (list(everything["envs"]), everything["left_out"]["b"]["groups"]) == (["a"], 2)
    assert "rescorable = True" in everything["notes"][0]
    assert advantages["envs"]["b"]["advantages_changed"] > 0
    assert "env.b keeps its recorded rewards" in advantages["notes"][0]


def test_an_environment_that_would_hold_another_conversation_is_refused(run):
    run.train(1, f"env.a.type={name('RescorableTwoTurns')}")

    said = run.refusal("env.a.args.then='77'")

    assert "does not hold the recorded conversation. At turn 2, its prompt has" in said
