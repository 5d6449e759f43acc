"""Filtering and sorting groups. `eventful_run` has a table of its groups."""

import pytest

from bus.recording.reader import Recording
from bus.recording.segments import segment_and_offset
from deploy.viewer import search
from schemas.errors import RecordingError
from schemas.events import GroupFinished
from tests.deploy.inspection.written_run import TASKS, WrittenRun, eventful_run
from tests.deploy.viewer.viewing import Viewer


@pytest.mark.parametrize(
    ("query", "groups"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 10]),
        ({"first": 2, "last": 2}, [3, 4, 5, 6]),
        ({"first": 3}, [10]),
        ({"first": 9}, []),
        ({"env": "other"}, []),
        ({"task": 0}, [0, 10]),
        ({"fate": "trained"}, [0, 1, 3, 10]),
        ({"fate": "dropped"}, [2, 4, 5, 6]),
        ({"fate": "stale"}, [4]),
        ({"fate": "superseded"}, [7, 8]),
        ({"min_reward": 0.5}, [0, 3, 4, 10]),
        ({"min_reward": 0.25, "max_reward": 0.75}, [3]),
        ({"max_reward": 0}, [0, 1, 3, 4]),
        ({"part": "acc"}, [0, 10]),
        ({"part": "acc", "min_reward": 1}, [10]),
        ({"min_length": 2}, [0, 1, 10]),
        ({"min_length": 2, "min_reward": 1}, [10]),  # In group 0, one rollout is long and the other is right.
        ({"finish": "length"}, []),
        ({"finish": "stop", "last": 1}, [0, 1]),
        ({"text": "=5"}, [2, 3]),
        ({"text": "00"}, [0, 10]),
        ({"text": "00", "sampled_only": True}, [10]),
        ({"sort": "reward"}, [1, 3, 0, 4, 10, 2, 5, 6]),
        ({"sort": "reward", "descending": True}, [10, 0, 4, 3, 1, 2, 5, 6]),
        ({"sort": "reward", "part": "acc", "descending": True}, [10, 0]),
        ({"sort": "length"}, [3, 4, 0, 1, 10, 2, 5, 6]),
        ({"sort": "task", "descending": True}, [6, 3, 2, 5, 1, 4, 0, 10]),
        ({"sort": "fate"}, [2, 6, 4, 5, 0, 1, 3, 10]),
        ({"offset": 2, "limit": 3}, [2, 3, 4]),
    ],
    ids=str,
)
def test_a_query_finds_its_groups_in_order(eventful, query, groups):
    assert eventful.groups(**query) == groups


def test_a_row_has_the_matching_rollouts_and_the_text_of_the_best_of_them(eventful):
    (row,) = eventful.search(task=0, max_reward=0, previews=True)["rows"]

    assert (row["rewards"], row["matching"], row["reward"], row["length"]) == ([1, 0], [1], 0, 2)
    assert (row["prompt"], row["answer"], row["reply"], row["shown"]) == ("00=", "0", "12", 1)


def test_every_kind_of_group_has_a_preview(eventful):
    rows = eventful.search(previews=True)["rows"]

    assert [(row["answer"], row["reply"]) for row in rows if row["task"] in (2, 4)] == [
        ("4", "5"),
        ("4", ""),
        ("8", ""),
    ]


def test_without_checksums_a_preview_has_an_answer_only_if_the_recorded_text_shows_its_task(tmp_path):
    run = eventful_run(tmp_path)
    run.dir.identity.unlink()
    run.write_tasks([TASKS[0], TASKS[1] | {"prompt": "99"}, *TASKS[2:]])

    rows = Viewer(run.path).search(last=1, previews=True)["rows"]

    assert [(row["task"], row["answer"]) for row in rows[:2]] == [(0, "0"), (1, "")]


def test_the_filters_offer_what_the_steps_have(eventful):
    choices = eventful.search(last=1)["choices"]

    assert choices == {"fate": ["env_failed", "trained"], "finish": ["stop"], "part": ["acc"]}


def test_a_search_in_many_slices_keeps_the_best_and_counts_all(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SLICE_S", 0)
    monkeypatch.setattr(search, "MAX_KEPT", 2)
    viewer = Viewer(eventful_run(tmp_path).path)

    first = viewer.ask("groups", sort="reward", descending=True)
    last = viewer.search(sort="reward", descending=True)

    assert (first["done"], first["total"]) == (False, 1)
    assert ([row["group"] for row in last["rows"]], last["total"], last["kept"]) == ([10, 0], 8, 2)


def test_a_search_follows_a_live_run_and_forgets_what_a_rewind_supersedes(tmp_path):
    run = WrittenRun(tmp_path)
    viewer = Viewer(run.path)
    assert viewer.groups() == []
    run.give_up(2, "timeout")
    assert viewer.groups() == [0]
    run.finish(0, [(1.0, "0")])
    run.commit()
    assert viewer.groups() == [0, 1]
    run.finish(1, [(1.0, "2")])
    run.commit()
    assert viewer.groups() == [0, 1, 2]

    run.go_back(1)

    assert viewer.groups() == [0, 1]
    assert viewer.ask("step", step=2)["superseded"] == 1


def test_damage_costs_only_the_steps_near_it(tmp_path):
    run = WrittenRun(tmp_path)
    for task in range(5):
        run.finish(task, [(1.0, "0")])
        run.commit()
    run.sync()
    recording = Recording(run.dir)
    positions = [position for position, record in recording.history() if isinstance(record.event, GroupFinished)]
    segment, offset = segment_and_offset(positions[1])
    with recording.segments.path(segment).open("r+b") as file:
        file.seek(offset + 20)
        file.write(b"damage")

    found = Viewer(run.path).search()

    assert [row["step"] for row in found["rows"]] == [1, 3, 4, 5]
    assert found["problems"] == [
        f"some groups are left out: {recording.segments.path(1)} is damaged in the record at byte {offset}"
    ]


def test_a_search_that_failed_begins_again_and_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_SLICE_S", 0)
    viewer, read = Viewer(eventful_run(tmp_path).path), search.fates_in_steps

    def fail_after_one(*arguments, **options):
        yield next(read(*arguments, **options))
        raise RecordingError("the file server is away")

    with monkeypatch.context() as patches:
        patches.setattr(search, "fates_in_steps", fail_after_one)
        assert viewer.ask("groups")["total"] == 1
        assert viewer.ask("groups", status=404) == "the file server is away"

    assert viewer.groups() == [0, 1, 2, 3, 4, 5, 6, 10]


def test_a_preview_is_read_once_unless_its_text_was_missing(tmp_path):
    run = eventful_run(tmp_path)
    viewer = Viewer(run.path)

    def reply():
        return viewer.search(task=1, last=1, previews=True)["rows"][0]["reply"]

    run.dir.payloads.rename(tmp_path / "away")
    assert reply() == ""
    (tmp_path / "away").rename(run.dir.payloads)
    assert reply() == "3"
    run.dir.payloads.rename(tmp_path / "away")
    assert reply() == "3"
