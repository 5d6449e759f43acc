"""Compiling decoder layers so that a checkpointed layer is recomputed by the same graphs that first ran it."""

from collections.abc import Callable
from typing import Any

import torch

from schemas.compat.torch_internals import try_oldest_graph_first

_MAX_GRAPHS = 64
"""The most graphs of one function. All layers share their code, and each kind of layer and of pass takes a graph.

A model with dense and MoE layers under expert parallelism needs more than torch's default of 8. If the limit is reached
between a forward pass and its recomputation, the recomputation runs uncompiled and fails.
"""


def compile_layer(forward: Callable[..., Any]) -> Callable[..., Any]:
    try_oldest_graph_first()  # Or a graph made for a later layer could take over an earlier layer's recomputation.
    options: dict[str, Any] = {"dynamic": True, "recompile_limit": _MAX_GRAPHS}  # torch's annotations omit the limit.
    return torch.compile(forward, **options)
