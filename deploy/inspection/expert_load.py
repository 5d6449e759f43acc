"""How evenly the tokens of some groups were spread over each layer's experts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bus.recording.history import History
from schemas.errors import PayloadError
from schemas.events import GroupFinished

_MOST_ROUTE_BYTES = 64 << 20
_MOST_SAMPLES = 4096


class ExpertLoad(NamedTuple):
    layers: tuple[int, ...]
    """The decoder layers that route."""
    load: NDArray[np.float64]
    """`[layers, experts]`: each expert's share of its layer's tokens, divided by its share under an even load."""
    tokens: int
    """How many were counted, those of prompts included."""


def expert_load(history: History, groups: Iterable[GroupFinished]) -> ExpertLoad | None:
    """Count the routes of `groups`, up to the group that passes 64 MiB or 4,096 samples.

    Returns None for a model without experts, and if no routes can be read.
    """
    layout = history.model.layout if history.model else None
    if layout is None:
        return None
    counts = np.zeros((len(layout.moe_layers), layout.num_experts), np.int64)
    tokens = samples = size = 0
    for group in groups:
        for routes in _readable_routes(history, group):
            for layer, layer_counts in enumerate(counts):
                layer_counts += np.bincount(routes[:, layer].ravel(), minlength=layout.num_experts)
            tokens, samples, size = tokens + len(routes), samples + 1, size + routes.nbytes
        if samples >= _MOST_SAMPLES or size >= _MOST_ROUTE_BYTES:
            break
    return ExpertLoad(layout.moe_layers, counts / counts.mean(axis=1, keepdims=True), tokens) if tokens else None


def _readable_routes(history: History, group: GroupFinished) -> Iterable[NDArray[np.integer]]:
    """A group whose payload was deleted or is damaged is left out."""
    try:
        for sample in range(len(group.payload.extents) - 1):
            if (routes := history.routes(group, sample)) is not None:
                yield routes
    except PayloadError:
        return
