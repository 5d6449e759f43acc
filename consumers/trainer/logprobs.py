"""From a model's logits to the distribution that an engine samples from."""

import torch
from torch import Tensor

_NEGLIGIBLE = -1000.0
"""A log-probability whose exponential is zero in float32."""


def score_tokens(logits: Tensor, tokens: Tensor, *, temperature: float, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    """The log-probability of each of `tokens` `[n]` under its row of `logits` `[n, vocab]`, and that row's entropy.

    `logits` are what the model's own forward returns, so a family's scale or soft cap is in them already.
    Like an engine, this widens them to float32 first and divides by the temperature second.
    """
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    with torch.set_grad_enabled(entropy_grad):
        # A token that the model rules out has a log-probability of -inf, and 0 * -inf is NaN.
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=_NEGLIGIBLE))
    return logprobs.gather(-1, tokens[:, None]).squeeze(-1), entropy
