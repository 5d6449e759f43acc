"""`rollbus fork --no-run`: what the new directory holds, what is said, and what is refused. Nothing here trains."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from benchmarks.history.building import Shape, build
from bus.payload_files import PayloadFiles
from bus.recording.catch_up import require_caught_up, steps_to_catch_up
from bus.recording.evaluations import read_summaries
from bus.recording.history import History
from bus.recording.reader import Recording
from bus.recording.segments import Record
from bus.recording.writer import RecordingWriter
from bus.task_rewards import TaskRewards
from consumers.recorder.refill import plan_refill
from deploy.forking.replay_config import cost_lines, plan_replays
from deploy.startup.prepare import LauncherLock, prepare_run
from deploy.startup.rewinding import configured_event
from schemas import events
from schemas.config.loading import dump_config, load_config
from schemas.errors import RunError
from schemas.runtime.live import ProcessEntry, write_processes
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from schemas.task_order import TaskOrder
from tests.deploy.launching import files_under, read_metrics, rollbus

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture
def parent(tmp_path):
    """Eight steps of four groups at a lag of 1, with checkpoints of steps 2 and 6."""
    return build(RunDir(DATA / "format-3"), tmp_path / "parent", Shape(8, 4, drops=False, checkpoints={2, 6}))


def copy_of(name, tmp_path):
    return RunDir(shutil.copytree(DATA / name, tmp_path / name))


def fork(parent, step, *overrides, out="fork", code=0):
    """Return the fork and the command's output."""
    made = RunDir(parent.path.with_name(out))
    settings = (f"--set={each}" for each in overrides)
    output = rollbus("fork", parent.path, "--step", step, "--out", made.path, "--no-run", *settings, code=code)
    assert not list(made.path.parent.glob(".*draft"))
    return made, output


def refusal(parent, step, *overrides):
    made, output = fork(parent, step, *overrides, code=2)
    assert not made.path.exists()
    return output


def books(run_dir):
    return json.loads(rollbus("audit", run_dir.path, "--json"))


def history_of(run_dir, kind=object):
    return [record.event for _, record in Recording(run_dir).history() if isinstance(record.event, kind)]


def append(run_dir, *made):
    writer = RecordingWriter(Recording(run_dir))
    writer.append(Record(0, event) for event in made)
    writer.sync()


def resume_with(run_dir, step, *overrides):
    """Record that the steps after `step` were trained again with other settings, as releases before format 4 did."""
    config = load_config(run_dir.config, overrides)
    run_dir.config.write_text(dump_config(config))
    append(run_dir, configured_event(config), *history_of(run_dir, events.StepTrained)[step:])


def test_a_fork_has_the_history_through_its_step_in_its_parents_files(parent):
    before = files_under(parent.path)

    made, output = fork(parent, 4, "trainer.lr=0.5")

    assert files_under(parent.path) == before
    assert (
        "2 steps must be trained again on the recorded rollouts: steps 3 to 4, from the checkpoint of step 2" in output
    )
    assert f"rollbus submit {made.config} --out {made.path}" in output
    for folder in "payloads", "checkpoints":
        files = [path for path in (made.path / folder).rglob("*") if path.is_file()]
        assert files
        assert all(path.samefile(parent.path / made.relative(path)) for path in files)
    assert (made.recording / "000001.log").samefile(parent.recording / "000001.log")
    assert made.run_id != parent.run_id
    assert made.credential != parent.credential
    (rewound,) = history_of(made, events.Rewound)
    assert rewound.parent == events.Parent(run_id=parent.run_id, path=str(parent.path))
    assert rewound.changes == ["trainer.lr: 0.002 -> 0.5"]

    shutil.rmtree(parent.path)

    assert books(made) == {
        "steps": 4,
        "opened": 20,
        "trained": 16,
        "dropped": {"superseded": 4},
        "pending": 0,
        "trained_twice": 0,
    }
    assert [line["step"] for line in read_metrics(made.path)] == [1, 2, 3, 4]
    assert list(made.saved_checkpoints()) == [2]
    assert rollbus("export", made.path, "--step", 4)


def test_what_a_live_parent_appends_is_no_part_of_the_fork_with_or_without_its_index(parent):
    made, _ = fork(parent, 8)
    history = history_of(made)

    append(parent, events.GroupsOpened(worker="late", groups=[36, 37]), events.RunFinished(step=8))
    with (parent.recording / "000001.log").open("ab") as segment:
        segment.write(b"half a record")

    assert history_of(made) == history
    made.recording_index.unlink()
    assert history_of(made) == history
    assert Recording(made).ledger().opened == 36


