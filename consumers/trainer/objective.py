"""Each token's part of what an update minimises: the policy loss and the KL terms, weighted by the aggregation."""

import torch
from torch import Tensor

from consumers.trainer.divergences import kl_penalties
from consumers.trainer.losses import ScoredTokens, equal_sample_weights, load_loss
from schemas.config.trainer import LOSSES, LossConfig
from schemas.errors import ConfigError


class Objective:
    def __init__(self, config: LossConfig, *, max_reply_tokens: int) -> None:
        self.config = config
        """Its coefficients may change between steps, and its `type` may not."""
        self._max_reply_tokens = max_reply_tokens
        self._policy_loss = load_loss(config.type)

    @property
    def needs_an_advantage(self) -> bool:
        """Whether a sample whose advantages are all 0 is sure to have no gradient. Of a user's loss nothing is known."""
        config = self.config
        return config.type in LOSSES and not (config.entropy_bonus or config.kl_coef or config.distill_coef)

    def token_losses(self, tokens: ScoredTokens) -> Tensor:
        """Return one value for each token. Their sum over an update, divided by its tokens, is the update's loss."""
        config = self.config
        if not len(tokens.logprobs):
            return tokens.logprobs
        losses = self._policy_loss(tokens, config)
        if not torch.is_tensor(losses) or losses.shape != tokens.logprobs.shape or not losses.requires_grad:
            raise ConfigError("trainer.loss.type must return one value for each token, computed from tokens.logprobs")
        if config.kl_coef or config.distill_coef:
            losses = losses + kl_penalties(tokens, config)
        if config.aggregation == "sample_mean":
            return losses * equal_sample_weights(tokens)
        if config.aggregation == "constant":
            return losses * (tokens.mean_length / self._max_reply_tokens)
        return losses
