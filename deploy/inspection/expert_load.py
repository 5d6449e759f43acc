"""How evenly the tokens of some groups were spread over each layer's experts."""

from collections.abc import Iterable, Iterator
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
    groups: int
    """How many groups they came from."""


def expert_load(history: History, groups: Iterable[GroupFinished]) -> ExpertLoad | None:
    """Count the routes of `groups`, up to the sample that passes 64 MiB or 4,096 samples.

    Returns None for a model without experts, and if no routes can be read.
    """
    layout = history.model.layout if history.model else None
    if layout is None:
        return None
    counts = np.zeros((len(layout.moe_layers), layout.num_experts), np.int64)
    tokens = samples = size = 0
    counted: set[int] = set()
    for group, routes in _routes_in_turn(history, list(groups)):
        for layer, layer_counts in enumerate(counts):
            layer_counts += np.bincount(routes[:, layer].ravel(), minlength=layout.num_experts)
        tokens, samples, size = tokens + len(routes), samples + 1, size + routes.nbytes
        counted.add(group)
        if samples >= _MOST_SAMPLES or size >= _MOST_ROUTE_BYTES:
            break
    if not tokens:
        return None
    return ExpertLoad(layout.moe_layers, counts / counts.mean(axis=1, keepdims=True), tokens, len(counted))


def _routes_in_turn(history: History, groups: list[GroupFinished]) -> Iterator[tuple[int, NDArray[np.integer]]]:
    """Yield each group's id and its first sample's routes, then those of its second sample, and so on.

    In a large model one group can reach the limit alone, and the load of one task says little about a step's.
    A sample whose payload was deleted or is damaged is left out.
    """
    most = max((len(group.payload.extents) - 1 for group in groups), default=0)
    for sample in range(most):
        for group in groups:
            if sample >= len(group.payload.extents) - 1:
                continue
            try:
                routes = history.routes(group, sample)
            except PayloadError:
                continue
            if routes is not None:
                yield group.group, routes
