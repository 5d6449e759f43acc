"""What rescore reports when scores change. In each group the replies are 0, 1, 2 and 3, and one of them is right."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bus.recording.config_history import ConfigHistory
from bus.recording.reader import Recording
from schemas.config.loading import load_config
from schemas.events import GroupDropped
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import rollbus
from tests.deploy.rescoring.recording import GROUPS, SIZE, write_tasks
from tests.deploy.rescoring.scores import name

TASKS = "env.a.tasks=tasks.jsonl"
RIGHT = f"env.a.reward={name('right')}"


def wrong_for(*groups):
    return f"env.a.reward={name('wrong_for')}", f"env.a.args={{prompts = {[f'{each.task:03}' for each in groups]}}}"


def forks_config(run, report):
    """The config that the report's command gives: that of its step, with its options."""
    words = shlex.split(report["fork_command"])
    configs = ConfigHistory(Recording(RunDir(run.out)))
    assert words[:6] == ["rollbus", "fork", str(run.out), "--step", str(report["first_step"] - 1), "--out"]
    return configs.load(configs.recorded(max(report["first_step"] - 1, 1)), words[8::2])


def test_it_names_the_first_step_counts_the_changes_and_shows_them(run):
    run.train(6, TASKS, RIGHT)
    third, fifth = run.results[3][1], run.results[5][0]

    report = run.report(*wrong_for(third, fifth))

    assert (report["first_step"], report["first_step_is_certain"]) == (3, True)
    assert [step["rewards_changed"] for step in report["steps"]] == [0, 0, SIZE, 0, SIZE, 0]
    counts = report["envs"]["a"]
    assert (counts["rollouts"], counts["advantages_changed"]) == (6 * GROUPS * SIZE, 2 * SIZE)
    assert (counts["old_reward_mean"], counts["new_reward_mean"]) == pytest.approx((1 / 4, 16 / 48))
    assert [(each["group"], each["prompt"]) for each in report["examples"]] == [
        (group.group, f"{group.task:03}") for group in (third, fifth)
    ]
    for example in report["examples"]:
        inspected = json.loads(rollbus(*shlex.split(example["inspect_command"])[1:], "--json"))
        assert (inspected["reward"], inspected["advantage"]) == (example["old_reward"], example["old_advantage"])
        assert example["new_reward"] == float(example["text"] != example["answer"]) == 1 - example["old_reward"]
    assert forks_config(run, report).env["a"].args == {"prompts": [f"{third.task:03}", f"{fifth.task:03}"]}
    text = rollbus("rescore", run.out, *(f"--set={each}" for each in wrong_for(third, fifth)))
    assert text.endswith(f"is 3.\nTo go on from step 2 with these scores:\n  {report['fork_command']}\n")


def test_a_range_of_steps_limits_the_report_and_qualifies_its_first_step(run):
    run.train(6, TASKS, RIGHT)

    report = run.report(*wrong_for(run.results[2][0], run.results[4][0]), options=["--from=3", "--to=5"])

    assert [step["step"] for step in report["steps"]] == [3, 4, 5]
    assert (report["first_step"], report["first_step_is_certain"]) == (4, False)
    assert "has no step 7; it has steps 1 to 6" in run.refusal(options=["--to=7"])


def test_rewards_that_change_no_advantage_touch_no_step(run):
    run.train(2, TASKS, RIGHT, "packer.advantage=normalized", "env.a.args.plus=5")
    run.train(4, TASKS, RIGHT, "packer.advantage=normalized")

    scaled = run.report("env.a.args.times=2")
    flipped = run.report(*wrong_for(run.results[4][0]))

    assert (scaled["first_reward_step"], scaled["first_step"], scaled["fork_command"]) == (1, None, None)
    assert (flipped["first_reward_step"], flipped["first_step"]) == (1, 4)
    assert "Rewards change from step 1 on, but before step 4" in flipped["notes"][0]


def test_shaping_and_credit_touch_a_step_without_changing_a_reward(run):
    def cut_off(*_):
        return [{"tokens": [1, 2, 3], "finish": "length"}]

    envs = TASKS, RIGHT, f"env.b.type={name('RescorableTwoTurns')}"
    run.train(1, *envs).train(2, *envs, script=cut_off)

    masked, credited = run.report("env.a.at_limit=mask"), run.report("env.b.args.credit=0.5")

    assert (masked["first_step"], masked["first_reward_step"]) == (2, None)
    assert (credited["first_step"], credited["first_reward_step"]) == (1, None)
    assert masked["left_out"] == {"b": {"groups": 2, "reason": "it was not asked for"}}


