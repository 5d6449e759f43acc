"""Losses, as pure functions from the sampled tokens of a micro-batch to one value a token.

The caller sums those values over a whole update and divides by its tokens, so no loss depends on the packing.

A built-in loss bounds the ratio `r` of a token's probability to its *anchor*. In a step of one update the anchor is the
sampler's probability, so `r` corrects for both stale weights and the engine's arithmetic. In a step of several, the
anchor is the probability under the step's first weights, and the loss is multiplied by the constant `w`: the anchor
over the sampler's probability, capped. That is the decoupled objective of Hilton et al. (arXiv:2110.00641).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from schemas.config.trainer import LOSSES, LossConfig
from schemas.runtime.user_code import load_callable

_MAX_RATIO = 3
_DPPO_MAX_RATIO = 20
_DEFAULT_CLIPS = {"grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4), "cispo": (1, 2)}


@dataclass(frozen=True)
class ScoredTokens:
    """What your own `loss(tokens, config)` gets as `tokens`: the tokens that the model generated in one micro-batch.

    Each tensor has one value for each such token, in order. Prompts, tool results and padding are left out. The loss
    must return a tensor of the same shape. *Raw* log-probabilities are at temperature 1 and over the whole vocabulary;
    the others follow the `[sampling]` settings.
    """

    logprobs: Tensor
    """Log-probabilities under the weights in training, with their gradient."""
    sampler_logprobs: Tensor
    """Log-probabilities under the weights and the engine that sampled the tokens."""
    advantages: Tensor
    """Each token's advantage: that of its rollout, or of its turn if turns have rewards of their own."""
    samples: Tensor
    """The index of each token's sample within the micro-batch, as int64."""
    mean_length: float
    """The mean number of sampled tokens in a rollout, over the whole optimiser update and all ranks."""
    columns: Mapping[str, Tensor] = field(default_factory=dict)
    """The values that environments attached with `Chat.set_column`, by name."""
    token_ids: Tensor | None = None
    """The token ids, as int64. The trainer always sets this field."""
    first_logprobs: Tensor | None = None
    """PPO's old log-probabilities: under the weights that the step began with, without a gradient.

    The trainer always sets this field.
    """
    several_updates: bool = False
    """Whether the step makes more than one optimiser update, as `trainer.updates_per_step` decides."""
    reference_logprobs: Tensor | None = None
    """Raw log-probabilities under the model that the run began with. None unless `kl_coef` or `score_reference` is set."""
    teacher_logprobs: Tensor | None = None
    """Raw log-probabilities under the teacher. None if the run has no teacher."""
    raw_logprobs: Tensor | None = None
    """Raw log-probabilities under the weights in training, with their gradient.

    Compare these with `reference_logprobs` or `teacher_logprobs`. None if both of those are None.
    """

    @property
    def log_ratio(self) -> Tensor:
        """The log of the importance ratio: `logprobs - sampler_logprobs`."""
        return self.logprobs - self.sampler_logprobs

    @property
    def anchor_logprobs(self) -> Tensor:
        """What the built-in losses clip around: `first_logprobs` if `several_updates`, else `sampler_logprobs`."""
        if not self.several_updates:
            return self.sampler_logprobs
        assert self.first_logprobs is not None
        return self.first_logprobs


Loss = Callable[[ScoredTokens, LossConfig], Tensor]


