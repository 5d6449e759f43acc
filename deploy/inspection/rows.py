"""A run's rollouts as rows of one shape, whether they were for training or for evaluation. docs/querying.md has the columns."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from bus.recording.evaluations import TaskResult, read_results, read_rollouts
from bus.recording.fates import Fate
from bus.recording.history import History
from bus.recording.reader import Warn
from deploy.inspection.decoding import decoder_of, load_backend_tokenizer
from deploy.inspection.dropped import read_dropped
from deploy.inspection.task_lookup import GivenText, TaskLookup, TaskText
from schemas.columns import TOKENS, Columns, Ragged, dense
from schemas.config.loading import load_config
from schemas.dropped_payload import DroppedGroup, Passage
from schemas.errors import PayloadError, RecordingError, RunError
from schemas.events import Evaluated, GroupDropped, GroupFinished, Sample, label_step
from schemas.group_payload import decode_columns
from schemas.runtime.run_dir import RunDir

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_T = TypeVar("_T")
SEPARATOR = "\n"
"""Stands between the samples of `text`, and between the turns of `completion`."""


class RolloutRow(Struct, kw_only=True, gc=False):
    rollout: int | None = None
    reward: float | None = None
    metrics: dict[str, float] = {}
    advantage: float | None = None
    passed: bool | None = None
    masked: bool | None = None
    finish_reason: str | None = None
    turns: int | None = None
    prompt_tokens: int | None = None
    sampled_tokens: int | None = None
    tokens: int | None = None
    weights: Sequence[str] = ()
    weights_step: int | None = None
    engines: Sequence[str] = ()
    text: str | None = None
    completion: str | None = None
    sample_ids: Sequence[list[int]] = ()
    """What `text` is yet to be decoded from. The writer decodes many rows at once."""
    turn_ids: Sequence[list[int]] = ()
    """The same for `completion`."""


class GroupRows(Struct, kw_only=True, gc=False):
    """What the rows of a group, or of a task in one evaluation, have in common."""

    kind: str
    step: int | None
    group: int | None = None
    env: str
    task: int
    split: str | None = None
    trained: bool = False
    dropped: str | None = None
    drop_detail: str | None = None
    prompt: str | None = None
    answer: str | None = None
    fields: str | None = None
    rollouts: list[RolloutRow]


class RowMaker:
    """Call `warn_of_gaps` once all rows are made."""

    def __init__(self, run_dir: RunDir, warn: Warn, tokenizer: "Tokenizer | None", tasks: TaskLookup | None) -> None:
        self.tokenizer = tokenizer
        self._run_dir, self._warn, self._tasks = run_dir, warn, tasks
        self._decode = decoder_of(self.tokenizer)
        self._unreadable: Counter[str] = Counter()
        self._first_problem: dict[str, str] = {}

    @classmethod
    def of_run(cls, run_dir: RunDir, warn: Warn) -> "RowMaker":
        """Make one with the run's own tokenizer and tasks."""
        tokenizer = load_backend_tokenizer(load_config(run_dir.config).model, warn, loss="leaving out the text")
        return cls(run_dir, warn, tokenizer, TaskLookup(run_dir, tokenizer, warn))

    def of_groups(self, history: History, fates: Iterable[Fate]) -> Iterator[GroupRows]:
        """A task that sampling by difficulty skipped has no rows."""
        return (self.of_group(history, fate) for fate in fates if not fate.skipped)

    def of_group(self, history: History, fate: Fate) -> GroupRows:
        if isinstance(fate.result, GroupFinished):
            return self._finished(history, fate, fate.result)
        return self._given_up(history, fate, fate.result)

    def task_of_group(self, history: History, fate: Fate) -> TaskText:
        """The task as `of_group` gives it. A finished group's tokens are read only if no checksum vouches for it."""
        if isinstance(group := fate.result, GroupFinished):
            return self._task_of(group, lambda: self._given_text(self._rollout_rows(history, fate, group)))
        rows = self._given_up(history, fate, group)
        return TaskText(rows.prompt, rows.answer, rows.fields)

    def of_evaluation(self, summary: Evaluated) -> Iterator[GroupRows]:
        try:
            for result in read_results(self._run_dir, summary.step):
                yield self.of_result(summary, result)
        except (RunError, RecordingError) as error:
            self._note("evaluations that lack some or all of their rows", error)

    def warn_of_gaps(self) -> None:
        for gap, count in self._unreadable.items():
            self._warn(f"{gap}: {count:,}; the first because {self._first_problem[gap]}")

    def _finished(self, history: History, fate: Fate, group: GroupFinished) -> GroupRows:
        rows = self._rollout_rows(history, fate, group)
        task = self._task_of(group, lambda: self._given_text(rows))
        return _group_rows(fate, task, rows or [RolloutRow()], group.split)

    def _rollout_rows(self, history: History, fate: Fate, group: GroupFinished) -> list[RolloutRow]:
        try:
            tokens = _read_tokens(history, group)
        except PayloadError as error:
            tokens = None
            self._note("groups without text", error)
        rows, start = [], 0
        for index, rollout in enumerate(group.rollouts):
            row = _measured(index, rollout.samples, tokens, start)
            row.reward, row.finish_reason, row.masked = rollout.reward, rollout.finish_reason, index in group.masked
            row.advantage, row.engines = _at(fate.advantages, index), _at(group.engines, index) or ()
            if group.metrics:
                row.metrics = _metrics_of(group.metrics, index)
            rows.append(row)
            start += row.tokens or 0
        return rows

    def _given_up(self, history: History, fate: Fate, drop: GroupDropped) -> GroupRows:
        """Make a row for each rollout that had begun, or else one for the group."""
        try:
            kept = read_dropped(history.files, drop) if drop.payload else DroppedGroup()
        except PayloadError as error:
            kept = DroppedGroup()
            self._note("groups without text", error)
        rows = [_unfinished(index, each) for index, each in enumerate(kept.transcripts)] or [RolloutRow()]
        for row in rows:
            row.engines = drop.engines
        task = self._task_of(drop, lambda: rows[0].text)
        if task.fields is None and kept.prompt is not None and not kept.cut:
            task = TaskText.of(kept.prompt, kept.answer, kept.fields)
        return _group_rows(fate, task, rows, None)

    def of_result(self, summary: Evaluated, result: TaskResult) -> GroupRows:
        try:
            stored = read_rollouts(self._run_dir, summary.step, result)
        except (RunError, RecordingError) as error:
            stored = []
            self._note("evaluated tasks without text or lengths", error)
        rows = []
        for index, reward in enumerate(result.rewards):
            row = RolloutRow(rollout=index)
            if samples := _at(stored, index):
                tokens = [token for each in samples for token in _token_ids(each.columns)]
                row = _measured(index, [each.sample for each in samples], tokens, 0)
            row.reward, row.passed = reward, _at(result.passed, index)
            row.metrics, row.finish_reason = _metrics_of(result.metrics, index), _at(result.finish_reasons, index)
            rows.append(row)
        rows = rows or [RolloutRow()]
        for row in rows:
            row.weights, row.weights_step = [summary.label], summary.step
        prompt, answer, fields = TaskText.of(None, result.answer, None)
        if self._tasks:
            prompt, answer, fields = self._tasks.of_evaluation(result, summary.step, lambda: self._given_text(rows))
        return GroupRows(
            kind="eval",
            step=summary.step,
            env=result.env,
            task=result.task,
            split=result.split,
            dropped=result.failed,
            drop_detail=result.detail if result.failed is not None else None,
            prompt=prompt,
            answer=answer,
            fields=fields,
            rollouts=rows,
        )

    def _task_of(self, result: GroupFinished | GroupDropped, given: GivenText) -> TaskText:
        return self._tasks.of_group(result.env, result.task, result.group, given) if self._tasks else TaskText()

    def _given_text(self, rows: list[RolloutRow]) -> str | None:
        if not (self._decode and rows and rows[0].sample_ids):
            return None
        return self._decode(rows[0].sample_ids[0][: rows[0].prompt_tokens])

    def _note(self, gap: str, error: Exception) -> None:
        self._unreadable[gap] += 1
        self._first_problem.setdefault(gap, str(error))


