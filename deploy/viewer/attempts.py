"""One attempt at a task, which is a group of training or a task of an evaluation, with its rollouts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
from numpy.typing import NDArray

from bus.recording.evaluations import read_rollouts
from bus.recording.fates import fate_of
from bus.recording.history import History, StoredSample
from deploy.inspection.dropped import read_dropped
from deploy.inspection.evaluations import find_summaries
from deploy.inspection.rows import GroupRows
from deploy.inspection.views import Json
from deploy.viewer.evaluations import find_result
from deploy.viewer.reader import RolloutReader, read_samples
from deploy.viewer.watched_run import WatchedRun
from schemas.dropped_payload import Passage
from schemas.errors import PayloadError, RunError
from schemas.events import GroupDropped, GroupFinished
from schemas.group_payload import extent_sizes

_NOT_SENT = "text", "completion", "sample_ids", "turn_ids"


@dataclass(frozen=True)
class Attempt:
    """Its functions take a rollout's number, and raise a `RollbusError` that says why there is nothing to read."""

    reader: RolloutReader
    rows: GroupRows
    transcript: Callable[[int], list[Passage]]
    samples: Callable[[int], list[StoredSample]]
    routes: Callable[[StoredSample], NDArray[Any] | None] = lambda _: None
    stack: str = ""
    """Where the environment failed, in a group that a worker dropped."""

    def view(self) -> Json:
        view = msgspec.structs.asdict(self.rows)
        rollouts = [msgspec.structs.asdict(row) for row in self.rows.rollouts if row.rollout is not None]
        view["rollouts"] = [{key: value for key, value in row.items() if key not in _NOT_SENT} for row in rollouts]
        return view | {"stack": self.stack}

    def require(self, rollout: int) -> None:
        if all(row.rollout != rollout for row in self.rows.rollouts):
            raise RunError(f"there is no rollout {rollout} here")


def group_attempt(run: WatchedRun, group: int) -> Attempt:
    history, caches = run.recorded()
    reader, fate = caches.reader, fate_of(history, group)
    result, rows = fate.result, reader.rows_of_group(history, fate)

    def transcript(rollout: int) -> list[Passage]:
        return reader.transcript_of(history, result, rollout)

    if isinstance(result, GroupDropped):
        stack = ""
        with suppress(PayloadError):
            stack = read_dropped(history.files, result).stack
        return Attempt(reader, rows, transcript, _has_no_tokens, stack=stack)
    return Attempt(
        reader,
        rows,
        transcript,
        samples=lambda rollout: read_samples(history, result)[rollout],
        routes=lambda stored: _read_routes(history, result, stored),
    )


def evaluation_attempt(run: WatchedRun, step: int, env: str, task: int) -> Attempt:
    summary = find_summaries(run.run_dir, step)[-1]
    result = find_result(run.run_dir, step, env, task)

    def samples(rollout: int) -> list[StoredSample]:
        if not (stored := read_rollouts(run.run_dir, step, result)):
            raise RunError("the rollouts of this task were not kept")
        return stored[rollout]

    reader = run.snapshot().caches.reader
    rows = reader.rows_of_result(summary, result)
    return Attempt(reader, rows, lambda rollout: reader.transcript(samples(rollout)), samples)


def _read_routes(history: History, group: GroupFinished, stored: StoredSample) -> NDArray[Any] | None:
    """A malformed group may have no routes, or routes of another size than its tokens need."""
    sizes = [extent.size for extent in group.payload.extents]
    if history.model is None or sizes != extent_sizes(group, history.model.layout):
        return None
    return history.routes(group, stored.number)


def _has_no_tokens(_rollout: int) -> list[StoredSample]:
    raise RunError("a group that a worker dropped keeps its text, and no tokens")
