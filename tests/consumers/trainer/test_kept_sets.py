"""Scoring over kept sets."""

from dataclasses import replace

import pytest
import torch

from consumers.trainer.modeling.kept_sets import kept_sets
from consumers.trainer.modeling.logprobs import score_in_chunks
from rollbus.trainer import sampled_logprobs
from schemas.config.rollouts import SamplingConfig
from schemas.errors import RunError
from tests.consumers.trainer.training import (
    VOCAB,
    accumulate_gradient,
    learner_for,
    model_for,
    padding,
    run_config,
    sample,
    step_of,
)

TRUNCATED = SamplingConfig(temperature=0.7, top_p=0.5)


def with_sets(batch, sets):
    """`batch` with a kept set for each sampled token."""
    counts = torch.zeros(len(batch.tokens) + 1, dtype=torch.int64)
    counts[1:][batch.loss_mask] = torch.tensor([len(kept) for kept in sets], dtype=torch.int64)
    ids = torch.tensor([token for kept in sets for token in kept], dtype=torch.int32)
    return replace(batch, columns={"sampling_mask": torch.nested.nested_tensor_from_jagged(ids, counts.cumsum(0))})


@pytest.fixture
def batch():
    return step_of([sample(9, 0), sample(10, 1), padding(2)]).micro_batches[0]


@pytest.fixture
def sets(batch):
    """Of every size from 1 to the vocabulary's."""
    tokens = batch.tokens[batch.loss_mask].tolist()
    return [[(token + 5 * i) % VOCAB for i in range(at % VOCAB, -1, -1)] for at, token in enumerate(tokens)]


@pytest.mark.parametrize("chunk", [3, 100])
def test_scores_and_gradient_are_those_of_a_softmax_over_each_kept_set(monkeypatch, batch, sets, chunk):
    monkeypatch.setattr("consumers.trainer.modeling.logprobs.CHUNK_LOGITS", chunk * VOCAB)
    torch.manual_seed(0)
    logits, weights = (3 * torch.randn(len(sets), VOCAB)).requires_grad_(), torch.randn(len(sets))
    tokens, kept = batch.tokens[batch.loss_mask], kept_sets(with_sets(batch, sets), required=True)

    logprobs, entropy = score_in_chunks(
        logits, tokens, lambda rows: rows, kept, vocab_size=VOCAB, temperature=0.7, entropy_grad=False
    )
    (weights * logprobs).sum().backward()

    probabilities = torch.zeros_like(logits)
    for row, ids in enumerate(sets):
        probabilities[row, ids] = (logits.detach()[row, ids] / 0.7).softmax(-1)
    torch.testing.assert_close(logprobs, probabilities[range(len(sets)), tokens].log())
    torch.testing.assert_close(logits.grad, weights[:, None] * (torch.eye(VOCAB)[tokens] - probabilities) / 0.7)
    torch.testing.assert_close(entropy, torch.distributions.Categorical(logits=logits / 0.7).entropy())
    assert len(sets[0]) == 1
    assert not logits.grad[0].any()


def test_a_loop_of_ones_own_gets_the_same_scores(batch, sets):
    logits = torch.randn(len(batch.tokens), VOCAB, generator=torch.Generator().manual_seed(0))
    rows, tokens = logits[:-1][batch.loss_mask[1:]] / 0.7, batch.tokens[batch.loss_mask]

    found = sampled_logprobs(logits, with_sets(batch, sets), TRUNCATED)

    expected = [row[token] - row[ids].logsumexp(-1) for row, token, ids in zip(rows, tokens, sets, strict=True)]
    torch.testing.assert_close(found, torch.stack(expected))


def test_missing_or_unsound_sets_are_an_error(batch, sets):
    logits = torch.zeros(len(batch.tokens), VOCAB)

    with pytest.raises(RunError, match="have no kept sets"):
        sampled_logprobs(logits, batch, TRUNCATED)
    for last in [], sets[-1][:-1], sets[-1] * 2:
        with pytest.raises(RunError, match="does not list it once"):
            sampled_logprobs(logits, with_sets(batch, [*sets[:-1], last]), TRUNCATED)


def test_a_filler_needs_no_sets():
    config, step = run_config(), step_of([padding(2)])
    step = replace(step, micro_batches=[with_sets(step.micro_batches[0], [])])

    assert accumulate_gradient(learner_for(model_for(config), config), step)["loss"] == 0
