"""Losses, as pure functions from the sampled tokens of a micro-batch to one value a token.

The caller sums those values over the whole step and divides by its tokens, so no loss depends on the packing.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from schemas.config.trainer import LossConfig


@dataclass(frozen=True)
class ScoredTokens:
    """The sampled tokens of a micro-batch, in order. Each field is float32 `[tokens]`."""

    logprobs: Tensor
    """Under the weights in training, with their gradient."""
    sampler_logprobs: Tensor
    """Under the weights and the engine that sampled them."""
    advantages: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.sampler_logprobs


def grpo_loss(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """`-min(r A, clip(r) A)`, with `r` a token's probability over the sampler's, held below `max_ratio`.

    A step makes one update, so this one ratio corrects for both stale weights and the engine's arithmetic.
    Clipping alone leaves `r` unbounded where the advantage is negative; `max_ratio` closes that side.
    """
    # Bounded before `exp`, whose overflow would turn a zero gradient into NaN.
    ratio = tokens.log_ratio.clamp(max=math.log(config.max_ratio)).exp()
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -torch.minimum(ratio * tokens.advantages, clipped * tokens.advantages)


def mismatch_kl(tokens: ScoredTokens) -> Tensor:
    """`r - log r - 1`, whose mean estimates the KL divergence from the sampler to the trainer."""
    log_ratio = tokens.log_ratio.detach()
    return torch.expm1(log_ratio) - log_ratio
