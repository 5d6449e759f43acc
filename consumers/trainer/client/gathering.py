"""Reading one rank's micro-batches, with each sample's routes going straight to their place."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bus.payload_extents import Part
from bus.payloads import PayloadStore
from schemas import columns
from schemas.columns import Columns
from schemas.group_payload import row_bytes
from schemas.micro_batches import PackedBatch, decode_batches
from schemas.payload import Payload
from schemas.routed_experts import MoeLayout, filler_routes


@dataclass(frozen=True)
class GatheredBatch:
    """The arrays of a `MicroBatch`."""

    columns: Columns
    lengths: list[int]
    advantages: NDArray[np.float32]
    routes: NDArray[Any] | None
    routed: NDArray[np.bool_]
    origins: list[tuple[int, int]]


async def gather_batches(store: PayloadStore, payload: Payload) -> list[GatheredBatch]:
    extents = [np.empty(extent.size, np.uint8) for extent in payload.extents]
    await store.read_into([(payload.part(number), out) for number, out in enumerate(extents)])
    index, stored = decode_batches(extents)
    batches, start, routes = [], 0, _Routes()
    for packed in index.batches:
        end = start + packed.length()
        lengths = [sample.length for sample in packed.samples]
        advantages = [sample.advantage for sample in packed.samples]
        if packed.padding:
            lengths.append(packed.padding)
            advantages.append(0)
        token_advantages = np.repeat(np.array(advantages, np.float32), lengths)
        if columns.TURN_CREDIT.name in stored:
            token_advantages += columns.dense(stored, columns.TURN_CREDIT)[start:end]
        routed = np.zeros(end - start, np.bool_)
        batches.append(
            GatheredBatch(
                columns={name: rows[start:end] for name, rows in stored.items()},
                lengths=lengths,
                advantages=token_advantages,
                routes=routes.make_room(packed, index.layout, routed) if index.layout else None,
                routed=routed,
                origins=[(sample.group, sample.rollout) for sample in packed.samples],
            )
        )
        start = end
    await routes.read(store)
    return batches


class _Routes:
    """The routes of all of a rank's micro-batches, read in one go."""

    def __init__(self) -> None:
        self._parts: list[Part] = []
        self._truncated: list[tuple[NDArray[np.uint8], NDArray[np.uint8]]] = []

    def make_room(self, packed: PackedBatch, layout: MoeLayout, routed: NDArray[np.bool_]) -> NDArray[Any]:
        """Allocate a micro-batch's routes and write its filler rows. `read` fills the others, which are marked in `routed`."""
        routes = np.empty((len(routed), len(layout.moe_layers), layout.top_k), layout.dtype)
        flat, width, start = routes.reshape(-1).view(np.uint8), row_bytes(layout), 0
        for sample in packed.samples:
            assert sample.routes is not None
            end = start + sample.length - 1
            place = flat[start * width : end * width]
            if sample.routes.size == len(place):
                self._parts.append((sample.routes, place))
            else:  # The checksum covers the rows that truncation cuts off, so they are read too.
                self._parts.append((sample.routes, np.empty(sample.routes.size, np.uint8)))
                self._truncated.append((place, self._parts[-1][1]))
            routed[start:end] = True
            start += sample.length
        fillers = np.flatnonzero(~routed)
        routes[fillers] = filler_routes(len(fillers), layout)
        return routes

    async def read(self, store: PayloadStore) -> None:
        await store.read_into(self._parts)
        for place, whole in self._truncated:
            place[:] = whole[: len(place)]
