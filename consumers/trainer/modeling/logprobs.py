"""Log-probabilities and entropies of tokens, computed from logits as an engine computes them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from consumers.trainer.client.batches import MicroBatch
from consumers.trainer.modeling.kept_sets import KeptSets, kept_sets
from schemas.config.rollouts import SamplingConfig

CHUNK_LOGITS = 1 << 26
"""The most logits in one chunk: 256 MiB of float32."""
_NEGLIGIBLE = -1000.0
"""A log-probability whose exponential is zero in float32."""


def score_tokens(
    logits: Tensor,
    tokens: Tensor,
    kept: KeptSets | None = None,
    *,
    temperature: float,
    entropy_grad: bool,
    raw: bool = False,
) -> tuple[Tensor, ...]:
    """The log-probability of each of `tokens` `[n]` under its row of `logits` `[n, vocab]`, and that row's entropy.

    Like an engine, this widens them to float32 first and divides by the temperature second. With `kept`, a token's
    probability is its share of its kept set's. The entropy is always over the whole vocabulary.
    With `raw`, a third result is the log-probability at temperature 1 and over the whole vocabulary.
    """
    logprobs = torch.log_softmax(logits.float() / temperature, dim=-1)
    with torch.set_grad_enabled(entropy_grad):
        # A token that the model rules out has a log-probability of -inf, and 0 * -inf is NaN.
        entropy = -torch.linalg.vecdot(logprobs.exp(), logprobs.clamp(min=_NEGLIGIBLE))
    chosen = logprobs.gather(-1, tokens[:, None]).squeeze(-1)
    scores = chosen if kept is None else chosen - kept.log_mass(logprobs), entropy
    if not raw:
        return scores
    if temperature != 1:
        chosen = torch.log_softmax(logits.float(), dim=-1).gather(-1, tokens[:, None]).squeeze(-1)
    return *scores, chosen


def sampled_logprobs(logits: Tensor, batch: MicroBatch, sampling: SamplingConfig) -> Tensor:
    """Return the log-probability of each token of `batch` whose `loss_mask` is true, with its gradient.

    `logits` is the model's `[tokens, vocab]` output for the whole micro-batch, not shifted, and `sampling` is
    `config.sampling`. The result compares with `batch.logprobs[batch.loss_mask]`, the engine's values: the temperature
    is applied, and under top-p or top-k each token is normalised over the set of tokens that the engine sampled it
    from. Raises `RunError` if those sets are missing.
    """
    sampled = batch.loss_mask.nonzero().squeeze(-1)
    kept = kept_sets(batch, required=sampling.truncates)
    return score_tokens(
        logits[sampled - 1], batch.tokens[sampled], kept, temperature=sampling.temperature, entropy_grad=False
    )[0]


def score_in_chunks(
    hidden: Tensor,
    tokens: Tensor,
    logits_of: Callable[[Tensor], Tensor],
    kept: KeptSets | None = None,
    *,
    vocab_size: int,
    temperature: float,
    entropy_grad: bool,
    raw: bool = False,
) -> Tensor:
    """`score_tokens` of `logits_of(hidden)`, stacked. Only one chunk's logits exist at a time, in backward too."""

    def score(hidden: Tensor, tokens: Tensor, kept: KeptSets | None) -> Tensor:
        return torch.stack(
            score_tokens(logits_of(hidden), tokens, kept, temperature=temperature, entropy_grad=entropy_grad, raw=raw)
        )

    size = max(CHUNK_LOGITS // vocab_size, 1)
    if len(tokens) <= size:
        return score(hidden, tokens, kept)
    token_chunks = tokens.split(size)
    kept_chunks = [None] * len(token_chunks) if kept is None else kept.split(size)
    chunks = zip(hidden.split(size), token_chunks, kept_chunks, strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks], dim=1)