def test_without_set_it_scores_with_the_file_as_it_is_now_and_paths_are_the_users(run, monkeypatch):
    source = "def reward(completion, task):\n    return float(completion {} task.answer)\n"
    (run.directory / "mine.py").write_text(source.format("=="))
    run.train(1, TASKS, "env.a.reward=mine.py:reward")
    (run.directory / "mine.py").write_text(source.format("is not None and completion !="))
    (elsewhere := run.directory / "it's here").mkdir()
    write_tasks(run.out / "new.jsonl", ["1"])
    write_tasks(elsewhere / "new.jsonl", [f"{number:03}" for number in range(40)], answer=lambda _: "9")
    monkeypatch.chdir(elsewhere)

    mended, corrected = run.report(), run.report("env.a.tasks=new.jsonl")

    assert (mended["envs"]["a"]["new_reward_mean"], corrected["envs"]["a"]["new_reward_mean"]) == (0.75, 1)
    assert ("--set" in mended["fork_command"], mended["notes"]) == (False, [])
    assert forks_config(run, corrected).env["a"].tasks == elsewhere / "new.jsonl"


def test_the_fork_gets_the_scores_of_today_and_not_those_of_its_step(run):
    run.train(2, TASKS, RIGHT, "env.a.args.plus=1")
    run.train(3, TASKS, RIGHT, "env.a.args.times=-1")
    run.train(4, TASKS, *wrong_for(), "env.a.overlong_buffer_tokens=1", "packer.advantage=leave_one_out")

    report = run.report("packer.advantage=mean")

    assert report["first_step"] == 3
    assert forks_config(run, report).env == load_config(run.out / "config.toml").env
    assert forks_config(run, report).packer.advantage == "mean"


def test_the_fork_loses_a_key_that_was_removed_since_its_step(run):
    everything = f"env.a.reward={name('of_everything')}", "packer.drop_no_signal=true"
    replies = iter([[1], [1, 2], [2], [3]] * 2)
    run.train(1, TASKS, *everything, "env.a.signal_metric=brief", script=lambda *_: [{"tokens": [*next(replies), 11]}])
    run.train(2, TASKS, *everything, "env.a.args.salt=1").train(3, TASKS, *everything)

    report = run.report()

    assert report["first_step"] == 2
    assert forks_config(run, report).env == load_config(run.out / "config.toml").env


def test_groups_without_signal_come_back_and_trained_ones_lose_theirs(run):
    run.train(4, TASKS, f"env.a.reward={name('zero_for_odd_tasks')}", "packer.drop_no_signal=true")
    odd = [step for step, results in run.results.items() for group in results if group.task % 2]

    mended, flat = run.report(RIGHT), run.report(RIGHT, "env.a.args.times=0")

    assert (mended["dropped"], mended["first_step"]) == ({"no_signal": {"counts": len(odd)}}, odd[0])
    assert forks_config(run, mended).env["a"].reward == name("right")
    assert (flat["envs"]["a"]["trained_now_no_signal"], flat["first_step"]) == (4 * GROUPS, 1)


def test_groups_whose_reward_failed_come_back(run):
    run.train(4, TASKS, f"env.a.reward={name('fails_for_odd_tasks')}")
    failed = sum(isinstance(group, GroupDropped) for results in run.results.values() for group in results)

    assert failed
    assert run.report()["dropped"] == {"reward_failed": {"fails": failed}}
    mended = run.report(RIGHT)
    assert (mended["dropped"], mended["first_step"]) == ({"reward_failed": {"counts": failed}}, None)
    assert "Unless they failed by chance, go back before them: rollbus fork" in mended["notes"][0]


def test_an_early_failure_does_not_hide_the_first_change_and_an_evaluation_with_the_old_reward_is_named(run):
    run.train(3, TASKS, RIGHT, f"eval.env.b={{tasks = 'tasks.jsonl', reward = '{name('right')}'}}")
    args = f"env.a.args={{prompt = '{run.results[1][0].task:03}', flipped = '{run.results[3][0].task:03}'}}"

    report = run.report(f"env.a.reward={name('fails_for')}", args)

    assert report["first_step"] == 1
    assert f"go back only that far: rollbus fork {run.out} --step 2 " in report["notes"][0]
    assert report["notes"][1].endswith(f"add to the fork: --set eval.env.b.reward={name('fails_for')}")


def test_rewards_that_differ_though_nothing_was_changed_are_not_put_down_to_a_change(run):
    run.train(2, TASKS, RIGHT).go_back(2, ["trainer.lr: 0.1 -> 0.2"])
    write_tasks(run.directory / "tasks.jsonl", [f"{number:03}" for number in range(40)], answer=lambda _: "1")

    (note,) = run.report()["notes"]

    assert "has the settings and the code that it had at step 1, and yet its rewards differ" in note
    assert run.report("env.a.args.times=2")["notes"] == []


