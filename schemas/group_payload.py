"""The payload of a finished group.

Its first extent is the group's columns, one after another, each over the tokens of all samples. With routes, each
sample then has an extent of `[length - 1, moe_layers, top_k]`, which only the rank that trains on it reads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schemas import columns
from schemas.columns import Column, Columns, Rows
from schemas.errors import PayloadError
from schemas.events import GroupFinished
from schemas.payload import Payload
from schemas.routed_experts import MoeLayout


@dataclass(frozen=True, slots=True)
class SampleArrays:
    columns: Columns
    routes: Sequence[NDArray[Any]] = ()
    """Each turn's new rows. They are written one after another, and never copied into one array first."""


def encode_group(samples: Sequence[SampleArrays]) -> tuple[tuple[Column, ...], list[Sequence[NDArray[Any]]]]:
    """The group's columns, and for each extent of its payload the arrays that it is made of."""
    parts = [Rows(sample.columns, 0, len(sample.columns[columns.TOKENS.name])) for sample in samples]
    one_of_each = {name: rows for sample in samples for name, rows in sample.columns.items()}
    joined = columns.concatenate(parts, like=columns.describe(one_of_each))
    routes = [sample.routes for sample in samples if sample.routes]
    return tuple(columns.describe(joined)), [columns.to_arrays(joined), *routes]


def decode_columns(group: GroupFinished, first_extent: NDArray[np.uint8]) -> Columns:
    """The columns of all of a group's samples, as views of `first_extent`. Raises `PayloadError` if they do not fill it."""
    ends = list(accumulate(_array_sizes(group), initial=0))
    if ends[-1] != len(first_extent):
        raise PayloadError(f"the columns of group {group.group} need {ends[-1]} bytes, and have {len(first_extent)}")
    return columns.from_arrays(group.columns, (first_extent[start:end] for start, end in pairwise(ends)))


def sample_routes(group: GroupFinished, sample: int) -> Payload | None:
    return group.payload.part(1 + sample) if len(group.payload.extents) > 1 else None


def extent_sizes(group: GroupFinished, layout: MoeLayout | None) -> list[int]:
    """The sizes that the payload's extents must have. `layout` is None in a run without routes."""
    sizes = [sum(_array_sizes(group))]
    if layout:
        sizes += [(sample.length - 1) * row_bytes(layout) for sample in group.samples()]
    return sizes


def row_bytes(layout: MoeLayout) -> int:
    """The size of one token's routes."""
    return len(layout.moe_layers) * layout.top_k * np.dtype(layout.dtype).itemsize


def _array_sizes(group: GroupFinished) -> list[int]:
    return columns.array_sizes(group.columns, sum(sample.length for sample in group.samples()))
