"""`rollbus report`, on written and on recorded runs."""

import html
import re
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from bus.recording.segments import Record
from deploy.cli.main import main
from deploy.inspection.charts import Line, Rule, line_chart
from schemas import events as e
from tests.deploy.inspection.written_run import CONFIG, TASKS, WrittenRun
from tests.deploy.launching import rollbus

DATA = Path(__file__).parents[2] / "data"
CHARTED = {
    "Reward": "env/sums/reward_mean",
    "Entropy": "entropy",
    "Sampled tokens in a rollout": "completion_tokens",
    "Share of rollouts out of tokens": "hit_max_tokens",
    "Gradient norm": "grad_norm",
    "Loss": "loss",
    "Learning rate": "lr",
    "Share of tokens clipped": "clip_fraction",
    "KL from the policy to the reference": "ref_kl",
    "KL from the policy to the teacher": "teacher_kl",
    "KL from the engines to the trainer": "mismatch_kl",
    "Share of routers that would choose otherwise": "route_disagreement",
    "Lag, in steps": "policy_lag",
    "Share of samples cut by the packer": "truncated",
    "Seconds of a step": "step_s",
    "Reward part acc, in sums": "env/sums/acc",
}


class MeasuredRun(WrittenRun):
    """A written run whose next step has `metrics`."""

    metrics = None

    def add(self, *events):
        is_measured = self.metrics is not None and isinstance(events[0], e.StepTrained)
        super().add(*([e.StepTrained(step=events[0].step, metrics=self.metrics)] if is_measured else events))


def trained_run(folder, *steps, config=CONFIG):
    """A run with a step for each mapping of metrics."""
    folder.mkdir(exist_ok=True)
    run = MeasuredRun(folder, config=config)
    for metrics in steps:
        run.metrics = metrics
        run.finish(3, [(1.0, "6"), (0.0, "7")])
        run.commit()
    run.metrics = None
    return run


def report(*directories):
    return Path(rollbus("report", *directories).strip()).read_text()


def cards(page):
    """By title, the markup of each card."""
    return {html.unescape(title).strip(): body for title, body in re.findall(r"<h2>([^<]*)(.*?)</section>", page, re.S)}


def lines(card):
    """The values of each line of a chart by step, in the order of the legend."""
    drawn = re.findall(r"<g color=.*?</g>", card, re.S)[::-1]
    return [{int(step): float(value) for step, value in re.findall(r"step (\d+): (.*?)<", each)} for each in drawn]


def marks(card):
    return re.findall(r'<text x="([\d.]+)%" y="-4">(\w+)<', card)


def text(markup):
    return " ".join(html.unescape(re.sub(r"<.*?>", " ", markup)).split())


def test_each_chart_draws_its_own_metric(tmp_path):
    steps = [{metric: 10 * number + step for number, metric in enumerate(CHARTED.values())} for step in (1, 2)]
    run = trained_run(tmp_path, *(each | {"env/sums/turns": 1} for each in steps))

    found = {title: lines(card) for title, card in cards(report(run.path)).items() if "<polyline" in card}

    assert found == {title: [{1: steps[0][metric], 2: steps[1][metric]}] for title, metric in CHARTED.items()}


def test_a_dense_model_has_nothing_about_experts(tmp_path):
    run = trained_run(tmp_path, {"route_disagreement": 0.0, "mismatch_kl": 0.5})
    run.add(e.ModelAnnounced(layout=None, vocab_size=12, max_positions=None))

    found = cards(report(run.path))

    assert list(found) == ["KL from the engines to the trainer", "Timeline", "Best rollouts", "Worst rollouts"]


def test_a_rollout_has_its_tasks_answer_as_text_unless_the_task_has_changed(tmp_path):
    run = WrittenRun(tmp_path, tasks=[*TASKS[:3], {"prompt": "33", "answer": "<b>6</b>"}])
    run.finish(3, [(1.0, "6"), (0.0, "7")], metrics={"acc": [1.0, 0.25]})
    run.commit()

    worst = text(cards(report(run.path))["Worst rollouts"])
    assert worst.endswith("reward 0 acc 0.25, step 1, sums task 3, group 0, rollout 1 33= 7 expected answer <b>6</b>")
    assert "expected answer" not in report(run.path, "--no-tasks")

    run.write_tasks(TASKS)
    result = CliRunner().invoke(main, ["report", str(run.path)])
    assert "some tasks of env.sums have changed" in result.stderr
    assert "expected answer" not in run.dir.report.read_text()


def test_a_restart_and_a_setting_are_marked_and_the_last_step_is_the_steered_one(tmp_path):
    run = trained_run(tmp_path, *[{"loss": 1}] * 4)
    run.add(e.StepTrained(step=4, metrics={"loss": 2}))
    changes = [
        e.SettingChange(step=2, key="trainer.lr", value=0.5),
        e.SettingChange(step=5, key="max_steps", value=20, configured=9),
    ]
    run.add(e.SettingsChanged(changes=changes))

    page = report(run.path)

    assert lines(cards(page)["Loss"]) == [{1: 1, 2: 1, 3: 1, 4: 2}]
    assert marks(cards(page)["Loss"]) == [("37.5", "S"), ("87.5", "R")]
    assert "S before step 2 set trainer.lr = 0.5 from step 2" in text(cards(page)["Marks on the charts"])
    assert "steps 4 of 20" in text(page)


