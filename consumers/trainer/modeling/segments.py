"""The forward pass over a micro-batch's prefix tree, with attention by segments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from consumers.trainer.modeling.attention import Segments, attention_by
from consumers.trainer.modeling.attention_kernels import Kernel
from consumers.trainer.modeling.context_parallel import gather_nodes
from consumers.trainer.modeling.prefix_tree import PrefixTree
from consumers.trainer.modeling.routing_replay import replay_routes
from consumers.trainer.modeling.transfer import to_device
from consumers.trainer.parallel import Axis


@dataclass(frozen=True)
class SegmentsOutput:
    logits: Tensor
    """What the model returned for this rank's nodes."""
    disagrees: Tensor | None
    """As `PackedOutput.disagrees`, for the whole micro-batch. False for a token that was not computed."""


@dataclass(frozen=True)
class SegmentLayout:
    """Lays a micro-batch out as one row of its distinct tokens, which the ranks of `context` split between them."""

    kernel: type[Kernel]
    context: Axis

    @contextmanager
    def forward(
        self, model: Any, tree: PrefixTree, tokens: Tensor, routes: Tensor | None, *, replay: bool
    ) -> Iterator[SegmentsOutput]:
        """Run this rank's nodes of `tree`. `tokens` and `routes` are the whole micro-batch's, on the host."""
        device, own = model.device, slice(self.context.index, None, self.context.size)
        sources = tree.sources[own]
        segments = Segments(self.kernel(tree, device), self.context)
        with ExitStack() as contexts:
            run = None
            if routes is not None:
                own_routes = to_device(routes.numpy()[sources], device)[None]
                run = contexts.enter_context(replay_routes(model, own_routes, force=replay))
            own_tokens = to_device(tokens.numpy()[sources], device).long()
            inputs = contexts.enter_context(attention_by(model, segments, own_tokens))
            output = model(**inputs, position_ids=to_device(tree.positions[own].copy(), device)[None])
            disagrees = None
            if run is not None and run.disagrees is not None:
                nodes = to_device(tree.nodes, device)
                of_nodes = gather_nodes(run.disagrees[0].to(torch.uint8), self.context).bool()
                disagrees = of_nodes[nodes] & (nodes >= 0)[:, None]
            yield SegmentsOutput(output.logits, disagrees)