def test_the_tasks_that_were_pending_come_first_unless_the_tasks_are_others(parent):
    def next_draws(made):
        order = TaskOrder(Recording(made).ledger().task_order.stages)
        return [order.draw(group) for group in range(20, 26)]

    same, _ = fork(parent, 4)
    other, output = fork(parent, 4, "env.tasks.type=reverse_digits", out="other")

    assert next_draws(same) == [("tasks", draw) for draw in range(16, 22)]
    assert next_draws(other) == [("tasks", draw) for draw in range(6)]
    assert history_of(other, events.Rewound)[0].changed_envs == ["tasks"]
    assert "env.tasks: the run has" in output


@pytest.mark.parametrize("step", [0, 2, 6])
def test_a_fork_that_has_its_checkpoint_launches_as_a_run_in_which_nothing_has_changed(parent, step, capsys):
    made, output = fork(parent, step, "seed=5", "sampling.temperature=0.7", "trainer.loss.type=cispo")
    config, end = load_config(made.config), Recording(made).segments.end()

    with LauncherLock(made) as lock:
        assert prepare_run(config, made, resolve_mode(made, config.max_steps), lock)

    assert "no step must be trained again" in output
    assert Recording(made).segments.end() == end
    assert books(made)["steps"] == Recording(made).ledger().totals.step == step
    require_caught_up(Recording(made))


def test_a_fork_without_the_checkpoint_of_its_step_is_not_for_services_started_by_hand(parent):
    made, _ = fork(parent, 4)

    assert steps_to_catch_up(Recording(made)) == range(3, 5)
    with pytest.raises(RunError, match="has no checkpoint of that step"):
        require_caught_up(Recording(made))


def test_a_fork_of_a_fork_has_the_settings_and_the_tasks_of_its_own_step(parent):
    first, _ = fork(parent, 6, "trainer.lr=0.5", "env.tasks.type=reverse_digits")
    shutil.rmtree(parent.path)

    earlier, output = fork(first, 3, out="earlier")
    same, _ = fork(first, 6, "seed=1", out="same")

    assert load_config(earlier.config).trainer.lr == 0.002
    assert "with no change" in output
    assert "the fork leaves out what the parent changed after step 3" in output
    assert "step 3, from the checkpoint of step 2" in output
    assert [each.changed_envs for each in history_of(earlier, events.Rewound)] == [[]]
    assert load_config(same.config).trainer.lr == 0.5
    assert [each.changes[0] for each in history_of(same, events.Rewound)][1:] == ["seed: 0 -> 1"]
    assert (books(earlier)["steps"], books(same)["steps"]) == (3, 6)


def test_a_fork_takes_over_changed_settings_and_ends_a_pause_and_joined_engines(parent):
    made = [
        events.SettingChange(step=3, key="trainer.lr", value=0.25, configured=0.002),
        events.SettingChange(step=10, key="trainer.lr", value=0.75, configured=0.002),
    ]
    roster = events.RosterChanged(engines=[events.JoinedEngine(name="far", url="http://127.0.0.1:1")])
    last = history_of(parent, events.StepCommitted)[-1]
    manifest = replace(last, taken=[], totals=replace(last.totals, step=9))
    trained = events.StepTrained(step=9, metrics={"step": 9})
    append(parent, events.SettingsChanged(changes=made), events.PauseSet(paused=True), roster, manifest, trained)

    forked, _ = fork(parent, 9)

    ledger = Recording(forked).ledger()
    assert load_config(forked.config).trainer.lr == 0.25
    assert (ledger.settings.changes, ledger.paused, ledger.roster.engines) == ([], False, [])


def test_steps_are_trained_again_with_their_own_settings_on_the_forks_hardware(parent):
    resume_with(parent, 3, "trainer.lr=0.25")
    hardware = ["trainer.ranks=2", "trainer.context_parallel=2", "bus.spill_bytes=7"]

    made, output = fork(parent, 5, "trainer.lr=0.5", "seed=9", "sampling.temperature=0.5", *hardware)

    recording = Recording(made)
    replays = plan_replays(recording, steps_to_catch_up(recording), load_config(made.config))
    assert [(each.steps, each.config.trainer.lr) for each in replays] == [(range(3, 4), 0.002), (range(4, 6), 0.25)]
    for config in (each.config for each in replays):
        assert (config.seed, config.sampling.temperature, config.max_sample_tokens) == (0, 1, 8192)
        assert (config.trainer.ranks, config.bus.spill_bytes) == (2, 7)
    assert "in 2 replays" in output
    assert output.count("may not be exact: trainer.ranks was 1 and is now 2") == 1


