"""`rollbus export --out x.parquet`: its rows, its options and its file."""

import json
import math
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from deploy.inspection import parquet
from schemas import events as e
from tests.deploy.inspection.written_run import TASKS, WrittenRun, label, sample
from tests.deploy.launching import files_under, rollbus

DATA = Path(__file__).parents[2] / "data"


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


def test_a_trained_rollout_has_every_column(run, export):
    rows, warnings = export(run.path)

    assert warnings == ""
    assert rows[0] == {
        "kind": "train",
        "step": 1,
        "group": 0,
        "rollout": 0,
        "env": "sums",
        "task": 0,
        "split": "even",
        "reward": 1.0,
        "metrics": [("acc", 0.0)],
        "advantage": 0.5,
        "passed": None,
        "trained": True,
        "masked": False,
        "dropped": None,
        "drop_detail": None,
        "finish_reason": "stop",
        "turns": 1,
        "prompt_tokens": 3,
        "sampled_tokens": 1,
        "tokens": 4,
        "weights": [label(0)],
        "weights_step": 0,
        "engines": ["engine-0"],
        "prompt": "00",
        "answer": "0",
        "fields": json.dumps(TASKS[0], separators=(",", ":")),
        "completion": "0",
        "text": "00=0",
    }
    assert pick(rows[1:2], "rollout", "metrics", "masked", "text") == [(1, [], True, "00=12")]


def test_every_group_with_a_result_has_its_rows_its_fate_and_its_step(run, export):
    rows, _ = export(run.path)
    training = [row for row in rows if row["kind"] == "train"]

    assert sorted(pick(training, "group", "step", "trained", "dropped", "completion")) == [
        (0, 1, True, None, "0"),
        (0, 1, True, None, "12"),
        (1, 1, True, None, "3"),
        (1, 1, True, None, "44"),
        (2, 1, False, "env_failed", "5"),
        (3, 2, True, None, "5"),
        (3, 2, True, None, "7"),
        (4, 2, False, "stale", "2"),
        (4, 2, False, "stale", "9"),
        (5, 2, False, "timeout", None),
        (7, 3, False, "superseded", "6"),
        (7, 3, False, "superseded", "6"),
        (8, 3, False, "superseded", "8"),
        (10, 3, True, None, "0"),
        (10, 3, True, None, "00"),
        (11, None, False, None, "1"),
        (11, None, False, None, "8"),
    ]
    assert all(row["prompt"] == TASKS[row["task"]]["prompt"] for row in rows)
    assert all((row["advantage"] is not None) == row["trained"] for row in rows)
    details = dict(pick(training, "group", "drop_detail"))
    assert (details[2], details[4]) == ("it broke", "lag 2")
    assert details[8] == "by going back to step 2; its worker had dropped it as env_failed: it broke"


def test_evaluations_have_rows_of_the_same_shape_also_for_a_task_that_failed(run, export):
    rows, _ = export(run.path, "--eval")

    assert pick(
        rows, "kind", "step", "task", "rollout", "reward", "passed", "dropped", "weights", "answer", "text"
    ) == [
        ("eval", 0, 5, 0, 1.0, True, None, [label(0)], "10", "55=77"),
        ("eval", 0, 6, 0, 0.0, False, None, [label(0)], "12", "66=77"),
        ("eval", 3, 5, 0, 0.0, False, None, [label(3)], "10", "55=77"),
        ("eval", 3, 6, None, None, None, "reward_timeout", [label(3)], "12", None),
    ]


def test_the_options_choose_among_the_rows_of_the_whole_export(run, export):
    everything, _ = export(run.path)

    for step in range(5):
        assert export(run.path, "--step", step)[0] == [row for row in everything if row["step"] == step]
    assert export(run.path, "--eval", "--step", 3)[0] == everything[-2:]
    assert export(run.path, "--dropped")[0] == [row for row in everything if row["group"] in (2, 5, 8)]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--routes"], "give --out a .jsonl file"),
        (["--step", 9], "has no step 9; it has steps 1 to 3"),
        (["--eval", "--step", 1], "step 1 was not evaluated"),
    ],
)
def test_an_export_that_cannot_be_made_is_refused_and_leaves_nothing(run, tmp_path, options, said):
    before = files_under(tmp_path)

    assert said in rollbus("export", run.path, "--out", tmp_path / "x.parquet", *options, code=2)
    assert files_under(tmp_path) == before


def test_turns_samples_and_an_update_in_the_middle_of_a_turn(tmp_path, export):
    run = WrittenRun(tmp_path)
    rewritten = [sample("11=", [("2", 0), ("3", 1)], "=", "45", weights=1), sample("9=", "678", weights=2)]
    run.finish(1, [(0.0, rewritten), (1.0, "2")])

    rows, _ = export(run.path)

    assert pick(rows, "turns", "prompt_tokens", "sampled_tokens", "tokens", "weights", "completion", "text") == [
        (3, 3, 7, 13, [label(0), label(1), label(2)], "23\n45\n678", "11=23=45\n9=678"),
        (1, 3, 1, 4, [label(0)], "2", "11=2"),
    ]


