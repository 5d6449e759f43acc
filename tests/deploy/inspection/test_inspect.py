"""`rollbus inspect` of a task, an engine, and the changes to a run."""

import json
import shutil

import pytest
from msgspec.structs import replace

from bus.recording.fates import fates
from bus.recording.history import History
from bus.recording.segments import Segments
from schemas import events as e
from schemas.events.roster import Departure
from tests.deploy.inspection.written_run import CONFIG, WrittenRun, sample
from tests.deploy.launching import rollbus
from tests.recording.test_format_3 import FORMAT_3


def inspect(run, *options):
    return json.loads(rollbus("inspect", run.path, *options, "--json"))


def attempts(view, *names):
    return [tuple(each[name] for name in names) for each in view["attempts"]]


def test_a_task_is_followed_through_training_drops_and_rewinds(run):
    assert attempts(inspect(run, "--task", 3), "step", "group", "fate", "rewards", "engines") == [
        (2, 3, "trained", [0.5, 0.0], ["spot-0"]),
        (3, 7, "superseded", [1.0, 1.0], ["spot-0"]),
    ]
    assert attempts(inspect(run, "--task", 2), "step", "fate") == [(1, "env_failed"), (2, "timeout"), (3, "superseded")]
    assert attempts(inspect(run, "--task", 4), "step", "fate") == [(2, "skipped_easy"), (None, "pending")]


def test_a_resume_that_changed_the_reward_stands_among_a_tasks_attempts(tmp_path):
    run = WrittenRun(tmp_path)
    for _ in range(2):
        run.finish(1, [(0.0, "1"), (0.0, "1")])
        run.commit()
    run.go_back(1, changed_envs=["sums"])
    run.finish(1, [(1.0, "1"), (1.0, "1")])

    trained, superseded, change, pending = rollbus("inspect", run.path, "--task", 1).splitlines()[3:-1]

    assert (trained.endswith("trained"), "superseded" in superseded, pending.endswith("pending")) == (True, True, True)
    assert change.endswith("of sums changed after step 1")


def test_a_held_out_task_is_followed_through_its_evaluations_and_the_hint_works(run):
    view = inspect(run, "--task", 6, "--env", "sums")
    hint = rollbus("inspect", run.path, "--task", 5).splitlines()[-1]

    assert (view["prompt"], view["answer"]) == ("66", "12")
    assert attempts(view, "step", "fate", "sampled_tokens") == [(0, "evaluated", [2]), (3, "reward_timeout", [])]
    assert "'77'" in rollbus(*hint.partition(": rollbus ")[2].split())


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--task", 99], "neither sampled nor evaluated task 99 of sums"),
        (["--task", 1, "--env", "sum"], "no environment sum; it has sums"),
        (["--task", 1, "--step", 1], "or --task, or --engine"),
        (["--env", "sums"], "--env needs --task or --eval"),
        (["--engine", "spot"], "no engine spot; it has had engine-0, engine-1, spot-0"),
        (["--engine", "spot-0", "--eval"], "does not record its engines"),
    ],
)
def test_what_cannot_be_shown_is_refused_with_what_can(run, options, said):
    assert said in rollbus("inspect", run.path, *options, code=2)


def test_a_task_needs_its_environment_named_if_there_are_several(tmp_path):
    run = WrittenRun(tmp_path, config=CONFIG + '[env.other]\ntype = "reverse_digits"')
    run.finish(1, [(0.0, "1"), (0.0, "1")])
    run.finish(1, [(1.0, "1"), (1.0, "1")], env="other")

    assert "one of sums, other" in rollbus("inspect", run.path, "--task", 1, code=2)
    assert attempts(inspect(run, "--task", 1, "--env", "other"), "group") == [(1,)]


def test_an_engine_is_compared_with_the_others_in_its_own_steps_and_the_fork_is_before_its_first(run):
    view = inspect(run, "--engine", "spot-0")

    assert (view["first_step"], view["last_step"], view["superseded_groups"]) == (2, 2, 1)
    assert view["fork"] == f"rollbus fork {run.path} --step 1 --out NEW"
    assert [(side["rollouts"], side["reward_mean"], side["dropped"]) for side in (view["own"], view["others"])] == [
        (2, 0.25, {}),
        (2, 0.5, {"stale": 1}),
    ]
    assert view["fork"] in rollbus("inspect", run.path, "--engine", "spot-0")
    assert inspect(run, "--engine", "engine-1")["own"]["dropped"] == {"env_failed": 1}


def test_only_rollouts_that_were_trained_on_make_an_engines_first_step(tmp_path):
    run = WrittenRun(tmp_path)
    run.add(e.EnginesReported(engines=[e.EngineState("idle", None)]))
    run.drop(run.finish(1, [(0.0, "1"), (0.0, "1")], engine="bad"), "stale")
    run.finish(1, [(0.0, "1"), (0.0, "1")], engine="good")
    run.commit()
    assert inspect(run, "--engine", "bad")["fork"] is None
    run.finish(1, [(1.0, "1"), (0.0, "1")], engines=[["good"], ["good", "bad"]])
    run.commit()

    view = inspect(run, "--engine", "bad")

    assert (view["first_step"], view["own"]["rollouts"], view["own"]["rollouts_trained"]) == (2, 3, 1)
    assert rollbus("inspect", run.path, "--engine", "idle") == "no step has trained on a rollout of idle\n"


def test_a_run_of_an_earlier_format_names_no_engines(tmp_path):
    directory = shutil.copytree(FORMAT_3, tmp_path / "run")

    assert "from format 4 on" in rollbus("inspect", directory, "--engine", "engine-0", code=2)


