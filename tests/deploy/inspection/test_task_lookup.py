"""A row has the task that was sampled, or none, whatever has happened to the task's file."""

import copy
import json
import shutil

import pytest

from deploy.forking.lineage import copy_identity
from schemas.config.loading import dump_shareable_config
from schemas.events import Parent, RunConfigured
from schemas.runtime.run_dir import RunDir
from tests.deploy.inspection.written_run import CONFIG, TASKS, WrittenRun
from tests.deploy.launching import rollbus
from tests.recording.test_format_3 import FORMAT_3

EVALUATED_APART = CONFIG.replace("env.sums", "eval.env.sums") + '[env.other]\ntype = "reverse_digits"'


def tasks_of(rows, kind="train"):
    """By task, the distinct (prompt, answer, level) of its rows."""
    found = {}
    for row in rows:
        if row["kind"] == kind:
            level = row["fields"] and json.loads(row["fields"])["extra_info"]["level"]
            found.setdefault(row["task"], set()).add((row["prompt"], row["answer"], level))
    return found


def edited():
    tasks = copy.deepcopy(TASKS)
    tasks[0]["prompt"], tasks[1]["answer"], tasks[3]["extra_info"]["level"] = "98", "mended", "harder"
    return tasks


def test_an_edit_costs_exactly_the_parts_that_it_changed(run, export):
    run.write_tasks(edited())

    rows, warnings = export(run.path)

    assert tasks_of(rows) == {
        0: {(None, None, None)},
        1: {("11", None, None)},
        2: {("22", "4", "easy")},
        3: {("33", "6", None)},
        4: {("44", "8", "easy")},
    }
    assert warnings.count("some tasks of env.sums have changed") == 1


def test_without_each_tasks_checksum_a_part_is_left_out_in_every_task(run, export):
    run.dir.task_digests.unlink()
    assert export(run.path)[1] == ""
    run.write_tasks([*TASKS[:6], TASKS[6] | {"answer": "mended"}])

    assert tasks_of(export(run.path)[0])[0] == {("00", None, None)}


@pytest.mark.parametrize("tasks", [None, TASKS[:1]], ids=["deleted", "shortened"])
def test_tasks_that_are_gone_leave_what_the_run_itself_recorded(run, export, tasks):
    run.write_tasks(tasks) if tasks else run.tasks_file.unlink()

    rows, warnings = export(run.path)

    assert tasks_of(rows)[1] == {(None, None, None)}
    assert tasks_of(rows)[2] == {("22", "4", "easy"), (None, None, None)}  # One of its drops kept the task.
    assert tasks_of(rows, "eval")[5] == {(None, "10", None)}
    assert "env.sums" in warnings


def test_the_reward_need_not_exist_any_more(run, export):
    run.dir.config.write_text(CONFIG + 'reward = "gone.py:reward"\n')

    assert tasks_of(export(run.path)[0])[1] == {("11", "2", "hard")}


def test_without_checksums_the_recorded_text_must_hold_the_prompt(run, export):
    run.dir.identity.unlink()
    run.write_tasks([TASKS[1], TASKS[0], *TASKS[2:]])

    rows, warnings = export(run.path)

    found = tasks_of(rows)
    assert (found[0], found[1], found[3]) == ({(None, None, None)}, {(None, None, None)}, {("33", "6", "hard")})
    assert "no checksums" in warnings


def test_the_directory_of_an_evaluation_checks_prompts_and_answers(tmp_path, export):
    run = WrittenRun(tmp_path, config=EVALUATED_APART)
    run.evaluate({0: 1.0, 1: 1.0, 2: 0.0})
    shutil.rmtree(run.dir.recording)
    run.dir.identity.unlink()
    run.write_tasks(edited())

    found = tasks_of(export(run.path)[0], "eval")

    assert found == {0: {(None, "0", None)}, 1: {(None, "2", None)}, 2: {("22", "4", "easy")}}


def test_an_evaluation_from_before_a_resume_changed_its_tasks_does_not_get_the_new_ones(tmp_path, export):
    run = WrittenRun(tmp_path, config=EVALUATED_APART)
    run.evaluate({0: 1.0, 2: 0.0})
    run.write_tasks(edited())
    run.write_identity()

    assert tasks_of(export(run.path)[0], "eval") == {0: {(None, "0", None)}, 2: {("22", "4", "easy")}}


def test_the_steps_before_a_fork_to_another_file_have_the_parents_tasks(tmp_path, export):
    run = WrittenRun(tmp_path)
    run.finish(1, [(0.0, "1"), (0.0, "1")])
    run.commit()
    copy_identity(run.dir, RunDir(run.path / "lineage" / "step_000001"))
    (tmp_path / "new.jsonl").write_text("".join(json.dumps(task) + "\n" for task in edited()))
    run.dir.config.write_text(CONFIG.replace("tasks.jsonl", "new.jsonl"))
    configured = RunConfigured(toml=dump_shareable_config(run.write_identity()))
    run.go_back(1, parent=Parent(run_id="parent", path="/runs/parent"), then=[configured])
    run.finish(1, [(0.0, "1"), (0.0, "1")])
    run.commit()

    rows, warnings = export(run.path)

    assert [(row["step"], row["answer"]) for row in rows[::2]] == [(1, "2"), (2, "mended")]
    assert warnings == ""
    lines = rollbus("inspect", run.path, "--task", 1).splitlines()
    assert (lines[2], lines[4]) == ("  answer: 'mended'", "  the task was then: prompt '11', answer '2'")
    assert len(lines) == 7
    shutil.rmtree(run.path / "lineage")
    assert [row["answer"] for row in export(run.path)[0][::2]] == ["2", "mended"]


def test_a_real_fork_that_mends_answers_does_not_show_them_for_its_parents_steps(tmp_path, export):
    parent = shutil.copytree(FORMAT_3, tmp_path / "parent")
    of_parent, _ = export(parent)
    code = parent / "one_bad_task.py"
    mended = tmp_path / "mended.py"
    mended.write_text(code.read_text().replace("answer=str(number)", "answer=str(number + number % 2)"))
    rollbus(
        "fork", parent, "--step", 2, "--out", tmp_path / "fork", "--no-run", f"--set=env.tasks.type={mended}:OneBadTask"
    )
    code.unlink()

    rows, warnings = export(tmp_path / "fork")

    trained = [row for row in rows if row["trained"]]
    shared = [row for row in of_parent if row["trained"] and row["step"] <= 2]
    assert len(trained) == 32
    assert trained == [row | {"answer": None} if row["task"] % 2 else row for row in shared]
    assert "some tasks of env.tasks through step 2 have changed" in warnings
    assert f"forked from {parent} at step 2" in rollbus("inspect", tmp_path / "fork")
