"""One rank's micro-batches for one step, as a packer hands them to the trainer.

The payload has four extents: an `Index` in MessagePack, then the tokens (int32), the logprobs (float32) and the loss
mask (bool) of all micro-batches, one after another, padding included. Routes are named, for the reader to gather.
"""

from msgspec import Struct

from schemas.payload import Payload
from schemas.routed_experts import MoeLayout


class PlacedSample(Struct, frozen=True, array_like=True, gc=False):
    length: int
    """After truncation."""
    advantage: float
    routes: Payload | None
    """Its rows from before truncation. The first `length - 1` apply, as the last token predicts nothing."""
    group: int
    rollout: int


class PackedBatch(Struct, frozen=True, array_like=True):
    samples: list[PlacedSample]
    padding: int


class Index(Struct, frozen=True):
    layout: MoeLayout | None
    batches: list[PackedBatch]