def _group_rows(fate: Fate, task: TaskText, rows: list[RolloutRow], split: str | None) -> GroupRows:
    result, drop = fate.result, fate.drop
    detail = drop.detail if drop else None
    if isinstance(result, GroupDropped) and fate.superseded:
        detail = f"{detail}; its worker had dropped it as {result.reason}: {result.detail}"
    elif isinstance(result, GroupDropped):
        detail = result.detail
    return GroupRows(
        kind="train",
        step=fate.step,
        group=result.group,
        env=result.env,
        task=result.task,
        split=split,
        trained=fate.trained,
        dropped=drop.reason if drop else None,
        drop_detail=detail,
        prompt=task.prompt,
        answer=task.answer,
        fields=task.fields,
        rollouts=rows,
    )


def _read_tokens(history: History, group: GroupFinished) -> list[int]:
    """Read the tokens of all of a group's samples. Raises `PayloadError`, also for a group that is malformed."""
    if not group.payload.extents:
        raise PayloadError(f"group {group.group} has an empty payload")
    return _token_ids(decode_columns(group, history.files.read(group.payload, 0)))


def has_valid_tokens(columns: Columns) -> bool:
    """Whether a tokenizer could decode them. A group that a packer dropped as malformed may have anything."""
    tokens = columns.get(TOKENS.name)
    if tokens is None or isinstance(tokens, Ragged):
        return False
    return bool(tokens.dtype == TOKENS.dtype and tokens.min(initial=0) >= 0)


