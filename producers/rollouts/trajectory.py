"""One rollout's tokens, exactly as the engines saw and sampled them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from producers.envs.scores import finite_number
from router.generate_wire import Completion
from schemas import columns
from schemas.columns import Rows, Values
from schemas.events import Sample, Span
from schemas.group_payload import SampleArrays
from schemas.sampling_mask import SAMPLING_MASK

_RESERVED_NAMES = columns.STANDARD_NAMES | {
    SAMPLING_MASK,
    columns.CREDIT_TURN.name,
    columns.TURN_CREDIT.name,
    columns.TEACHER_LOGPROBS.name,
}


@dataclass
class _Sequence:
    tokens: list[int] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    pieces: dict[str, dict[int, Values]] = field(default_factory=dict)
    """By column, the values that have been set, each under the position of its first token."""
    routes: list[NDArray[Any]] = field(default_factory=list)

    def extend(self, completion: Completion) -> None:
        start = len(self.tokens)
        self.tokens += completion.tokens
        self.pieces.setdefault(columns.LOGPROBS.name, {})[start] = completion.logprobs
        if completion.kept is not None:
            self.pieces.setdefault(SAMPLING_MASK, {})[start] = completion.kept
        self.spans += [
            Span(start + span.start, start + span.end, span.version)
            for span in completion.versions
            if span.end > span.start
        ]
        if completion.routes is not None:
            self.routes.append(completion.routes)

    def arrays(self) -> SampleArrays:
        stored: dict[str, Values] = {columns.TOKENS.name: np.array(self.tokens, columns.DTYPES[columns.TOKENS.dtype])}
        for name, pieces in self.pieces.items():
            parts, position = [], 0
            for start, values in sorted(pieces.items()):
                parts += [Rows({}, 0, start - position), Rows({name: values}, 0, len(values))]
                position = start + len(values)
            parts.append(Rows({}, 0, len(self.tokens) - position))
            stored |= columns.concatenate(parts, like=columns.describe({name: values}))
        return SampleArrays(stored, self.routes)


@dataclass(frozen=True)
class _Turn:
    """Where a reply's tokens are."""

    sequence: _Sequence
    start: int
    end: int


