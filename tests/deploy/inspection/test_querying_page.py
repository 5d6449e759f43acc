"""The queries and the examples of the docs, against a run whose answers are known."""

import json
import re
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from deploy.inspection.parquet import SCHEMA
from tests.deploy.launching import rollbus

DOCS = Path(__file__).parents[3] / "docs"
PAGE = (DOCS / "querying.md").read_text()


@pytest.fixture
def exported(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rollbus("export", run.path, "--out", "rollouts.parquet")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)\n```", PAGE, re.DOTALL)


@pytest.mark.usefixtures("exported")
def test_every_duckdb_query_gives_the_known_answer():
    with duckdb.connect() as database:
        answers = [database.sql(query).fetchall() for query in blocks("sql")]

    assert answers == [
        [("sums", 2, "22"), ("sums", 3, "33")],
        [(1, "easy", 0.5), (1, "hard", 0.0), (2, "hard", 0.25), (3, "easy", 1.0)],
        [(0, 0, "0")],
        [("engine-0", 1, 0.5), ("engine-0", 3, 1.0), ("engine-1", 1, 0.0), ("spot-0", 2, 0.25)],
        [("env_failed", 1), ("stale", 1), ("superseded", 2), ("timeout", 1)],
        [("sums", 5)],
    ]


@pytest.mark.usefixtures("exported")
def test_every_pandas_example_gives_the_known_answer():
    def evaluate(code):
        *statements, last = code.splitlines()
        names = {"pd": pd, "json": json}
        exec("\n".join(statements), names)
        return eval(last, names)

    never_solved, widened = map(evaluate, blocks("python"))

    assert never_solved.index.tolist() == [("sums", 2), ("sums", 3)]
    assert widened.loc[0, ["fields.extra_info.level", "metrics.acc"]].tolist() == ["easy", 0.0]


def test_the_page_lists_the_columns_in_their_order():
    table = PAGE.partition("## Columns")[2].partition("\n## ")[0]

    assert re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE) == SCHEMA.names


def test_the_example_of_following_a_task_is_what_the_command_prints(run):
    example = re.search(r"\$ rollbus inspect runs/sums --task 1\n(.*?)```", (DOCS / "debugging.md").read_text(), re.S)

    assert rollbus("inspect", run.path, "--task", 1).replace(str(run.path), "runs/sums") == example[1]