def _token_ids(columns: Columns) -> list[int]:
    if not has_valid_tokens(columns):
        raise PayloadError("a payload holds no valid tokens")
    ids: list[int] = dense(columns, TOKENS).tolist()
    return ids


def _measured(index: int, samples: list[Sample], tokens: list[int] | None, start: int) -> RolloutRow:
    """Make a row with a rollout's lengths and weights. Its tokens, if they could be read, begin at `start`."""
    labels: list[str] = []
    turns: list[list[int]] = []  # The start and the end of each in `tokens`.
    bounds, end = [], start
    for sample in samples:
        follows = -1
        for span in sample.sampled:
            if span.start == follows:  # The weights were updated in the middle of the turn.
                turns[-1][1] = end + span.end
            else:
                turns.append([end + span.start, end + span.end])
            follows = span.end
            if span.label not in labels:
                labels.append(span.label)
        bounds.append((end, end + sample.length))
        end += sample.length
    row = RolloutRow(
        rollout=index,
        turns=len(turns),
        prompt_tokens=(turns[0][0] if turns else end) - start,
        sampled_tokens=sum([last - first for first, last in turns]),
        tokens=end - start,
        weights=labels,
        weights_step=min(map(label_step, labels)) if labels else None,
    )
    if tokens is not None:
        row.sample_ids = [tokens[first:last] for first, last in bounds]
        row.turn_ids = [tokens[first:last] for first, last in turns]
    return row


def _unfinished(index: int, transcript: list[Passage]) -> RolloutRow:
    """Make a row of what a rollout had said when its group was dropped."""
    samples: list[str] = []
    turns: list[str] = []
    in_turn = False
    for passage in transcript:
        if passage.starts_sample or not samples:
            samples.append("")
            in_turn = False
        samples[-1] += passage.text
        if passage.weights:
            if not in_turn:
                turns.append("")
            turns[-1] += passage.text
        in_turn = bool(passage.weights)
    labels = list(dict.fromkeys(passage.weights for passage in transcript if passage.weights))
    return RolloutRow(
        rollout=index,
        turns=len(turns),
        weights=labels,
        weights_step=min(map(label_step, labels), default=None),
        text=SEPARATOR.join(samples),
        completion=SEPARATOR.join(turns),
    )


def _metrics_of(metrics: Mapping[str, list[float | None]], index: int) -> dict[str, float]:
    return {name: value for name, values in metrics.items() if (value := _at(values, index)) is not None}


def _at(values: Sequence[_T] | None, index: int) -> _T | None:
    """A list may be empty in an older format, or too short in a group that a packer dropped as malformed."""
    return values[index] if values and index < len(values) else None
