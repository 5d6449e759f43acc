"""A task's checksum tells different contents apart, and is the same in every process."""

import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date
from fractions import Fraction
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from deploy.startup.changes import find_changes
from deploy.startup.identity import Identity
from deploy.startup.task_digests import digest_tasks, summary
from producers.envs.api import Task


@dataclass
class Board:
    cells: object


class Question(BaseModel):
    tags: set[str]


class Sandbox:
    pass


def answers():
    """Values that all differ, of every kind that an environment of the user's might put in a task."""
    words = {"north", "south", "east", "west", "up", "down"}
    cycle = [1]
    cycle.append(cycle)
    plain = [None, 1, 2, 1.0, True, "1", b"1", float("nan"), [1], [[1]], {"a": 1}, {"a": 2}, words, date(2020, 1, 1)]
    awkward = [10**5000, 10**5000 + 1, "\ud800", "\ud801", {1: words, "a": 2}, {(1, 2): 3}, {1, *words}, cycle]
    objects = [np.arange(3000), np.arange(1, 3001), np.float32(3), Fraction(1, 3), Fraction(2, 3), Sandbox(), answers]
    nested = [
        Board(words),
        Board(10**30),
        Question(tags=words),
        Question(tags={"a"}),
        {frozenset(words), frozenset("a")},
    ]
    return [*plain, *awkward, *objects, *nested, Path(f"/{os.getpid()}/a.txt"), Path("b.txt")]


def digests():
    return digest_tasks([Task("?", answer) for answer in answers()])["answers"]


def test_different_values_have_different_digests():
    assert len(set(digests())) == len(answers())


def test_the_order_of_a_rows_columns_does_not_count():
    first, second = digest_tasks([Task("?", fields={"a": 1, "b": 2}), Task("?", fields={"b": 2, "a": 1})])["fields"]

    assert first == second


def test_another_process_with_another_hash_seed_gets_the_same_digests():
    code = "from tests.deploy.test_task_digests import *; print(summary(digests()))"
    env = os.environ | {"PYTHONHASHSEED": "1"}

    other = subprocess.check_output([sys.executable, "-c", code], env=env, cwd=Path(__file__).parents[2], text=True)

    assert other.strip() == summary(digests())


def test_digests_stay_as_stored_runs_have_them():
    """A change of this value means that stored runs can no longer be resumed."""
    assert summary(digests()) == "862236e188245357"


def test_an_address_in_capitals_does_not_count():
    generators = [np.random.default_rng(0) for _ in range(8)]

    assert len(set(digest_tasks([Task("?", each) for each in generators])["answers"])) == 1


class Loaded:
    """Tasks that are loaded when they are asked for. A missing one cannot be."""

    def __init__(self, answers):
        self.answers = answers

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return Task("?", self.answers[index])


def test_a_task_that_cannot_be_read_refuses_neither_a_launch_nor_a_resume():
    def identity(answers):
        digests = {f"env.e.{part}": each for part, each in digest_tasks(Loaded(answers)).items()}
        return Identity({key: summary(each) for key, each in digests.items()}, digests)

    whole, one_missing = identity({0: "a", 1: "b", 2: "c"}), identity({0: "a", 2: "c"})

    assert find_changes(whole, one_missing) == find_changes(one_missing, whole) == []
    assert [change.tasks for change in find_changes(one_missing, identity({0: "a", 1: "b", 2: "d"}))] == [(2,)]