def grpo(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """The clipped objective `-min(r A, clip(r) A)`, where `A` is the advantage.

    Clipping alone leaves `r` unbounded where `A` is negative, so `r` is also capped at `max_ratio`.
    """
    ratio = capped_ratio(_moved(tokens), config)
    return _clipped(ratio, tokens.advantages, _bounds(config, "grpo")) * capped_ratio(_mismatch(tokens), config)


def truncated_is(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """The policy gradient, weighted by `min(r, max_ratio)`."""
    return _weighted(capped_ratio(_moved(tokens), config) * capped_ratio(_mismatch(tokens), config), tokens)


def masked_is(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """The policy gradient, weighted by `r`, of the tokens whose `r` and `w` are within a factor of `max_ratio` of 1."""
    limit = _log_cap(config)
    return truncated_is(tokens, config) * ((_moved(tokens).abs() <= limit) & (_mismatch(tokens).abs() <= limit))


def gspo(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """Clips each sample's geometric mean of `r`, and gives every sample the same weight. `w` is such a mean too."""
    sample, means = _sample_means(_moved(tokens), tokens)
    losses = _clipped(capped_ratio(means, config)[sample], tokens.advantages, _bounds(config, "gspo"))
    _, mismatches = _sample_means(_mismatch(tokens), tokens)
    return losses * equal_sample_weights(tokens) * capped_ratio(mismatches, config)[sample]


def cispo(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """The policy gradient, weighted by `clip(r)`, so that every token keeps a gradient."""
    weights = _moved(tokens).detach().exp().clamp(*_bounds(config, "cispo"))
    return _weighted(weights * capped_ratio(_mismatch(tokens), config), tokens)


def dppo(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """The policy gradient, weighted by `r`, within a trust region.

    A token gets no gradient once its probability has moved by more than `max_divergence` in its advantage's direction.
    """
    ratio, correction = (capped_ratio(each, config, _DPPO_MAX_RATIO) for each in (_moved(tokens), _mismatch(tokens)))
    return _weighted(ratio * correction * _in_trust_region(tokens, config), tokens)


def load_loss(name: str) -> Loss:
    builtins = {builtin: globals()[builtin] for builtin in LOSSES}
    return load_callable(name, key="trainer.loss.type", builtins=builtins)


def is_clipped(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    """Return whether the built-in loss `config.type` clips, caps or masks each token for its `r`.

    A token whose advantage is 0 has nothing to clip.
    """
    moved, limit = _moved(tokens), _log_cap(config)
    match config.type:
        case "grpo" | "gspo":
            if config.type == "gspo":
                sample, means = _sample_means(moved, tokens)
                moved = means[sample]
            low, high = _bounds(config, config.type)
            clipped = torch.where(tokens.advantages > 0, moved.exp() > high, moved.exp() < low) | (moved > limit)
        case "truncated_is":
            clipped = moved > limit
        case "masked_is":
            clipped = moved.abs() > limit
        case "cispo":
            low, high = _bounds(config, "cispo")
            clipped = (moved.exp() < low) | (moved.exp() > high)
        case "dppo":
            clipped = ~_in_trust_region(tokens, config) | (moved > _log_cap(config, _DPPO_MAX_RATIO))
        case _:
            raise AssertionError(f"{config.type} is no built-in loss")
    return clipped & (tokens.advantages != 0)


def mismatch_kl(tokens: ScoredTokens) -> Tensor:
    """`r - log r - 1` for the ratio to the sampler. Its mean estimates the KL divergence from the sampler to the trainer."""
    log_ratio = tokens.log_ratio.detach()
    return torch.expm1(log_ratio) - log_ratio


def equal_sample_weights(tokens: ScoredTokens) -> Tensor:
    """Return the weights that turn an update's mean over tokens into the mean over its samples of each sample's mean."""
    _, sample, lengths = tokens.samples.unique_consecutive(return_inverse=True, return_counts=True)
    weights: Tensor = tokens.mean_length / lengths[sample]
    return weights


def capped_ratio(log_ratio: Tensor, config: LossConfig, max_ratio: float = _MAX_RATIO) -> Tensor:
    """Return a ratio, capped. The cap comes before `exp`, whose overflow would turn a zero gradient into NaN."""
    return log_ratio.clamp(max=_log_cap(config, max_ratio)).exp()


def _log_cap(config: LossConfig, max_ratio: float = _MAX_RATIO) -> float:
    return math.log(config.max_ratio or max_ratio)


def _moved(tokens: ScoredTokens) -> Tensor:
    """`log r`."""
    return tokens.logprobs - tokens.anchor_logprobs


def _mismatch(tokens: ScoredTokens) -> Tensor:
    """`log w` before its cap. It is exactly 0 in a step of one update."""
    return tokens.anchor_logprobs - tokens.sampler_logprobs


def _in_trust_region(tokens: ScoredTokens, config: LossConfig) -> Tensor:
    return (tokens.logprobs.exp() - tokens.anchor_logprobs.exp()) * tokens.advantages.sign() <= config.max_divergence


def _sample_means(values: Tensor, tokens: ScoredTokens) -> tuple[Tensor, Tensor]:
    """Return each token's index into the means, and the mean of `values` in each sample."""
    _, sample, lengths = tokens.samples.unique_consecutive(return_inverse=True, return_counts=True)
    return sample, torch.zeros_like(lengths, dtype=torch.float32).index_add(0, sample, values) / lengths


def _bounds(config: LossConfig, loss: str) -> tuple[float, float]:
    """Return the range that `r` is clipped to."""
    low, high = _DEFAULT_CLIPS[loss]
    return 1 - (config.clip_low or low), 1 + (config.clip_high or high)


def _clipped(ratio: Tensor, advantages: Tensor, bounds: tuple[float, float]) -> Tensor:
    return -torch.minimum(ratio * advantages, ratio.clamp(*bounds) * advantages)


def _weighted(weights: Tensor, tokens: ScoredTokens) -> Tensor:
    return -weights.detach() * tokens.advantages * tokens.logprobs
