"""The evaluations in a run directory: a line of `eval.jsonl` for each, and a directory with its tasks and rollouts.

These rollouts never go onto the log, so no packer can see them, and no limit on an event's size applies to them.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from bus.recording.history import StoredSample
from schemas import columns
from schemas.columns import Column, Columns
from schemas.errors import RecordingError, RunError
from schemas.events import Evaluated, Sample
from schemas.payload import Extent
from schemas.runtime.files import move_into_place, sync, write_atomically, writing
from schemas.runtime.run_dir import RunDir

_TASKS = "tasks.jsonl"
_ROLLOUTS = "rollouts.bin"


class TaskResult(msgspec.Struct, frozen=True, kw_only=True):
    """A line of `tasks.jsonl`. Each list has an entry for every rollout, and is empty if the task failed."""

    env: str
    task: int
    """The task's index in its environment."""
    split: str | None = None
    """The task's value of `split_by`."""
    answer: Any = None
    rewards: list[float] = []
    passed: list[bool] = []
    metrics: dict[str, list[float | None]] = {}
    finish_reasons: list[str] = []
    failed: str | None = None
    """Why the task has no score."""
    detail: str = ""
    stored: Extent | None = None
    """Where in `rollouts.bin` its rollouts' samples are."""


class _EncodedSample(msgspec.Struct, frozen=True, array_like=True):
    sample: Sample
    columns: list[Column]
    arrays: list[bytes]


class EvaluationWriter:
    """Writes one evaluation. Readers see nothing of it before `commit`, and leaving without that discards it."""

    def __init__(self, run_dir: RunDir, step: int) -> None:
        self._run_dir = run_dir
        self._final = run_dir.evaluation(step)
        self._draft = run_dir.draft_of(self._final, step)

    def __enter__(self) -> Self:
        for leftover in self._draft.parent.glob(".draft-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        with writing(self._draft):
            self._draft.mkdir(parents=True, exist_ok=True)
            self._rollouts = (self._draft / _ROLLOUTS).open("wb", buffering=0)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._rollouts.close()
        shutil.rmtree(self._draft, ignore_errors=True)

    def store(self, rollouts: Iterable[Iterable[tuple[Sample, Columns]]]) -> Extent:
        """Append the samples of each of a task's rollouts, and return their place."""
        data = msgspec.msgpack.encode([[_encode(*sample) for sample in rollout] for rollout in rollouts])
        offset, rest = self._rollouts.tell(), memoryview(data)
        with writing(self._draft):
            while rest:
                rest = rest[self._rollouts.write(rest) :]
        return Extent(offset, len(data), xxh3_64_intdigest(data))

    def commit(self, summary: Evaluated, results: Iterable[TaskResult]) -> None:
        """Make the evaluation durable, in the place of any of the same step or a later one."""
        run_dir = self._run_dir
        earlier = [each for each in read_summaries(run_dir) if each.step < summary.step]
        with writing(self._final):
            with (self._draft / _TASKS).open("w") as file:
                file.writelines(json.dumps(msgspec.to_builtins(result)) + "\n" for result in results)
            sync(*self._draft.iterdir(), self._draft)
            # In this order, every line of eval.jsonl has its own directory wherever a crash comes.
            write_summaries(run_dir, earlier)
            for step, path in run_dir.saved_evaluations().items():
                if step > summary.step:
                    shutil.rmtree(path, ignore_errors=True)
            move_into_place(self._draft, self._final)
            sync(self._final.parent)
            write_summaries(run_dir, [*earlier, summary])


def read_summaries(run_dir: RunDir) -> list[Evaluated]:
    """Read `eval.jsonl`, oldest first."""
    if not run_dir.evaluations.exists():
        return []
    try:
        lines = [json.loads(line) for line in run_dir.evaluations.read_bytes().splitlines()]
        return [_summary_of(line) for line in lines]
    except OSError as error:
        raise RecordingError(f"cannot read {run_dir.evaluations}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError) as error:
        raise RecordingError(f"{run_dir.evaluations} is damaged: {type(error).__name__}: {error}") from None


def _summary_of(line: Any) -> Evaluated:
    metrics = {key: line[key] for key in line if key not in ("step", "weights")}
    return msgspec.convert({"label": line["weights"], "metrics": metrics}, Evaluated)


def summary_line(summary: Evaluated) -> bytes:
    return json.dumps({"step": summary.step, "weights": summary.label, **summary.metrics}).encode() + b"\n"


def read_results(run_dir: RunDir, step: int) -> Iterator[TaskResult]:
    """Read the result of each task in the evaluation of `step`."""
    path = run_dir.evaluation(step) / _TASKS
    if not path.exists():
        raise RunError(f"the evaluation of step {step} has no results for single tasks: {path} is missing")
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            try:
                yield msgspec.convert(json.loads(line), TaskResult)
            except (ValueError, msgspec.ValidationError) as error:
                raise RecordingError(f"{path} is damaged in line {number}: {error}") from None


def read_rollouts(run_dir: RunDir, step: int, result: TaskResult) -> list[list[StoredSample]]:
    """Read the samples of each of a task's rollouts. A task that failed has none."""
    if result.stored is None:
        return []
    path = run_dir.evaluation(step) / _ROLLOUTS
    data = _read_extent(path, result.stored)
    if xxh3_64_intdigest(data) != result.stored.checksum:
        raise RecordingError(f"{path} is damaged in the rollouts of {result.env} task {result.task}")
    rollouts = msgspec.msgpack.decode(data, type=list[list[_EncodedSample]])
    return [[_decode(sample, number) for number, sample in enumerate(rollout)] for rollout in rollouts]


def _read_extent(path: Path, extent: Extent) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(extent.offset)
            return file.read(extent.size)
    except OSError as error:
        raise RunError(f"cannot read {path}: {error.strerror}") from None


def _encode(sample: Sample, values: Columns) -> _EncodedSample:
    return _EncodedSample(sample, columns.describe(values), [array.tobytes() for array in columns.to_arrays(values)])


def _decode(encoded: _EncodedSample, number: int) -> StoredSample:
    arrays = (np.frombuffer(array, np.uint8) for array in encoded.arrays)
    return StoredSample(encoded.sample, columns.from_arrays(encoded.columns, arrays), number)


def write_summaries(run_dir: RunDir, summaries: Sequence[Evaluated]) -> None:
    if summaries or run_dir.evaluations.exists():
        draft = run_dir.evaluations.with_suffix(".new")
        write_atomically(draft, *map(summary_line, summaries))
        sync(draft)
        draft.replace(run_dir.evaluations)
        sync(run_dir.path)