def test_the_checkpoint_that_a_replay_starts_from_has_no_time(tmp_path):
    run = WrittenRun(tmp_path)
    run._writer.append([Record(0, e.CheckpointSaved(step=0, path="checkpoints/step_000000"))])
    for _ in range(2):
        run.finish(3, [(1.0, "6"), (0.0, "7")])
        run.commit()

    timeline = text(cards(report(run.path))["Timeline"])

    assert timeline == "steps step 1 step 2 0:00:00 0:00:01 0:00:02 0:00:03 0:00:04"
    assert rollbus("inspect", run.path).splitlines()[0].strip() == "checkpoint at step 0"


def test_a_damaged_payload_costs_only_its_own_rollouts(tmp_path):
    run = WrittenRun(tmp_path)
    damaged, _ = (run.finish(task, [(1.0, "6"), (0.0, "7")]) for task in (2, 3))
    run.commit()
    path = run.files.path(damaged.payload)
    path.write_bytes(bytes(path.stat().st_size))

    result = CliRunner().invoke(main, ["report", str(run.path)])

    assert (result.exit_code, result.stderr.count("is damaged")) == (0, 1)
    assert re.findall(r"task \d", cards(run.dir.report.read_text())["Best rollouts"]) == ["task 3"]


def test_a_part_of_one_reward_that_is_named_like_a_pass_rate_gets_a_column(tmp_path):
    run = trained_run(tmp_path)
    metrics = {"eval/a/tasks": 2, "eval/a/pass@1": 0.25, "eval/b/tasks": 3, "eval/b/pass@1": 0.5, "eval/b/pass@10": 1}
    run.add(e.Evaluated(label="0-0000abcd", metrics=metrics))

    table = text(cards(report(run.path))["Evaluation of step 0"])

    assert table.endswith("environment tasks reward pass@1 pass@10 a 2 none 0.250 b 3 none 0.500 1.000")


def test_a_recorded_fork_has_its_marks_and_its_expert_load(tmp_path):
    found = cards(report(shutil.copytree(DATA / "format-4", tmp_path / "fork")))

    assert [letters for _, letters in marks(found["Learning rate"])] == ["S", "S", "F"]
    assert "F before step 6 forked from" in text(found["Marks on the charts"])
    assert "layer 1, expert 0" in found["Expert load by layer"]


def test_several_runs_are_laid_over_each_other_with_the_settings_that_differ(tmp_path, monkeypatch):
    first = trained_run(tmp_path / "a", {"reward_mean": 0.1, "ref_kl": 3}, {"reward_mean": 0.2, "ref_kl": 4})
    second = trained_run(tmp_path / "<b>", {"reward_mean": 0.5}, config=f"{CONFIG}\n[trainer]\nlr = 0.25")
    monkeypatch.chdir(tmp_path)

    assert rollbus("report", first.path, second.path) == "comparison.html\n"

    page = (tmp_path / "comparison.html").read_text()
    found = cards(page)
    assert lines(found["Reward"]) == [{1: 0.1, 2: 0.2}, {1: 0.5}]
    assert lines(found["KL from the policy to the reference"]) == [{1: 3, 2: 4}]
    assert text(found["Reward"]).startswith("━ a/run ━ <b>/run")
    settings = re.findall(r"<tr><th>([\w.]+)</th><td>(.*?)</td><td>(.*?)</td>", found["Settings that differ"])
    assert {key: value for key, _, value in settings if key != "env.sums.tasks"} == {"trainer.lr": "0.25"}
    assert "<script" not in page
    assert not first.dir.report.exists()


def test_a_directory_that_is_given_twice_is_one_run_and_one_that_is_no_run_is_named(tmp_path):
    run = trained_run(tmp_path)

    assert rollbus("report", run.path, run.path / ".." / "run") == f"{run.dir.report}\n"
    assert "No step has been trained yet" in run.dir.report.read_text()
    assert str(tmp_path / "absent") in rollbus("report", run.path, tmp_path / "absent", code=2)


def test_curves_that_have_no_room_are_counted(tmp_path):
    run = trained_run(tmp_path, {f"env/sums/part{number}": 1 for number in range(100)})

    page = report(run.path)

    assert page.count("<polyline") + int(re.search(r"no room for (\d+) more", page)[1]) == 100


@pytest.mark.parametrize("values", [[0, 0], [-1e20, -1e20], [5e-324, 0], [-1.7e308, 1.7e308], [1e-15, 3e-15]])
def test_any_finite_values_fit_the_plot(values):
    chart = line_chart("title", [Line("name", list(enumerate(values)), 0)], [], 1)

    assert all(0 <= y <= 100 for _, y, _ in chart.series[0].places)
    assert len({label for _, label in chart.y_ticks}) == len(chart.y_ticks) > 1


def test_marks_that_are_close_keep_their_lines_and_share_their_letters():
    rules = [Rule(step, "R", "", None) for step in (10, 11, 50, 101)]

    chart = line_chart("title", [Line("name", [(100, 1)], 0)], rules, 100)

    assert [place for place, _ in chart.rules] == [9.5, 10.5, 49.5]
    assert chart.letters == [(9.5, rules[:2]), (49.5, rules[2:3])]


def test_a_long_curve_is_thinned_and_keeps_its_spike():
    points = [(step, 9.0 if step == 7777 else 1.0) for step in range(1, 20001)]

    (series,) = line_chart("title", [Line("name", points, 0)], [], 20000).series

    assert len(series.places) <= 400
    assert "step 7777: 9" in [words for _, _, words in series.places]
