"""The forward pass that gives each sampled token of a micro-batch its log-probability."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from consumers.trainer.client.batches import MicroBatch
from consumers.trainer.modeling.context_parallel import gather_scores
from consumers.trainer.modeling.kept_sets import kept_sets
from consumers.trainer.modeling.lm_head import ChunkedLmHead
from consumers.trainer.modeling.packed import Packing, check_parts
from consumers.trainer.modeling.prefix_tree import PrefixTree, separate_branches, share_prefixes
from consumers.trainer.modeling.segments import SegmentLayout
from consumers.trainer.modeling.self_check import prove_model
from consumers.trainer.modeling.transfer import to_device
from consumers.trainer.parallel import ParallelDims, reshard
from schemas.compat.transformers_internals import attention_implementation
from schemas.config.trainer import TrainerConfig
from schemas.errors import ConfigError

log = logging.getLogger("rollbus.trainer")

_CHEAP_PADDING = 1 / 8
"""The share of extra tokens that is worth paying to give each sample its own row."""


@dataclass(frozen=True)
class TokenScores:
    """What one forward pass says of a micro-batch's sampled tokens."""

    logprobs: Tensor
    """As an engine samples: at the temperature, and over the kept sets."""
    entropy: Tensor
    raw_logprobs: Tensor | None
    """At temperature 1 and over the whole vocabulary, if they were asked for."""
    disagrees: Tensor | None
    """`[all tokens, moe_layers]`: where a router would choose other experts than the engine did."""
    computed_tokens: int
    """Tokens that went through the model for this micro-batch, padding included, over the whole context group."""
    attended_pairs: int
    """Pairs of a query and a key that it sees, in a layer of full attention, over the whole context group."""


