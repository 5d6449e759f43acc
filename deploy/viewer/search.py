"""Searching a run's groups a slice of time at once.

A long run has millions of groups, and the viewer may write no index. So a search reads the recording in order and keeps
only its best matches. The page asks again and again, and shows what has been found so far.
"""

import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachetools import LRUCache

from bus.recording.fates import Fate, fates_in_steps
from bus.recording.history import History
from bus.recording.segments import Damaged
from deploy.viewer.query import Query, fate_name
from deploy.viewer.reader import RolloutReader
from schemas.errors import PayloadError
from schemas.events import SUPERSEDED, GroupFinished

MAX_KEPT = 1000
"""A search counts every match, and keeps so many."""
_SLICE_S = 0.7
_SEARCHES_KEPT = 4
_MOST_CHOICES = 200
_MOST_PROBLEMS = 5


class Match(NamedTuple):
    fate: Fate
    rollouts: list[int]
    """Those that match."""
    sort_value: Any


class Findings(NamedTuple):
    """What a search has found so far."""

    matches: list[Match]
    total: int
    done: bool
    reached_step: int
    choices: dict[str, list[str]]
    """The values that the filters `fate`, `finish` and `part` could have among the groups that were read."""
    problems: list[str]


class Searches:
    """One run's latest searches. Any thread may use it."""

    def __init__(self, reader: RolloutReader) -> None:
        self._reader = reader
        self._lock = threading.Lock()
        self._searches: LRUCache[Query, _Search] = LRUCache(_SEARCHES_KEPT)

    def advance(self, history: History, query: Query) -> Findings:
        """Begin the search for `query`, or go on with it."""
        with self._lock:
            search = self._searches.get(query)
            if search is None or search.is_outdated(history):
                search = self._searches[query] = _Search(query, self._reader)
        return search.advance(history)


class _Search:
    def __init__(self, query: Query, reader: RolloutReader) -> None:
        self._query, self._reader = query, reader
        self._lock = threading.Lock()
        self._begin()

    def _begin(self) -> None:
        self._unread: Iterator[Fate] | None = None
        self._next_step = self._reached_step = self._query.first
        self._open_until: int | None = None
        """Where the recording ended, if the search is of a step that was still being filled."""
        self._matches: list[Match] = []
        self._count = 0
        self._choices: dict[str, set[str]] = {"fate": set(), "finish": set(), "part": set()}
        self._problems: list[str] = []

    def is_outdated(self, history: History) -> bool:
        return self._unread is None and self._open_until not in (None, history.recording.index.progress.end)

    def advance(self, history: History) -> Findings:
        with self._lock:
            try:
                self._read_a_slice(history)
            except Exception:
                self._begin()  # To go on would pass over the groups that were lost, and call the search done.
                raise
            self._keep_the_best()
            choices = {name: sorted(values) for name, values in self._choices.items()}
            done = self._unread is None
            return Findings(list(self._matches), self._count, done, self._reached_step, choices, list(self._problems))

    def _read_a_slice(self, history: History) -> None:
        deadline = time.monotonic() + _SLICE_S
        if self._unread is None:
            self._unread = self._new_steps(history)
        for fate in self._unread:
            self._look_at(history, fate)
            if time.monotonic() > deadline:
                return
        self._unread = None

    def _new_steps(self, history: History) -> Iterator[Fate]:
        """The groups of the steps that have not been read. The step being filled is read only if it is the first."""
        query, committed = self._query, history.recording.committed_step()
        first, last = self._next_step, committed if query.last is None else min(committed, query.last)
        if first == query.first == committed + 1:
            last, self._open_until = first, history.recording.index.progress.end
        self._next_step = max(first, last + 1)
        return self._read(history, first, last)

    def _read(self, history: History, first: int, last: int) -> Iterator[Fate]:
        while first <= last:
            try:
                for fate in fates_in_steps(history, first, last, superseded=self._query.fate == SUPERSEDED):
                    self._reached_step = fate.step or first
                    yield fate
                return
            except Damaged as damage:
                self._note(f"some groups are left out: {damage}")
                marks = history.recording.manifests().values()
                hit = min((mark.step for mark in marks if mark.position > damage.position), default=last)
                first = max(first, hit) + 1

    def _look_at(self, history: History, fate: Fate) -> None:
        query, result = self._query, fate.result
        self._offer("fate", [fate_name(fate)])
        if not query.takes_group(fate):
            return
        rollouts = []
        if isinstance(result, GroupFinished):
            self._offer("finish", [rollout.finish_reason for rollout in result.rollouts])
            self._offer("part", list(result.metrics))
            rollouts = query.matching_rollouts(result)
        if query.asks_of_rollouts and not rollouts:
            return
        if query.text:
            with_text = self._rollouts_with_text(history, fate)
            rollouts = [number for number in with_text if number in rollouts or not isinstance(result, GroupFinished)]
            if not rollouts:
                return
        self._count += 1
        self._matches.append(Match(fate, rollouts, query.sort_value(fate, rollouts)))
        if len(self._matches) >= 2 * MAX_KEPT:
            self._keep_the_best()

    def _rollouts_with_text(self, history: History, fate: Fate) -> list[int]:
        try:
            transcripts = self._reader.transcripts(history, fate.result)
        except PayloadError as error:
            self._note(f"the text of some groups cannot be searched: {error}")
            return []
        return [number for number, transcript in enumerate(transcripts) if self._query.has_text(transcript)]

    def _keep_the_best(self) -> None:
        """Groups that sort alike stay in the order of their ids."""
        by_id = sorted(self._matches, key=lambda match: match.fate.result.group)
        sortable = [match for match in by_id if match.sort_value is not None]
        sortable.sort(key=lambda match: match.sort_value, reverse=self._query.descending)
        self._matches = [*sortable, *(match for match in by_id if match.sort_value is None)][:MAX_KEPT]

    def _offer(self, name: str, values: list[str]) -> None:
        if len(self._choices[name]) < _MOST_CHOICES:
            self._choices[name].update(values)

    def _note(self, problem: str) -> None:
        if problem not in self._problems and len(self._problems) < _MOST_PROBLEMS:
            self._problems.append(problem)