@pytest.mark.runs
def test_a_reward_that_hangs_or_dies_fails_only_its_own_group(run):
    run.train(6, TASKS, RIGHT)
    hang, die = run.results[4][0], run.results[5][1]
    args = f"env.a.args={{hang = '{hang.task:03}', die = '{die.task:03}'}}"

    report = run.report(f"env.a.reward={name('breaks_for')}", args, "rollouts.reward_timeout_s=2")

    failures = {each["reason"]: each["group"] for each in report["failure_examples"]}
    assert failures == {"reward_timeout": hang.group, "reward_failed": die.group}
    counts = report["envs"]["a"]
    assert (counts["groups"], counts["rewards_changed"], counts["trained_now_failed"]) == (10, 0, 2)
    assert report["first_step"] == 4


def test_superseded_groups_are_no_part_of_the_history(run):
    run.train(2, TASKS, RIGHT).train(4, TASKS, RIGHT, "env.a.args.times=-1")
    run.go_back(2)
    run.train(5, TASKS, RIGHT)

    for first in 1, 3, 4:
        report = run.report(options=[f"--from={first}"])
        assert [step["groups"] for step in report["steps"]] == [GROUPS] * (6 - first)
        assert (report["first_reward_step"], report["dropped"]) == (None, {})


def test_steps_from_before_other_tasks_are_scored_with_the_tasks_of_their_time(run):
    write_tasks(run.directory / "later.jsonl", [str(number) for number in range(501, 541)])
    run.train(2, TASKS, RIGHT)
    run.go_back(2, ["env.a: other tasks"], changed_envs=["a"])
    run.train(4, "env.a.tasks=later.jsonl", RIGHT)

    same, flipped = run.report(), run.report(*wrong_for(run.results[2][0]))
    (run.directory / "tasks.jsonl").unlink()
    without_them = run.report("env.a.args.times=-1")

    assert (same["envs"]["a"]["groups"], same["first_reward_step"]) == (4 * GROUPS, None)
    assert "other tasks in 4 groups of steps 1 to 2" in same["notes"][0]
    assert (flipped["first_step"], forks_config(run, flipped).env["a"].tasks.name) == (2, "tasks.jsonl")
    assert "changed after step 2 (env.a: other tasks)" in flipped["notes"][-1]
    assert (without_them["first_step"], without_them["first_step_is_certain"]) == (3, False)
    assert without_them["unscored"]["other_task"]["groups"] == 2 * GROUPS


def test_deleted_payloads_are_said_and_qualify_the_first_step(run):
    settings = TASKS, RIGHT, "recording.keep_steps=1"
    run.train(2, *settings).delete_payloads()
    assert "nothing could be rescored: 4 groups of steps 1 to 2" in run.refusal()
    run.train(4, *settings)

    text = rollbus("rescore", run.out, "--set", "env.a.args.times=-1")

    assert "steps 1 to 2 could not be scored, since their payloads were deleted by recording.keep_steps" in text
    assert "The first step touched is 3 or an earlier one" in text


def test_a_damaged_record_ends_the_report_and_is_said(run):
    run.train(2, TASKS, RIGHT).train(4, TASKS, RIGHT).train(5, TASKS, RIGHT)
    segment = Recording(RunDir(run.out)).segments.path(2)
    data = bytearray(segment.read_bytes())
    data[-300] ^= 0xFF
    segment.write_bytes(data)

    report = run.report()

    assert (report["first_step_is_certain"], report["to_step"]) == (False, 3)
    assert "cannot be read past step 3" in report["notes"][0]


@pytest.mark.runs
def test_the_fork_command_works_when_pasted_into_a_shell_anywhere(tmp_path, monkeypatch):
    (folder := tmp_path / "it's $HOME").mkdir()
    shutil.copytree(Path(__file__).parents[2] / "data" / "format-1", folder / "run")
    (folder / "mine.py").write_text("def halved(rewards):\n    return (rewards - rewards.mean()) / 2\n")
    monkeypatch.chdir(folder)
    report = json.loads(rollbus("rescore", "run", "--from=3", "--set=packer.advantage=mine.py:halved", "--json"))
    define = f'rollbus() {{ {shlex.quote(sys.executable)} -m deploy "$@" --no-run; }}; '

    subprocess.run(["sh", "-c", define + report["fork_command"]], cwd=Path(__file__).parents[3], check=True)

    assert load_config(folder / "run-from-2" / "config.toml").packer.advantage == f"{folder}/mine.py:halved"
    assert json.loads(rollbus("rescore", "run-from-2", "--json"))["to_step"] == 2