def test_an_edited_loss_and_a_gpu_are_reasons_not_to_promise_an_exact_result(parent, tmp_path):
    (tmp_path / "loss.py").write_text("def loss(tokens, config):\n    return 1\n")
    resume_with(parent, 0, f"trainer.loss.type={tmp_path}/loss.py:loss")
    exact, output = fork(parent, 3)
    assert "the result is exact" in output
    replays = plan_replays(Recording(exact), range(3, 4), load_config(exact.config))
    assert "a GPU's kernels" in list(cost_lines(Recording(exact), replays, on_gpus=True))[-1]

    (tmp_path / "loss.py").write_text("def loss(tokens, config):\n    return 2\n")
    _, output = fork(parent, 3, out="edited")

    assert "may not be exact: the code of trainer.loss.type has changed" in output
    assert "is exact" not in output


def test_a_path_in_an_override_begins_at_the_working_directory(parent, tmp_path, monkeypatch):
    for folder in parent.path, tmp_path:
        (folder / "advantage.py").write_text("def same(rewards):\n    return rewards\n")
    monkeypatch.chdir(tmp_path)

    made, _ = fork(parent, 2, "packer.advantage=advantage.py:same")

    assert load_config(made.config).packer.advantage == f"{tmp_path}/advantage.py:same"


def test_a_fork_keeps_private_settings_and_gets_a_dashboard_run_of_its_own(parent):
    wandb = 'monitor.wandb={project="p", name="n", run_id="r", mode="shared"}'
    resume_with(parent, 8, "slurm.setup=['export KEY=secret']", wandb)

    made, _ = fork(parent, 2)

    config = load_config(made.config)
    assert config.slurm.setup == ("export KEY=secret",)
    assert config.monitor.wandb.model_dump(exclude_defaults=True) == {"project": "p"}
    assert "secret" not in str(history_of(made, events.Rewound | events.RunConfigured))


def test_a_damaged_checkpoint_gives_way_to_an_earlier_one(parent):
    (parent.checkpoint(6) / ".metadata").unlink()

    made, output = fork(parent, 7)

    assert f"the checkpoint of step 6 cannot be used: {parent.checkpoint(6)}/.metadata is missing" in output
    assert steps_to_catch_up(Recording(made)) == range(3, 8)
    assert list(made.saved_checkpoints()) == [2]


def test_damage_that_the_parent_once_reported_is_not_the_forks(parent):
    last = history_of(parent, events.StepCommitted)[-1]
    manifest = replace(last, taken=[], totals=replace(last.totals, step=9))
    report = events.DamageFound(path=parent.relative(parent.checkpoint(6)), problem="a bit is flipped")
    append(parent, report, manifest, events.StepTrained(step=9, metrics={"step": 9}))

    made, _ = fork(parent, 9)

    assert plan_refill(Recording(made), PayloadFiles(made)).damage == []


def test_without_any_checkpoint_a_fork_trains_from_the_start(parent):
    shutil.rmtree(parent.checkpoints)

    assert "steps 1 to 7, from the model that the run began with" in fork(parent, 7)[1]


def test_a_step_whose_rollouts_are_gone_is_refused_with_those_within_reach(tmp_path):
    parent = copy_of("format-1", tmp_path)
    history = History(parent)
    history.files.path(history.groups_of(3)[0].payload).unlink()

    assert "its rollouts are gone or damaged. Within reach: steps 0 to 2, step 4" in refusal(parent, 3)
    assert books(fork(parent, 4)[0])["steps"] == 4


def test_without_hard_links_the_files_are_copied_and_the_user_is_told(parent, monkeypatch):
    link = os.link

    def link_on_one_device(source, target):
        if Path(source).is_relative_to(parent.path):
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        link(source, target)

    monkeypatch.setattr(os, "link", link_on_one_device)

    made, output = fork(parent, 7)

    assert "(Invalid cross-device link), so they are copied" in output
    assert list(made.saved_checkpoints()) == [6]
    assert books(made)["steps"] == 7


@pytest.mark.parametrize(
    ("step", "overrides", "message"),
    [
        (9, [], "the last trained step in the recording of"),
        (4, ["max_steps=3"], "max_steps = 3 is before step 4"),
        (4, ["trainer.lora.rank=2"], "cannot change trainer.lora from off to on"),
        (4, ["trainer.train_only=['*.mlp.*']"], "cannot change trainer.train_only"),
        (4, ["inference.return_routed_experts=false", "trainer.replay_routes=false"], "have routes or none has"),
        (4, [f"model.name={DATA}/format-2/teacher"], "cannot have another model.name"),
        (4, ["trainer.rate=1"], "trainer.rate"),
        (4, ["env.tasks.type=nowhere.py:Env"], "there is no file"),
    ],
)
def test_what_the_weights_do_not_allow_is_refused(parent, step, overrides, message):
    assert message in refusal(parent, step, *overrides)