class Trajectory:
    """Collects turns into samples. A turn whose prompt extends the tokens so far continues the sample. Any other starts a new one.

    A turn brings routes from the previous turn's last token on, which has had none. Earlier rows are never asked for
    again, so they stay those that belong to the stored logprobs.
    """

    def __init__(self) -> None:
        self._sequences: list[_Sequence] = []
        self._turns: list[_Turn] = []
        self.engines: list[str] = []
        """The names of the engines behind its tokens, in the order of their first replies."""
        self.unanswered: list[int] = []
        """The prompt of a turn that has no reply yet."""
        self.finish_reason = ""
        self.hit_limit = False
        """Whether any reply ran out of tokens."""
        self.credits: dict[int, float] = {}
        """What `Chat.credit` gave, by the turn's index."""
        self.stop_string: str | None = None
        """The stop string that ended the last turn, if one did. Its `finish_reason` is then `stop`."""
        self.metrics: dict[str, float] = {}
        """Figures of this rollout. The mean of each becomes the step's metric `env/NAME/KEY`."""

    @property
    def tokens(self) -> list[int]:
        """The tokens of the present sample."""
        return self._sequences[-1].tokens if self._sequences else []

    @property
    def reply_lengths(self) -> list[int]:
        return [turn.end - turn.start for turn in self._turns]

    def routes_from(self, prompt: list[int]) -> int:
        return len(self.tokens) - 1 if self._extends(prompt) else 0

    def add(self, prompt: list[int], parts: list[Completion], finish_reason: str) -> None:
        """Add a whole turn, in the parts that aborts cut it into. Their routes run on from `routes_from(prompt)`."""
        if not self._extends(prompt):
            self._sequences.append(_Sequence())
        sequence = self._sequences[-1]
        sequence.tokens += prompt[len(sequence.tokens) :]
        for part in parts:
            sequence.extend(part)
            self.engines += [name for name in part.engines if name not in self.engines]
        self._turns.append(_Turn(sequence, len(prompt), len(sequence.tokens)))
        self.unanswered = []
        self.metrics["turns"] = len(self._turns)
        self.finish_reason = finish_reason
        self.hit_limit |= finish_reason == "length"
        self.stop_string = parts[-1].stop_string if parts else None

    def set_column(self, name: str, values: ArrayLike, turn: int) -> None:
        """Do `Chat.set_column`. Raises `ValueError`, naming what is wrong."""
        if not re.match(columns.NAME_PATTERN, name) or name in _RESERVED_NAMES:
            taken = ", ".join(sorted(_RESERVED_NAMES))
            raise ValueError(
                f"a column's name is up to 64 letters, digits and _, and none of {taken}; got {name!r:.80}"
            )
        if not -len(self._turns) <= turn < len(self._turns):
            raise ValueError(
                f"the column {name} is for turn {turn}, and the model has replied {len(self._turns)} times"
            )
        reply = self._turns[turn]
        count, given = reply.end - reply.start, np.array(values, np.float32)
        if given.shape not in ((), (count,)):
            raise ValueError(
                f"the column {name} takes one number, or {count} for the reply's tokens; got {given.shape}"
            )
        if not np.isfinite(given).all():
            raise ValueError(f"the column {name} has a value that is not a finite number")
        original = np.asarray(values)
        if original.dtype.kind in "iu" and (original != given.astype(np.float64)).any():
            raise ValueError(f"the column {name} is float32, which would round one of its integers")
        names = {name, columns.TOKENS.name}.union(*(sequence.pieces for sequence in self._sequences))
        if len(names) > columns.MAX_COLUMNS:
            raise ValueError(f"a group has at most {columns.MAX_COLUMNS} columns, and {name} would be one more")
        reply.sequence.pieces.setdefault(name, {})[reply.start] = np.broadcast_to(given, count)

    def credit(self, reward: float, turn: int) -> None:
        """Do `Chat.credit`. Raises `ValueError`, naming what is wrong."""
        if not -len(self._turns) <= turn < len(self._turns):
            raise ValueError(f"the credit is for turn {turn}, and the model has replied {len(self._turns)} times")
        if (value := finite_number(reward)) is None:
            raise ValueError(f"a turn's credit must be a finite number, not {reward!r:.80}")
        index = range(len(self._turns))[turn]
        self.credits[index] = self.credits.get(index, 0) + value

    def number_turns(self) -> None:
        """Add the column `CREDIT_TURN`."""
        for number, turn in enumerate(self._turns, start=1):
            values = np.full(turn.end - turn.start, number, columns.DTYPES[columns.CREDIT_TURN.dtype])
            turn.sequence.pieces.setdefault(columns.CREDIT_TURN.name, {})[turn.start] = values

    def samples(self) -> list[Sample]:
        return [Sample(len(sequence.tokens), sequence.spans) for sequence in self._sequences]

    def arrays(self) -> list[SampleArrays]:
        return [sequence.arrays() for sequence in self._sequences]

    def stretches(self) -> Iterator[tuple[list[int], str | None, bool]]:
        """Give all tokens so far, in stretches: each with its weights' label if it was sampled, and whether it starts a sample."""
        for sequence in self._sequences:
            position = 0
            for span in sequence.spans:
                if span.start > position:
                    yield sequence.tokens[position : span.start], None, position == 0
                yield sequence.tokens[span.start : span.end], span.label, False
                position = span.end
            if position < len(sequence.tokens):
                yield sequence.tokens[position:], None, position == 0
        known = len(self.tokens) if self._extends(self.unanswered) else 0
        if len(self.unanswered) > known:
            yield self.unanswered[known:], None, known == 0

    def _extends(self, prompt: list[int]) -> bool:
        return bool(self._sequences) and prompt[: len(self.tokens)] == self.tokens