def test_steps_groups_and_rollouts_show_their_engines(run):
    assert [group["engines"] for group in inspect(run, "--step", 1)["groups"]] == [["engine-0"], ["engine-1"]]
    assert "dropped group 2  sums task 2 on engine-1  env_failed" in rollbus("inspect", run.path, "--step", 1)
    assert "stop on spot-0" in rollbus("inspect", run.path, "--group", 3, "--rollout", 1)
    assert "answered by engine-1" in rollbus("inspect", run.path, "--group", 2)
    assert "dropped as superseded" in rollbus("inspect", run.path, "--group", 7)
    assert "superseded" in rollbus("inspect", run.path, "--group", 8)


def test_a_malformed_group_is_shown_if_it_can_be_and_otherwise_its_fault_is(tmp_path):
    run, (shape, columns) = WrittenRun(tmp_path), sample("00=", "1")
    run.drop(run.finish(0, [(float("nan"), "1")]), "malformed", "no finite reward")
    run.drop(run.finish(0, [(1.0, "1")], metrics={"acc": []}), "malformed", "a short metric")
    run.drop(run.finish(0, [(1.0, [(shape, columns | {"tokens": -columns["tokens"]})])]), "malformed", "a bad token")

    assert "reward nan  dropped as malformed" in rollbus("inspect", run.path, "--group", 0)
    assert "dropped as malformed: a short metric" in rollbus("inspect", run.path, "--group", 1, code=2)
    assert "dropped as malformed: a bad token" in rollbus("inspect", run.path, "--group", 2, code=2)


def test_the_timeline_says_what_each_cumulative_event_changed(tmp_path):
    run = WrittenRun(tmp_path)
    rate = e.SettingChange(step=1, key="trainer.lr", value=0.1)
    later, instead = (e.SettingChange(step=5, key="max_steps", value=value) for value in (20, 30))
    one, two = (e.JoinedEngine(name=name, url=f"http://{name}") for name in ("one", "two"))
    for changes in [rate], [rate], [rate, later], [rate, instead], [replace(rate, last_step=3), instead]:
        run.add(e.SettingsChanged(changes=changes))
    for engines in [one], [one, two], [replace(one, draining=True), two]:
        run.add(e.RosterChanged(engines=engines))
    run.add(e.RosterChanged(engines=[two], departures=[Departure(name="one", reason="it has drained")]))
    run.add(e.RosterChanged(engines=[one]))
    run.open()
    emptied = e.SettingsChanged(changes=[]), e.RosterChanged(engines=[])
    run.go_back(0, "seed: 0 -> \x1b1", parent=e.Parent(run_id="id", path="/runs/<a>"), then=emptied)

    assert [line[16:] for line in rollbus("inspect", run.path).splitlines()] == [
        "set trainer.lr = 0.1 from step 1",
        "set max_steps = 20 from step 5",
        "cancelled max_steps = 20, which was set from step 5",
        "set max_steps = 30 from step 5",
        "a resume's config overrides trainer.lr = 0.1 after step 3",
        "one joins, at http://one",
        "two joins, at http://two",
        "one drains",
        "one leaves: it has drained",
        "two leaves: it has not been listed since the run or its log last restarted",
        "one joins, at http://one",
        "forked from /runs/<a> at step 0, which superseded 1 group",
        "  seed: 0 -> \\x1b1",
    ]
    assert inspect(run)["timeline"][-1]["parent"] == {"run_id": "id", "path": "/runs/<a>"}
    rollbus("report", run.path)
    assert "forked from /runs/&lt;a&gt; at step 0" in run.dir.report.read_text()


def test_a_step_lists_the_settings_that_were_set_for_it(tmp_path):
    run = WrittenRun(tmp_path)
    rate, weight = (e.SettingChange(step=2, key=key, value=0.5) for key in ("trainer.lr", "env.sums.weight"))
    run.add(e.SettingsChanged(changes=[rate, weight]))
    for settings in [], [rate]:
        run.finish(1, [(0.0, "1"), (0.0, "1")])
        run.commit(settings=settings)

    assert inspect(run, "--step", 1)["settings"] == []
    assert [each["key"] for each in inspect(run, "--step", 2)["settings"]] == ["trainer.lr", "env.sums.weight"]
    assert "trainer.lr = 0.5, set from step 2" in rollbus("inspect", run.path, "--step", 2)


@pytest.fixture
def records_read(monkeypatch):
    read, scan = [], Segments.scan

    def noting(self, start, stop):
        for found in scan(self, start, stop):
            read.append(found.content.event)
            yield found

    monkeypatch.setattr(Segments, "scan", noting)
    return read


def test_the_step_after_a_rewind_counts_the_superseded_groups_and_reads_none_of_them(run, records_read):
    run.go_back(3)  # It also saves the index, which a reader would otherwise make by reading everything.
    records_read.clear()

    view = inspect(run, "--step", 3)
    rollbus("report", run.path)

    assert (view["drops"], [each["superseded"] for each in view["rewinds"]]) == ([], [3])
    assert not [event for event in records_read if getattr(event, "group", None) in (7, 8, 11)]
    assert "went back to step 2, which superseded 3 groups\n  env.sums.reward" in rollbus(
        "inspect", run.path, "--step", 3
    )
    assert "4 superseded" in run.dir.report.read_text()
    assert "group 7" not in run.dir.report.read_text()


def test_a_superseded_group_is_given_as_soon_as_it_is_read_and_as_the_decision_has_it(run, records_read):
    history = History(run.dir)
    drops = (drop for _, record in history.recording.history() for drop in getattr(record.event, "drops", []))
    decided = {drop.group: drop for drop in drops}
    superseded = 0

    for fate in fates(history):
        if fate.superseded:
            assert (fate.drop, records_read[-1]) == (decided[fate.result.group], fate.result)
            superseded += 1
    assert superseded
