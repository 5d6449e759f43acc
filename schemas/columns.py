"""Columns: named arrays with a row for each token.

The worker writes them, and a loss reads them. The packer, the recorder and the bus between the two know only this
module, so a new column needs no change in any of them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from schemas.payload import Count

NAME_PATTERN = r"\A[A-Za-z_][A-Za-z0-9_]{0,63}\Z"
MAX_COLUMNS = 32
"""The most columns that one group may have."""

DtypeName = Literal["int32", "float32", "bool"]
DTYPES: dict[DtypeName, np.dtype[Any]] = {"int32": np.dtype("<i4"), "float32": np.dtype("<f4"), "bool": np.dtype("?")}
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_COUNT = DTYPES["int32"]


class Column(Struct, frozen=True, array_like=True, gc=False):
    """How a column is stored. A dense one is an array of one value a token; a ragged one is `counts`, then `values`."""

    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    dtype: DtypeName
    ragged_values: Count | None = None
    """How many values a ragged column has in all. None for a dense column."""

    @property
    def ragged(self) -> bool:
        return self.ragged_values is not None


TOKENS = Column("tokens", "int32")
LOGPROBS = Column("logprobs", "float32")
"""The engine's, and zero where a token was not sampled."""
LOSS_MASK = Column("loss_mask", "bool")
"""True where a token was sampled. The packer adds it."""
TEACHER_LOGPROBS = Column("teacher_logprobs", "float32")
"""In a run with a teacher: its logprob of each sampled token, and zero elsewhere."""
CREDIT_TURN = Column("credit_turn", "int32")
"""In a group with credit for turns: the turn, from 1, that sampled each token, and zero elsewhere."""
TURN_CREDIT = Column("turn_credit", "float32")
"""The advantage of a token's turn, less that of its rollout. The packer adds it."""
STANDARD_NAMES = frozenset({TOKENS.name, LOGPROBS.name, LOSS_MASK.name})


@dataclass(frozen=True)
class Ragged:
    """A column with any number of values for each token: token `i` has the next `counts[i]` of `values`."""

    counts: NDArray[np.int32]
    values: NDArray[Any]

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """Where each token's values begin, and then where the last one's end."""
        return np.concatenate([[0], self.counts.cumsum(dtype=np.int64)])

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def nbytes(self) -> int:
        return self.counts.nbytes + self.values.nbytes

    def adds_up(self) -> bool:
        """Whether `counts` share out exactly the `values`, which a column that was read need not do."""
        return bool(self.counts.min(initial=0) >= 0 and self.offsets[-1] == len(self.values))

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, tokens: slice) -> "Ragged":
        start, end, _ = tokens.indices(len(self))
        return Ragged(self.counts[start:end], self.values[self.offsets[start] : self.offsets[end]])


Values = NDArray[Any] | Ragged
Columns = Mapping[str, Values]
"""By name. All have the same number of tokens."""


class Rows(Struct, frozen=True, gc=False):
    """`length` tokens of `columns`, from `start` on. In a column that `columns` lacks, they are zero or empty."""

    columns: Columns
    start: int
    length: int


def concatenate(parts: Sequence[Rows], like: Iterable[Column]) -> dict[str, Values]:
    """Join one or more `parts` into new columns, one for each of `like`."""
    joined: dict[str, Values] = {}
    for column in like:
        name = column.name
        pieces: list[Any] = [
            part.columns[name][part.start : part.start + part.length]
            if name in part.columns
            else _blank(column, part.length)
            for part in parts
        ]
        if column.ragged:
            counts = np.concatenate([piece.counts for piece in pieces])
            joined[name] = Ragged(counts, np.concatenate([piece.values for piece in pieces]))
        else:
            joined[name] = np.concatenate(pieces)
    return joined


def _blank(column: Column, length: int) -> Values:
    dtype = DTYPES[column.dtype]
    return Ragged(np.zeros(length, _COUNT), np.empty(0, dtype)) if column.ragged else np.zeros(length, dtype)


def describe(columns: Columns) -> list[Column]:
    return [
        Column(name, _DTYPE_NAMES[rows.dtype], len(rows.values) if isinstance(rows, Ragged) else None)
        for name, rows in columns.items()
    ]


def union(descriptions: Iterable[Iterable[Column]]) -> list[Column]:
    """One column of each name, in the order in which the names first appear."""
    return list({column.name: column for columns in descriptions for column in columns}.values())


def to_arrays(columns: Columns) -> list[NDArray[Any]]:
    """The arrays to store, in the order of `describe`."""
    arrays = []
    for rows in columns.values():
        arrays += [rows.counts, rows.values] if isinstance(rows, Ragged) else [rows]
    return arrays


def array_sizes(description: Iterable[Column], tokens: int) -> list[int]:
    """The size in bytes of each stored array."""
    sizes = []
    for column in description:
        itemsize = DTYPES[column.dtype].itemsize
        if column.ragged_values is None:
            sizes.append(tokens * itemsize)
        else:
            sizes += [tokens * _COUNT.itemsize, column.ragged_values * itemsize]
    return sizes


def from_arrays(description: Iterable[Column], stored: Iterable[NDArray[np.uint8]]) -> dict[str, Values]:
    """Undo `to_arrays`, given the bytes of each array. Nothing is copied."""
    columns: dict[str, Values] = {}
    arrays = iter(stored)
    for column in description:
        if column.ragged:
            columns[column.name] = Ragged(next(arrays).view(_COUNT), next(arrays).view(DTYPES[column.dtype]))
        else:
            columns[column.name] = next(arrays).view(DTYPES[column.dtype])
    return columns


def dense(columns: Columns, column: Column) -> NDArray[Any]:
    """The array of a column that is known to be there and dense, such as `TOKENS`."""
    rows = columns[column.name]
    assert not isinstance(rows, Ragged)
    return rows
