"""A resume with changes: what counts as one, what it supersedes, and a whole run through it."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from bus.recording.best_model import read_best, write_best
from bus.recording.catch_up import steps_to_catch_up
from bus.recording.evaluations import read_summaries, write_summaries
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from deploy.startup.code_checksums import code_checksums
from deploy.startup.differences import find_differences
from deploy.startup.prepare import LauncherLock, adopt_unless_finished, prepare_run
from deploy.startup.rewinding import configured_event, plan_changed_resume
from deploy.startup.superseded_files import move_superseded_files
from producers.envs.mixture import load_mixture
from schemas.config.loading import dump_config, load_config
from schemas.config.run import demo_config_path
from schemas.errors import RollbusError, RunError
from schemas.events import (
    Evaluated,
    GroupFinished,
    Rewound,
    SettingChange,
    SettingsChanged,
    StepCommitted,
    WeightsPublished,
)
from schemas.runtime.mode import RunMode
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import EXAMPLES, assert_whole, read_metrics, recorded, rollbus, write_metrics

DATA = Path(__file__).parents[1] / "data"


def demo(*overrides):
    return load_config(demo_config_path(), overrides)


@pytest.mark.parametrize(
    ("override", "line", "env"),
    [
        ("trainer.lr=1e-4", "trainer.lr: 0.002 -> 0.0001", None),
        ("trainer.loss.args.beta=2", "trainer.loss.args.beta: unset -> 2", None),
        ("packer.advantage=mean", 'packer.advantage: "normalized" -> "mean"', None),
        ("sampling.max_tokens=4", "sampling.max_tokens: 3 -> 4", None),
        ("max_steps=200", "max_steps: 180 -> 200", None),
        ("env.reverse.weight=2", "env.reverse.weight: 1.0 -> 2.0", None),
        ("env.reverse.split_by=level", 'env.reverse.split_by: unset -> "level"', None),
        ("env.reverse.at_limit=zero", 'env.reverse.at_limit: "keep" -> "zero"', "reverse"),
    ],
)
def test_a_setting_that_decides_rollouts_or_updates_is_a_change(override, line, env):
    assert [(str(each), each.env) for each in find_differences(demo(), demo(override), {}, {})] == [(line, env)]


def test_hardware_paths_and_the_length_of_a_run_at_a_constant_rate_are_no_change():
    same = ["trainer.lr_decay=constant", "trainer.loss.args.limit=nan"]
    before = demo(*same, "env.file.tasks=/old/tasks.csv", "env.file.reward=/old/reward.py:score")
    moved = ["env.file.tasks=/new/tasks.csv", "env.file.reward=/new/reward.py:score"]
    other = ["max_steps=500", "trainer.ranks=2", "trainer.activation_checkpointing=true", "packer.groups_per_step=8"]

    assert find_differences(before, demo(*same, *moved, *other, "checkpoint.every=5"), {}, {}) == []


@pytest.fixture
def code(tmp_path):
    """A reward that imports a package beside it, and a function that gives its checksum."""
    (tmp_path / "code" / "graders").mkdir(parents=True)
    files = {
        "reward.py": "import json\n\ndef score(completion, task):\n    from graders import exact\n    return 1\n",
        "graders/__init__.py": "",
        "graders/exact.py": "from .text import clean\n",
        "graders/text.py": "def clean(text):\n    return text\n",
        "notes.py": "",
    }
    for name, text in files.items():
        (tmp_path / "code" / name).write_text(text)
    return lambda source: code_checksums(demo(f"env.file.reward={source}:score"))["env.file.reward"]


def test_an_edit_of_a_reward_or_of_what_it_imports_changes_its_checksum(code, tmp_path):
    reward, seen = tmp_path / "code" / "reward.py", set()
    for name in "reward.py", "graders/__init__.py", "graders/text.py":
        seen.add(code(reward))
        with (tmp_path / "code" / name).open("a") as file:
            file.write("LIMIT = 3\n")
        assert code(reward) not in seen


def test_comments_line_ends_a_move_and_a_file_that_is_not_imported_do_not(code, tmp_path):
    before = code(tmp_path / "code" / "reward.py")
    moved = (tmp_path / "code").rename(tmp_path / "moved")
    (moved / "reward.py").write_bytes(
        b"\xef\xbb\xbf# Why.\r\n" + (moved / "reward.py").read_bytes().replace(b"\n", b"\r\n")
    )
    (moved / "notes.py").write_text("LIMIT = 3\n")

    assert code(moved / "reward.py") == before


def test_a_reward_that_is_named_as_a_module_has_a_checksum_too(code, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "code")
    before = code("graders.exact")
    (tmp_path / "code" / "graders" / "text.py").write_text("def clean(text):\n    return text.strip()\n")

    assert code("graders.exact") != before


def crashed_copy(tmp_path, name):
    """A committed run, as if it had been killed before its checkpoint of step 4."""
    run_dir = RunDir(shutil.copytree(DATA / name, tmp_path / name))
    recording = Recording(run_dir)
    cut = recording.checkpoints()[4].position
    last = sorted(run_dir.recording.glob("*.log"))[-1]
    last.write_bytes(last.read_bytes()[: cut % (1 << 40)])
    run_dir.recording_index.unlink(missing_ok=True)
    return run_dir


def start(run_dir, *overrides):
    config = load_config(run_dir.config, overrides)
    with LauncherLock(run_dir) as lock:
        assert prepare_run(config, run_dir, RunMode("train", config.max_steps), lock)
    return json.loads(rollbus("audit", run_dir.path, "--json"))


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_run_of_any_format_goes_back_to_its_checkpoint_only_if_something_changed(tmp_path, name, capsys):
    run_dir = crashed_copy(tmp_path, name)
    assert start(run_dir)["steps"] == 4
    assert "changes the run" not in capsys.readouterr().out

    books = start(run_dir, "trainer.eps=1e-6")

    said = capsys.readouterr().out
    assert "trainer.eps: 1e-08 -> 1e-06" in said
    assert f"checkpoint of step 2: 2 steps and {books['dropped']['superseded']} groups that followed" in said
    assert (books["steps"], books["pending"], len(read_metrics(run_dir.path))) == (2, 0, 2)
    assert start(run_dir) == books
    assert "changes the run" not in capsys.readouterr().out


def test_a_resume_goes_back_past_the_checkpoint_that_was_deleted_after_a_divergence(tmp_path, capsys):
    run_dir = RunDir(shutil.copytree(DATA / "format-3", tmp_path / "run"))
    start(run_dir, "max_steps=9", "trainer.lr=0.5")
    shutil.rmtree(run_dir.checkpoint(4))

    books = start(run_dir, "trainer.lr=1e-5")

    assert "step 4 has been deleted\nit goes back to the checkpoint of step 2: 2 steps" in capsys.readouterr().out
    assert (books["steps"], Recording(run_dir).checkpoint_step()) == (2, 2)
    assert not steps_to_catch_up(Recording(run_dir))


def test_another_file_of_the_same_name_is_a_change_though_no_checksum_was_recorded(tmp_path):
    run_dir = crashed_copy(tmp_path, "format-1")
    for folder, factor in ("old", 1), ("copy", 1), ("new", 2):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "mine.py").write_text(f"def scaled(rewards):\n    return rewards * {factor}\n")
    old, copy, new = (
        load_config(run_dir.config, [f"packer.advantage={tmp_path / folder}/mine.py:scaled"])
        for folder in ("old", "copy", "new")
    )
    run_dir.config.write_text(dump_config(old))

    assert plan_changed_resume(run_dir, copy, configured_event(copy)) is None
    (difference,) = plan_changed_resume(run_dir, new, configured_event(new)).differences
    assert str(difference) == "packer.advantage: the code of mine.py:scaled has changed"


def test_the_old_value_is_the_one_that_rollbus_set_gave(tmp_path, capsys):
    run_dir = crashed_copy(tmp_path, "format-3")
    steered = SettingsChanged(changes=[SettingChange(step=4, key="trainer.lr", value=0.25, configured=0.002)])
    RecordingWriter(Recording(run_dir)).begin_segment("", 0, records=[Record(0, steered)]).sync()

    start(run_dir, "trainer.lr=0.1")

    assert "trainer.lr: 0.25 (by `rollbus set`, and 0.002 in the config) -> 0.1" in capsys.readouterr().out


def test_files_that_could_not_be_moved_aside_are_moved_by_the_next_launch(tmp_path):
    run_dir = crashed_copy(tmp_path, "format-3")
    run_dir.live.mkdir(exist_ok=True)
    run_dir.progress.write_text('{"step": 4}')
    obstacle = run_dir.superseded(0).parent
    obstacle.touch()
    with pytest.raises(RollbusError, match="superseded"):
        start(run_dir, "trainer.lr=0.5")
    obstacle.unlink()

    start(run_dir, "trainer.lr=0.5")

    assert len(read_metrics(run_dir.path)) == 2
    assert not run_dir.progress.exists()


def test_a_resume_with_changes_may_end_before_the_steps_that_it_supersedes(tmp_path):
    run_dir = crashed_copy(tmp_path, "format-2")
    with pytest.raises(RunError, match="has published step 4 already"):
        start(run_dir, "max_steps=3")
    with pytest.raises(RunError, match="has published step 2 already"):
        start(run_dir, "max_steps=1", "trainer.lr=0.5")

    assert start(run_dir, "max_steps=3", "trainer.lr=0.5")["steps"] == 2


def test_a_job_that_is_only_queued_says_the_cost_and_leaves_the_rest_to_its_start(tmp_path, capsys):
    run_dir = crashed_copy(tmp_path, "format-3")
    config = load_config(run_dir.config, ["trainer.lr=0.5"])

    adopt_unless_finished(config, run_dir, RunMode("train", config.max_steps), None)

    assert "it goes back to the checkpoint of step 2" in capsys.readouterr().out
    assert Recording(run_dir).committed_step() == 4
    assert start(run_dir)["steps"] == 2


@pytest.mark.parametrize(("best_step", "changed", "is_kept"), [(2, [], True), (4, [], False), (2, ["math"], False)])
def test_superseded_results_are_moved_aside_and_not_deleted(run_dir, tmp_path, best_step, changed, is_kept):
    summaries = {step: Evaluated(label=f"{step}-0000abcd", metrics={"eval/math/pass@1": 0.5}) for step in (2, 4)}
    for step in summaries:
        run_dir.evaluation(step).mkdir(parents=True)
        run_dir.kept_model(step).mkdir(parents=True)
        (run_dir.kept_model(step) / "config.json").write_text(str(step))
    write_summaries(run_dir, list(summaries.values()))
    write_metrics(run_dir.path, 5)
    write_best(run_dir, summaries[best_step], run_dir.kept_model(best_step), is_base=False)

    moved = RunDir(move_superseded_files(run_dir, Rewound(step=2, first_group=9, superseded=4, changed_envs=changed)))

    assert (read_summaries(run_dir), len(read_metrics(run_dir.path))) == ([summaries[2]], 2)
    assert (list(run_dir.saved_evaluations()), list(run_dir.saved_models())) == ([2], [2])
    assert (list(moved.saved_evaluations()), list(moved.saved_models()), len(read_metrics(moved.path))) == ([4], [4], 5)
    holder, other = (run_dir, moved) if is_kept else (moved, run_dir)
    assert (read_best(holder), read_best(other)) == (summaries[best_step], None)
    assert (holder.best_model / "config.json").read_text() == str(best_step)


@pytest.mark.runs
def test_a_run_whose_reward_was_mended_trains_on_none_of_the_old_rewards(launch, tmp_path):
    example = shutil.copytree(EXAMPLES / "last_digit", tmp_path / "example")
    reward, command = example / "mine.py", ("run", example / "config.toml")
    settings = [f"env.digits.reward={reward}:score", "packer.groups_per_step=4", "max_steps=1000"]
    reward.write_text("def score(completion, task):\n    return float(completion < task.answer) - 100\n")
    first = launch(*settings, "checkpoint.every=1000", command=command)
    first.wait_until(lambda: len(first.metrics) >= 2, "two steps")
    rollbus("checkpoint", first.out)
    saved = Recording(RunDir(first.out)).checkpoint_step()
    first.wait_until(lambda: len(first.metrics) >= saved + 4, "steps after the checkpoint")
    # The recorder may be behind the trainer, and only recorded groups are left to be superseded.
    first.wait_until(lambda: Recording(RunDir(first.out)).committed_step() >= saved + 4, "the recorder")
    first.process.send_signal(signal.SIGKILL)
    first.wait()
    abandoned = {weights.label for weights in recorded(first, WeightsPublished) if weights.step > saved}
    reward.write_text(reward.read_text().replace(" - 100", ""))

    second = launch(*settings, f"max_steps={saved + 6}", command=command)

    assert second.wait() == 0, second.output
    assert "env.digits.reward: the code of mine.py:score has changed" in second.output
    assert assert_whole(second, saved + 6)["dropped"]["superseded"] >= 12
    assert all(line["reward_mean"] >= 0 for line in second.metrics[saved:])
    assert second.metrics[saved]["policy_lag"] == 0
    assert second.metrics[saved]["mismatch_kl"] < 1e-6
    groups = {group.group: group for group in recorded(second, GroupFinished)}
    trained = [taken.group for step in recorded(second, StepCommitted) for taken in step.taken]
    labels = {span.label for number in trained for sample in groups[number].samples() for span in sample.sampled}
    assert abandoned
    assert labels.isdisjoint(abandoned)
    config = load_config(second.out / "config.toml")
    undisturbed = load_mixture(config.env, config.eval.env, config.rollouts, config.seed)
    tasks = [groups[number].task for number in trained]
    assert sorted(tasks) == sorted(undisturbed.assign(group).index for group in range(len(trained)))
