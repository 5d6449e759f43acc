import numpy as np
import pytest
import torch

from producers.engine.generation import Sampling, Sequence
from producers.engine.sampling import sample

PROBABILITIES = np.array([0.1, 0.4, 0.05, 0.25, 0.2])
LOGITS = torch.tensor(PROBABILITIES).log().float()


def draw(sequences):
    sample(LOGITS.expand(len(sequences), -1), sequences, "v")
    return [sequence.tokens[-1] for sequence in sequences]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0.25, 0]),
        ({"min_tokens": 1, "stop_tokens": frozenset({1})}, [0.1, 0, 0.05, 0.25, 0.2]),
    ],
)
def test_tokens_follow_the_processed_distribution_whose_logprobs_are_reported(settings, weights):
    expected = np.array(weights) / sum(weights)
    sequences = [Sequence(Sampling(max_tokens=9, seed=row // 8, **settings), row % 8) for row in range(8000)]

    tokens = draw(sequences)

    np.testing.assert_allclose(np.bincount(tokens, minlength=5) / len(tokens), expected, atol=0.02)
    np.testing.assert_allclose([each.logprobs[0] for each in sequences], np.log(expected[tokens]), atol=1e-5)


def test_draws_at_successive_positions_are_independent():
    sequences = [Sequence(Sampling(max_tokens=9, seed=row // 8), row % 8) for row in range(8000)]

    pairs = 5 * np.array(draw(sequences)) + draw(sequences)

    np.testing.assert_allclose(np.bincount(pairs) / 8000, np.outer(PROBABILITIES, PROBABILITIES).ravel(), atol=0.015)


def test_a_sequence_is_sampled_alike_whatever_shares_its_batch():
    kinds = [{}, {"temperature": 0}, {"top_k": 2}, {"top_p": 0.7, "logprobs": 2}, {"temperature": 3}]
    together, alone = ([Sequence(Sampling(max_tokens=9, seed=i, **kinds[i % 5]), 0) for i in range(40)] for _ in "ab")

    assert draw(together) == [draw([sequence])[0] for sequence in alone]


def test_logits_that_are_not_finite_fail_only_their_own_sequence():
    sequences = [Sequence(Sampling(max_tokens=9), index) for index in range(2)]

    sample(torch.stack([LOGITS * torch.nan, LOGITS]), sequences, "v")

    assert [sequence.finish_reason for sequence in sequences] == ["error", None]
