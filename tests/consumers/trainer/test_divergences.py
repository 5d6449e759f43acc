"""The KL terms, against divergences computed from whole distributions and plain forward passes."""

import copy

import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from consumers.trainer.divergences import kl_penalties
from consumers.trainer.losses import ScoredTokens
from consumers.trainer.modeling.kept_sets import KeptSets
from consumers.trainer.modeling.logprobs import score_in_chunks
from consumers.trainer.state.checkpoint import load_checkpoint, save_checkpoint
from schemas.config.trainer import LossConfig
from schemas.errors import ConfigError
from tests.consumers.trainer.test_learner import SAMPLES, accumulate, as_sampled, assert_same_gradients, gradients_of
from tests.consumers.trainer.training import (
    ONE_RANK,
    PROMPT,
    TEACHER,
    VOCAB,
    accumulate_gradient,
    assert_identical,
    learner_for,
    model_for,
    numbered_step,
    padding,
    run_config,
    step_of,
    write_model,
)


def logprobs_under(model, each, temperature=1.0):
    """Of the sample's sampled tokens, from a plain forward pass."""
    logits = model(each["tokens"][None]).logits[0, PROMPT - 1 : -1]
    return Categorical(logits=logits / temperature).log_prob(each["tokens"][PROMPT:])


def taught(each, teacher):
    return each | {TEACHER: torch.cat([torch.zeros(PROMPT), logprobs_under(teacher, each).detach()])}


@pytest.mark.parametrize("coef", ["distill_coef", "kl_coef"])
def test_over_a_stale_samplers_tokens_the_term_has_the_value_and_gradient_of_the_exact_kl(coef):
    torch.manual_seed(0)
    logits = torch.randn(VOCAB, requires_grad=True)
    other, sampler = torch.randn(VOCAB).log_softmax(0), (logits.detach() + 0.3 * torch.randn(VOCAB)).log_softmax(0)
    exact = 0.5 * kl_divergence(Categorical(logits=logits), Categorical(logits=other))
    own = logits.log_softmax(0)
    others = {"raw_logprobs": own, "teacher_logprobs": other, "reference_logprobs": other}
    tokens = ScoredTokens(own, sampler, torch.zeros(VOCAB), torch.arange(VOCAB), 1, **others)

    expectation = sampler.exp() @ kl_penalties(tokens, LossConfig(**{coef: 0.5}))

    torch.testing.assert_close(expectation, exact)
    torch.testing.assert_close(torch.autograd.grad(expectation, logits), torch.autograd.grad(exact, logits))


def test_raw_logprobs_ignore_the_temperature_and_the_kept_sets(monkeypatch):
    monkeypatch.setattr("consumers.trainer.modeling.logprobs.CHUNK_LOGITS", 2 * VOCAB)
    logits, tokens = torch.randn(5, VOCAB, generator=torch.Generator().manual_seed(0)), torch.arange(5)
    alone = KeptSets(torch.ones(5, dtype=int), tokens)

    for temperature in 1, 0.5:
        settings = {"vocab_size": VOCAB, "temperature": temperature, "entropy_grad": False, "raw": True}
        logprobs, _, raw = score_in_chunks(logits, tokens, torch.clone, alone, **settings)

        assert not logprobs.any()
        torch.testing.assert_close(raw, Categorical(logits=logits).log_prob(tokens))


def test_a_teacher_equal_to_the_student_gives_no_gradient_at_another_temperature():
    config = run_config(temperature=0.5, loss={"distill_coef": 1})
    model, stranger = model_for(config), model_for(run_config(seed=1))
    samples = [as_sampled(model, each, 0.5) | {"advantages": 0 * each["advantages"]} for each in SAMPLES]

    same, other = (
        learner_for(model_for(config), config).train_on(step_of([taught(each, teacher) for each in samples]))
        for teacher in (model, stranger)
    )

    assert abs(same["teacher_kl"]) < 1e-6
    assert same["grad_norm"] < 1e-4 * other["grad_norm"]


@pytest.mark.parametrize("reward", [0, 1])
def test_distillation_alone_or_with_reward_has_the_gradient_of_a_calculation_by_sample(tmp_path, reward):
    loss = {"type": "truncated_is", "distill_coef": 0.3}
    config = run_config(write_model(tmp_path / "student", "llama"), temperature=2, loss=loss)
    model, teacher = model_for(config), model_for(run_config())
    samples = [taught(each, teacher) | {"advantages": reward * each["advantages"]} for each in SAMPLES]
    terms, gaps = [], []
    for each in samples:
        tempered, raw = logprobs_under(model, each, 2), logprobs_under(model, each)
        weight = (tempered - each["logprobs"][PROMPT:]).exp().clamp(max=3).detach()
        gaps.append(raw - each[TEACHER][PROMPT:])
        terms.append(weight * (0.3 * gaps[-1] ** 2 / 2 - each["advantages"][PROMPT:] * tempered))
    torch.cat(terms).mean().backward()

    filler = [padding(4) | {TEACHER: torch.zeros(4)}]
    metrics, gradients = accumulate(step_of(samples[:2], filler, samples[2:], routes=False), config)

    assert_same_gradients(gradients, gradients_of(model))
    assert metrics["teacher_kl"] == pytest.approx(torch.cat(gaps).mean().item(), rel=1e-5)


def test_distilling_from_rollouts_without_a_teachers_logprobs_is_an_error():
    with pytest.raises(ConfigError, match="distill_coef is set, and step 3 has rollouts without a teacher's"):
        accumulate(numbered_step(3), run_config(loss={"distill_coef": 1}))


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 2}}, {"train_only": ["*.mlp.gate.*"]}])
def test_the_reference_is_the_random_first_model_with_its_own_routes_also_after_a_resume(tmp_path, settings):
    config = run_config(loss={"kl_coef": 0.7, "kl_estimator": "k3"}, **settings)
    first = learner_for(model_for(config), config)
    for number in 1, 2:
        first.train_on(numbered_step(number))
    save_checkpoint(first.optimizer, ONE_RANK, 2, tmp_path)
    model, start = model_for(config), model_for(run_config())
    learner = learner_for(model, config)
    load_checkpoint(learner.optimizer, ONE_RANK, 2, tmp_path)
    weights = copy.deepcopy(model.state_dict())
    samples = [as_sampled(model, each) | {"advantages": 0 * each["advantages"]} for each in SAMPLES]
    ratios = torch.cat([(logprobs_under(start, each).detach() - logprobs_under(model, each)).exp() for each in samples])
    expected = (ratios - ratios.log() - 1).mean()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    slopes = dict(zip(trained, torch.autograd.grad(0.7 * expected, list(trained.values())), strict=True))

    metrics = accumulate_gradient(learner, step_of(samples[:2], samples[2:]))

    assert metrics["ref_kl"] == pytest.approx(expected.item(), rel=1e-2)
    assert metrics["ref_kl"] > 1e-6
    for name, slope in slopes.items():
        assert (trained[name].grad - slope).norm() <= 1e-3 * slope.norm(), name
    assert_identical(model.state_dict(), weights)
    assert learner.reference.nbytes == sum(parameter.nbytes for parameter in trained.values())


def test_scoring_the_reference_without_a_penalty_changes_no_weight():
    models, reported = [], []
    for loss in {}, {"score_reference": True}:
        config = run_config(loss=loss)
        models.append(model_for(config))
        learner = learner_for(models[-1], config)
        reported.append([learner.train_on(numbered_step(number)) for number in (1, 2)][-1].keys())

    assert_identical(models[1].state_dict(), models[0].state_dict())
    assert reported[1] - reported[0] == {"ref_kl"}