def test_lost_or_damaged_payloads_cost_only_the_text(run, export):
    whole, _ = export(run.path)
    files = sorted(path for path in run.dir.payloads.rglob("*") if path.is_file())
    files[0].unlink()
    files[1].write_bytes(files[1].read_bytes()[::-1])
    (run.dir.evaluation(0) / "rollouts.bin").write_bytes(b"")

    rows, warnings = export(run.path)

    is_lost = [row["group"] in (0, 1) for row in whole if row["kind"] == "train"]
    for row, before, lost in zip(rows, whole, is_lost, strict=False):
        assert row == (before | {"text": None, "completion": None} if lost else before)
    assert pick(rows[-4:-2], "reward", "prompt", "text") == [(1.0, "55", None), (0.0, "66", None)]
    assert "groups without text: 2;" in warnings
    assert "evaluated tasks without text or lengths: 2;" in warnings


def test_odd_values_and_a_malformed_group_still_give_a_valid_file(tmp_path, export):
    odd = {"prompt": "00\ud800", "answer": 7, "extra_info": {"score": math.nan, "long": "é" * 9_000_000}}
    run = WrittenRun(tmp_path, [odd, {"prompt": [{"role": "user", "content": "11"}], "answer": "2", "x": [math.inf]}])
    run.finish(0, [(math.nan, "1"), (0.0, "2")], metrics={"short": [1.0]}, engines=[["engine-0"]])
    run.drop(run.finish(1, [(0.0, "1"), (0.0, "2")], columns=()), "malformed")

    rows, warnings = export(run.path)

    malformed, _, first, second = rows
    assert pick([first, second], "reward", "metrics", "engines") == [
        (None, [("short", 1.0)], ["engine-0"]),
        (0, [], []),
    ]
    assert (first["prompt"], first["answer"]) == ("00\N{REPLACEMENT CHARACTER}", "7")
    extra_info = json.loads(first["fields"])["extra_info"]
    assert (extra_info["score"], len(extra_info["long"])) == (None, 9_000_000)
    assert json.loads(malformed["prompt"]) == [{"role": "user", "content": "11"}]
    assert (json.loads(malformed["fields"])["x"], malformed["text"]) == ([None], None)
    assert "groups without text: 1;" in warnings


def test_small_batches_and_row_groups_give_the_same_rows(run, export, tmp_path, monkeypatch):
    expected, _ = export(run.path)
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 5000)
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 2000)

    assert export(run.path)[0] == expected
    assert pq.ParquetFile(tmp_path / "1.parquet").num_row_groups > 1


def test_a_run_without_rollouts_gives_an_empty_table_with_the_columns(tmp_path, export):
    assert export(WrittenRun(tmp_path).path) == ([], "")
    assert pq.read_schema(tmp_path / "0.parquet").names == parquet.SCHEMA.names


def test_a_file_is_never_replaced_even_if_it_appears_during_the_export(run, tmp_path, monkeypatch):
    out = tmp_path / "x.parquet"
    monkeypatch.setattr(parquet, "sync", lambda _: out.write_text("mine"))

    for _ in "during", "before":
        assert "exists" in rollbus("export", run.path, "--out", out, code=2)
        assert out.read_text() == "mine"
    assert not list(tmp_path.glob(".*"))


def test_a_file_system_without_hard_links_gets_the_file_too(run, export, tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)

    assert len(export(run.path)[0]) == 21
    assert not list(tmp_path.glob(".*"))


def test_a_damaged_record_ends_the_export_and_leaves_no_file(run, tmp_path):
    run.add(e.RunFinished(step=3))
    segment = run.dir.recording / "000001.log"
    segment.write_bytes(segment.read_bytes().replace(b"lag 2", b"lag 3"))
    before = set(tmp_path.iterdir())

    assert "is damaged" in rollbus("export", run.path, "--out", tmp_path / "x.parquet", code=2)
    assert set(tmp_path.iterdir()) == before


def test_a_live_run_is_exported_up_to_its_last_whole_record_and_is_not_touched(run, export):
    expected, _ = export(run.path)
    run.give_up(2, "timeout")
    run.finish(0, [(0.0, "1"), (0.0, "1")])
    segment = run.dir.recording / "000002.log"
    os.truncate(segment, segment.stat().st_size - 5)
    before = files_under(run.path)

    rows, _ = export(run.path)

    assert pick([row for row in rows if row not in expected], "group", "step", "dropped") == [(12, 4, "timeout")]
    assert files_under(run.path) == before


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_run_of_an_earlier_format_has_the_rollouts_of_its_json_lines(name, tmp_path, export):
    directory = shutil.copytree(DATA / name, tmp_path / name)
    lines = [json.loads(line) for line in rollbus("export", directory).splitlines()]

    rows, _ = export(directory)

    scored = [row for row in rows if row["kind"] == "train" and row["reward"] is not None]
    names = "group", "rollout", "step", "task", "reward", "advantage", "finish_reason", "engines"
    assert len(lines) == 64
    assert pick(scored, *names) == pick(lines, *names)
    assert [row["text"] for row in scored] == ["\n".join(each["text"] for each in line["samples"]) for line in lines]
    assert all(row["text"].startswith(row["prompt"] + "=") for row in scored)
    assert sum(row["kind"] == "eval" for row in rows) == (8 if name == "format-2" else 0)


def test_json_lines_name_the_engines_and_mark_what_was_superseded(run):
    lines = [json.loads(line) for line in rollbus("export", run.path).splitlines()]
    given_up = [json.loads(line) for line in rollbus("export", run.path, "--dropped").splitlines()]

    assert pick([line for line in lines if line["task"] == 3], "step", "dropped", "engines") == (
        [(2, None, ["spot-0"])] * 2 + [(None, "superseded", ["spot-0"])] * 2
    )
    assert pick(given_up, "group", "superseded", "engines") == [(2, False, ["engine-1"]), (5, False, []), (8, True, [])]