class Scorer:
    """Runs a model on micro-batches. With several ranks each pass is a collective."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: TrainerConfig,
        dims: ParallelDims,
        *,
        temperature: float,
        truncated: bool,
        max_tokens: int | None = None,
    ) -> None:
        """Padding that the scorer chooses to add keeps a micro-batch within `max_tokens`, if that is given.

        Raises `ModelError` for a model on which packing or routing replay would not be exact.
        """
        if config.attention and dims.context.size > 1:
            raise ConfigError("trainer.context_parallel needs attention by segments; leave trainer.attention unset")
        if config.attention:
            log.info("trainer.attention is set, so shared prefixes are computed for each sample")
        self._model = model
        self._replay = config.replay_routes
        self._share = config.share_prefixes
        self._truncated = truncated
        self._compiled = config.compile
        self._max_tokens = max_tokens
        segments_over = None if config.attention else dims.context
        self._layout = prove_model(model, dims.world, replay=config.replay_routes, segments_over=segments_over)
        if model.device.type == "cuda" and self.layout == "packed" and "flash" not in attention_implementation(model):
            log.warning("without a flash trainer.attention, attention costs the square of packer.max_tokens")
        self._head = ChunkedLmHead(model, dims, temperature=temperature, entropy_grad=config.loss.entropy_bonus > 0)
        reshard(model)

    @property
    def layout(self) -> Literal["segments", "packed", "padded"]:
        """What a micro-batch costs: its distinct tokens, all its tokens, or its samples times the longest."""
        if isinstance(self._layout, SegmentLayout):
            return "segments"
        return "padded" if self._layout is Packing.ROW_PER_SAMPLE else "packed"

    def set_entropy_grad(self, wanted: bool) -> None:
        """Say whether the scores' entropy is to have a gradient, which costs time."""
        self._head.set_entropy_grad(wanted)

    def score(self, batch: MicroBatch, *, raw: bool, own_routes: bool = False) -> AbstractContextManager[TokenScores]:
        """Score the sampled tokens. Call backward inside the block, because a checkpointed layer reads its routes again.

        `batch` is on the host, and the scores are on the model's device. With `own_routes` the routers choose freely,
        and the engine's routes are ignored. The ranks of a context group pass the same batch, and get the same scores.
        """
        batch = replace(batch, routes=None) if own_routes else batch
        replay = self._replay and not own_routes
        if isinstance(self._layout, SegmentLayout):
            return self._score_tree(self._layout, batch, raw=raw, replay=replay)
        return self._score_rows(self._packing_for(self._layout, batch), batch, raw=raw, replay=replay)

    @contextmanager
    def _score_tree(
        self, layout: SegmentLayout, batch: MicroBatch, *, raw: bool, replay: bool
    ) -> Iterator[TokenScores]:
        check_parts(self._model, batch.tokens, batch.lengths, batch.routes, replay=replay)
        device, context = self._model.device, layout.context
        tree = self._tree_of(batch, context.size, replay=replay)
        sampled = np.flatnonzero(batch.loss_mask.numpy())
        rows, owners = np.divmod(tree.nodes[sampled - 1], context.size)
        own = owners == context.index
        kept = kept_sets(batch, required=self._truncated)
        kept = kept.select(torch.from_numpy(own)).to(device) if kept and own.any() else None
        targets = to_device(batch.tokens.numpy()[sampled[own]], device)
        with (
            self._head.scoring(to_device(rows[own], device), targets, kept, raw=raw) as scores_of,
            layout.forward(self._model, tree, batch.tokens, batch.routes, replay=replay) as out,
        ):
            scores = scores_of(out.logits)
            if context.size > 1:
                scores = gather_scores(scores, to_device(np.flatnonzero(own), device), len(sampled), context)
            raw_logprobs = scores[2] if raw else None
            yield TokenScores(scores[0], scores[1], raw_logprobs, out.disagrees, len(tree.sources), tree.attended_pairs)

    def _tree_of(self, batch: MicroBatch, ranks: int, *, replay: bool) -> PrefixTree:
        """Leave out what neither predicts a sampled token nor has routes to compare, such as a sample's last token."""
        needed = np.roll(batch.loss_mask.numpy(), -1)
        columns = [batch.tokens.numpy()]
        if batch.routes is not None:
            needed |= batch.routed.numpy()
            if replay:
                columns.append(batch.routes.numpy())
        branches = separate_branches(batch.lengths, needed)
        if self._share:
            branches = share_prefixes(branches, *columns)
        return PrefixTree.of(branches, len(batch.tokens), ranks=ranks)

    @contextmanager
    def _score_rows(self, packing: Packing, batch: MicroBatch, *, raw: bool, replay: bool) -> Iterator[TokenScores]:
        device = self._model.device
        computed = len(batch.lengths) * max(batch.lengths) if packing is Packing.ROW_PER_SAMPLE else len(batch.tokens)
        pairs = sum(length * (length + 1) // 2 for length in batch.lengths)
        sampled = batch.loss_mask.nonzero().squeeze(-1)
        rows, targets = (
            to_device(each, device) for each in (packing.rows(batch.lengths, sampled - 1), batch.tokens[sampled])
        )
        kept = kept_sets(batch, required=self._truncated)
        routes = None if batch.routes is None else to_device(batch.routes, device)
        with (
            self._head.scoring(rows, targets, kept.to(device) if kept else None, raw=raw) as scores_of,
            packing.forward(self._model, to_device(batch.tokens, device), batch.lengths, routes, replay=replay) as out,
        ):
            scores = scores_of(out.output.logits).unbind()
            yield TokenScores(scores[0], scores[1], scores[2] if raw else None, out.disagrees, computed, pairs)

    def _packing_for(self, proven: Packing, batch: MicroBatch) -> Packing:
        """Choose a micro-batch's layout.

        Masked attention costs the square of a row's length, so samples of nearly one length get a row each if those
        fit. A compiled model keeps to one layout, since a second would double its graphs.
        """
        if self._compiled:
            return proven
        padded = len(batch.lengths) * max(batch.lengths)
        if self._max_tokens is not None and padded > self._max_tokens:
            return proven
        return Packing.ROW_PER_SAMPLE if padded <= (1 + _CHEAP_PADDING) * len(batch.tokens) else proven
