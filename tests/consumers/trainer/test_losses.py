import math

import pytest
import torch

from consumers.trainer.logprobs import score_tokens
from consumers.trainer.losses import ScoredTokens, grpo_loss, mismatch_kl
from schemas.config.trainer import LossConfig

CONFIG = LossConfig(clip_low=0.2, clip_high=0.3, max_ratio=4)


def by_hand(ratio, advantage):
    """The loss of one token, and its derivative by the token's log-probability."""
    if advantage > 0 and ratio > 1.3:
        return -1.3 * advantage, 0
    if advantage < 0 and ratio < 0.8:
        return -0.8 * advantage, 0
    if ratio > 4:
        return -4 * advantage, 0
    return -ratio * advantage, -ratio * advantage


def scored(ratios, advantages):
    sampler = torch.linspace(-9, -3, len(ratios))
    return ScoredTokens((sampler + torch.tensor(ratios).log()).requires_grad_(), sampler, torch.tensor(advantages))


@pytest.mark.parametrize("advantage", [-1.5, 0.0, 0.7])
def test_the_loss_and_its_gradient_match_a_calculation_by_cases(advantage):
    ratios = [0.01, 0.79, 0.81, 1.0, 1.29, 1.31, 3.9, 4.1, 15.0]
    tokens = scored(ratios, [advantage] * len(ratios))

    losses = grpo_loss(tokens, CONFIG)
    losses.sum().backward()

    values, slopes = zip(*(by_hand(ratio, advantage) for ratio in ratios), strict=True)
    assert losses.tolist() == pytest.approx(values, rel=1e-5)
    assert tokens.logprobs.grad.tolist() == pytest.approx(slopes, rel=1e-5)


def test_a_ratio_too_large_for_a_float_gives_a_finite_loss_and_no_gradient():
    tokens = ScoredTokens(torch.zeros(2, requires_grad=True), torch.full((2,), -9999.0), torch.tensor([1.0, -1.0]))

    losses = grpo_loss(tokens, CONFIG)
    losses.sum().backward()

    assert losses.tolist() == pytest.approx([-1.3, 4])
    assert tokens.logprobs.grad.tolist() == [0, 0]


def test_the_mismatch_is_r_less_log_r_less_one():
    ratios = [0.5, 1.0, 3.0]

    estimates = mismatch_kl(scored(ratios, [0.0] * 3))

    assert estimates.tolist() == pytest.approx([r - math.log(r) - 1 for r in ratios], abs=1e-5)


def test_tokens_are_scored_in_float32_at_the_sampling_temperature():
    logits = torch.randn(5, 40, generator=torch.Generator().manual_seed(0)).mul(5).bfloat16()
    tokens = torch.arange(5)

    logprobs, entropy = score_tokens(logits, tokens, temperature=0.7, entropy_grad=False)

    policy = torch.distributions.Categorical(logits=logits.double() / 0.7)
    torch.testing.assert_close(logprobs, policy.log_prob(tokens).float())
    torch.testing.assert_close(entropy, policy.entropy().float())


def test_a_token_that_the_model_rules_out_leaves_the_entropy_and_its_gradient_finite():
    logits = torch.tensor([[0.0, 0.0, -math.inf]], requires_grad=True)

    _, entropy = score_tokens(logits, torch.tensor([0]), temperature=1, entropy_grad=True)
    (5 * entropy).sum().backward()

    assert entropy.item() == pytest.approx(math.log(2))
    assert logits.grad.isfinite().all()
