"""A run's curves, and the marks on them."""

from pathlib import Path

from bus.recording.history import History
from deploy.inspection.curves import in_reading_order, read_curves
from deploy.inspection.marks import find_marks
from schemas import events as e
from schemas.runtime.run_dir import RunDir
from tests.deploy.inspection.written_run import WrittenRun

DATA = Path(__file__).parents[2] / "data"
DENSE = e.ModelAnnounced(layout=None, vocab_size=12, max_positions=None)


def fail(message):
    raise AssertionError(message)


def train(run, steps):
    for _ in range(steps):
        run.finish(0, [(1.0, "0")])
        run.commit()


def marks_of(run_dir):
    return [(mark.step, mark.kind) for mark in find_marks(History(run_dir), fail)]


def test_a_curve_has_each_steps_last_finite_value_and_a_dense_model_has_none_of_routing(tmp_path):
    run = WrittenRun(tmp_path)
    run.add(DENSE)
    for step, loss in (1, 0.5), (2, 0.25), (3, None), (2, 0.125):
        run.add(e.StepTrained(step=step, metrics={"step": step, "loss": loss, "mfu": None, "route_disagreement": 0}))

    curves = read_curves(History(run.dir), fail)

    assert curves.names() == ["loss"]
    assert curves.curve("loss") == ([1, 2], [0.5, 0.125])
    assert curves.curve("route_disagreement") == curves.curve("other") == ([], [])


def test_the_reward_comes_first_and_then_the_held_out_reward():
    names = ["reward_mean", "eval/a/reward_mean", "entropy", "env/a/turns", "eval/a.split/reward_mean"]

    assert in_reading_order(reversed(names)) == names


def test_a_restart_is_marked_where_training_went_on_and_a_rewind_is_no_restart(tmp_path):
    run = WrittenRun(tmp_path)
    run.add(DENSE)
    train(run, 3)
    run.add(DENSE, *(e.StepTrained(step=step, metrics={}) for step in (2, 3)))
    train(run, 1)
    run.add(DENSE)
    train(run, 3)
    run.go_back(6, "trainer.lr: 1 -> 2")
    run.add(DENSE)
    train(run, 1)

    assert marks_of(run.dir) == [(2, "restart"), (5, "restart"), (7, "change")]


def test_a_change_that_was_cancelled_has_no_mark(tmp_path):
    run = WrittenRun(tmp_path)
    kept, cancelled = (e.SettingChange(step=step, key="trainer.lr", value=step) for step in (2, 5))
    run.add(e.SettingsChanged(changes=[kept, cancelled]), e.SettingsChanged(changes=[kept]))

    assert marks_of(run.dir) == [(2, "change")]


def test_recorded_runs_have_their_marks():
    assert marks_of(RunDir(DATA / "format-3")) == [(3, "change"), (3, "restart")]
    assert marks_of(RunDir(DATA / "format-4")) == [(3, "change"), (3, "change"), (5, "change"), (6, "fork")]
