"""What an audit remembers of the past: a row for each settled group and for each step, in a temporary file.

A group that is trained twice shows only against every earlier group, so something must grow with the run. SQLite keeps
that on disk, about 20 bytes a group, behind a cache of 2 MB. It deletes the file itself, however the process ends.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass

_ZERO = 1 << 63
"""Events have unsigned numbers of 64 bits and SQLite signed ones, so each is stored less this. That keeps their order."""

Found = tuple[int, int]
"""The lowest of the numbers that a search found, and how many it found."""


@dataclass(slots=True)
class GroupRow:
    opened: bool = False
    has_result: bool = False
    has_rollouts: bool = False
    """Whether its first result was not a drop."""
    times_trained: int = 0
    dropped: bool = False


class AuditTables:
    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(
            """
            PRAGMA journal_mode = OFF;
            PRAGMA cache_size = -2000;
            CREATE TABLE groups (id INTEGER PRIMARY KEY, opened, has_result, has_rollouts, times_trained, dropped);
            CREATE TABLE committed (step INTEGER PRIMARY KEY);
            CREATE TABLE reported (step INTEGER PRIMARY KEY);
            """
        )
        self._highest = -1

    def close(self) -> None:
        self._database.close()

    def group(self, group: int) -> GroupRow | None:
        if group > self._highest:
            return None
        row = self._database.execute("SELECT * FROM groups WHERE id = ?", [group - _ZERO]).fetchone()
        return GroupRow(*row[1:]) if row else None

    def save(self, rows: dict[int, GroupRow]) -> None:
        self._highest = max(self._highest, max(rows, default=-1))
        values = (
            (group - _ZERO, row.opened, row.has_result, row.has_rollouts, row.times_trained, row.dropped)
            for group, row in rows.items()
        )
        self._database.executemany("REPLACE INTO groups VALUES (?, ?, ?, ?, ?, ?)", values)

    def add_committed(self, step: int) -> None:
        self._database.execute("REPLACE INTO committed VALUES (?)", [step - _ZERO])

    def add_reported(self, step: int) -> None:
        self._database.execute("REPLACE INTO reported VALUES (?)", [step - _ZERO])

    def steps_not_reported(self, *, through: int) -> Found | None:
        return self._find("step", "committed WHERE step <= ? AND step NOT IN reported", [through - _ZERO])

    def steps_not_committed(self) -> Found | None:
        return self._find("step", "reported WHERE step NOT IN committed")

    def trained_twice(self) -> Found | None:
        return self._find("id", "groups WHERE times_trained > 1")

    def trained_and_dropped(self) -> Found | None:
        return self._find("id", "groups WHERE times_trained AND dropped")

    def first_not_opened(self) -> int:
        """The lowest id that no row has as opened."""
        expected = 0
        for (stored,) in self._database.execute("SELECT id FROM groups WHERE opened ORDER BY id"):
            if stored + _ZERO != expected:
                break
            expected += 1
        return expected

    def _find(self, column: str, rows: str, parameters: Iterable[int] = ()) -> Found | None:
        lowest, count = self._database.execute(f"SELECT min({column}), count() FROM {rows}", [*parameters]).fetchone()
        return (lowest + _ZERO, count) if count else None