def test_at_step_0_a_fork_may_train_other_tensors(parent):
    assert load_config(fork(parent, 0, "trainer.lora.rank=2")[0].config).trainer.lora.rank == 2


@pytest.mark.parametrize(
    ("step", "overrides", "need"),
    [(0, [], "begins with them"), (2, ["trainer.loss.kl_coef=0.1"], "the reference of trainer.loss")],
)
def test_a_seed_that_draws_weights_which_no_checkpoint_holds_must_stay(parent, step, overrides, need):
    resume_with(parent, 0, "model.name=rollbus:tiny-moe")

    output = refusal(parent, step, "seed=1", *overrides)

    assert "the fork needs seed = 0" in output
    assert need in output


def test_the_engines_of_a_running_parent_are_not_the_forks_to_load(parent):
    resume_with(parent, 8, "inference.external={url='http://127.0.0.1:1', engines=['http://127.0.0.1:2']}")
    write_processes(parent, [ProcessEntry("trainer", "trainer", os.getpid(), None)])

    assert "the parent is running on http://127.0.0.1:2" in refusal(parent, 2)


def test_a_fork_goes_into_no_used_directory_and_not_into_its_parent(parent):
    made, _ = fork(parent, 2)
    before = files_under(made.path)

    assert f"or go on with `rollbus run {made.config}" in fork(parent, 6, code=2)[1]
    assert files_under(made.path) == before
    assert "must outlive" in rollbus("fork", parent.path, "--step=2", "--out", parent.path / "inner", code=2)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_run_of_an_earlier_format_can_be_forked(tmp_path, name, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # These runs keep their environment's code in their directory.
    parent = copy_of(name, tmp_path)
    before = files_under(parent.path)

    made, output = fork(parent, 3, "trainer.lr=0.5")

    assert files_under(parent.path) == before
    assert history_of(made, events.Rewound)[0].changes == ["trainer.lr: 0.002 -> 0.5"]
    assert "may not be exact: an earlier release" in output
    assert f"names a file in {parent.path}" in output
    assert books(made)["steps"] == 3
    assert read_metrics(made.path) == read_metrics(parent.path)[:3]
    assert read_summaries(made) == [each for each in read_summaries(parent) if each.step <= 3]
    (replay,) = plan_replays(Recording(made), range(3, 4), load_config(made.config))
    assert replay.config.trainer.lr == 0.002


def test_a_fork_can_leave_out_a_key_or_a_section(tmp_path):
    parent, out = copy_of("format-2", tmp_path), RunDir(tmp_path / "fork")
    command = "fork", parent.path, "--step=2", "--out", out.path, "--no-run"

    assert "--unset 'teacher.name.x': the run has no such" in rollbus(*command, "--unset=teacher.name.x", code=2)
    output = rollbus(*command, "--unset=teacher", "--unset=trainer.loss.distill_coef")

    config = load_config(out.config)
    assert (config.teacher, config.trainer.loss.distill_coef) == (None, 0)
    assert "trainer.loss.distill_coef: 0.5 -> 0" in output


def test_sampling_by_difficulty_knows_only_the_rewards_before_the_fork(tmp_path):
    parent = copy_of("format-2", tmp_path)
    made, _ = fork(parent, 2)
    table = TaskRewards(load_config(made.config).difficulty)

    table.load(made)

    shared = {(group.env, group.task) for group in history_of(made, events.GroupFinished)}
    every = {(group.env, group.task) for group in history_of(parent, events.GroupFinished)}
    assert {task for task in every if table.mean_reward(*task) is not None} == shared != every


def test_a_replay_is_no_parent_and_a_finished_one_names_fork(parent, tmp_path):
    replay = RunDir(tmp_path / "replay")
    rollbus("export", parent.path, "--step=3", "--bundle", "--out", replay.path)
    shutil.copytree(DATA / "format-3" / "model", replay.published_weights("3-0000abcd"))
    append(replay, events.WeightsPublished(label="3-0000abcd", path="weights/3-0000abcd"), events.RunFinished(step=3))

    output = rollbus("run", replay.config, "--out", replay.path, "--set=max_steps=30", code=2)

    assert "has ended at step 3 and cannot go on" in output
    assert "`rollbus fork DIR --step 3 --out NEW`" in output
    assert "fork the run itself" in refusal(replay, 3)
