"""One rank's micro-batches for one step, as a packer hands them to the trainer.

The payload's first extent is an `Index` in MessagePack. Each array of the index's columns then has an extent, over the
tokens of all micro-batches, padding included. Routes are not copied: the index names them, for the reader to gather.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct, msgpack
from numpy.typing import NDArray

from schemas import columns
from schemas.columns import LOGPROBS, LOSS_MASK, TOKENS, TURN_CREDIT, Column, Columns, Ragged
from schemas.errors import PayloadError, RoutingError
from schemas.group_payload import row_bytes
from schemas.payload import Count, Payload
from schemas.routed_experts import MoeLayout


class PlacedSample(Struct, frozen=True, array_like=True, gc=False):
    length: Annotated[int, Meta(ge=1)]
    """After truncation."""
    advantage: float
    routes: Payload | None
    """Its rows from before truncation. The first `length - 1` apply, as the last token predicts nothing."""
    group: int
    rollout: int


class PackedBatch(Struct, frozen=True, array_like=True):
    samples: list[PlacedSample]
    padding: Count

    def length(self) -> int:
        """Count its tokens, padding included."""
        return sum(sample.length for sample in self.samples) + self.padding


class Index(Struct, frozen=True):
    layout: MoeLayout | None
    batches: list[PackedBatch]
    columns: tuple[Column, ...] = (TOKENS, LOGPROBS, LOSS_MASK)
    """The default is what format 1 stored without naming it."""


def decode_batches(extents: Sequence[NDArray[np.uint8]]) -> tuple[Index, Columns]:
    """Read a payload's index, and its columns as views of `extents`. Raises `PayloadError` unless the two agree."""
    try:
        index = msgpack.decode(extents[0].data if extents else b"", type=Index)
    except (ValueError, RoutingError, RecursionError, MemoryError) as error:
        raise PayloadError(f"the index of the micro-batches cannot be read: {error}") from None
    if fault := _columns_fault(index, [len(extent) for extent in extents[1:]]) or _samples_fault(index):
        raise PayloadError(f"the micro-batches are malformed: {fault}")
    stored = columns.from_arrays(index.columns, extents[1:])
    for name, rows in stored.items():
        if isinstance(rows, Ragged) and not rows.adds_up():
            raise PayloadError(f"the micro-batches are malformed: the counts of {name} do not add up to its values")
    return index, stored


def _columns_fault(index: Index, sizes: list[int]) -> str | None:
    by_name = {column.name: column for column in index.columns}
    if len(by_name) < len(index.columns) or not {TOKENS, LOGPROBS, LOSS_MASK} <= set(index.columns):
        return "a column is repeated, or one of tokens, logprobs and loss_mask is missing"
    if by_name.get(TURN_CREDIT.name, TURN_CREDIT) != TURN_CREDIT:
        return "turn_credit is not a column of floats"
    if sizes != columns.array_sizes(index.columns, sum(batch.length() for batch in index.batches)):
        return "their arrays do not have the sizes of their samples"
    return None


def _samples_fault(index: Index) -> str | None:
    if not all(batch.samples or batch.padding for batch in index.batches):
        return "one has no tokens"
    if index.layout:
        width = row_bytes(index.layout)
        for sample in (sample for batch in index.batches for sample in batch.samples):
            routes = sample.routes
            if routes is None or len(routes.extents) != 1 or routes.size < (sample.length - 1) * width:
                return f"a sample of group {sample.group} has too few routes"
            if routes.inline is not None and len(routes.inline) != routes.size:
                return f"the routes of a sample of group {sample.group} do not have the size that they claim"
    return None
