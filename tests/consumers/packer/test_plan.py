import numpy as np
import pytest

from consumers.packer.plan import plan_step


def test_every_sample_is_placed_once_nothing_overflows_and_ranks_get_equal_counts():
    for seed in range(400):
        rng = np.random.default_rng(seed)
        max_tokens, ranks = int(rng.integers(1, 200)), int(rng.integers(1, 9))
        lengths = rng.integers(1, rng.integers(1, max_tokens + 1) + 1, rng.integers(0, 80)).tolist()
        cost = [float, lambda length: length**2, lambda length: 1.0, lambda length: 0.0][seed % 4]

        plan = plan_step(lengths, max_tokens=max_tokens, ranks=ranks, cost=cost)

        batches = [batch for rank in plan for batch in rank]
        assert len(plan) == ranks, seed
        assert len({len(rank) for rank in plan}) == 1, seed
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths))), seed
        assert all(sum(lengths[index] for index in batch) <= max_tokens for batch in batches), seed
        assert batches.count([]) < ranks, seed
        if seed % 4 != 3 and [] in batches:
            assert max(map(len, batches)) == 1, f"seed {seed} has a filler beside a micro-batch that could be split"


@pytest.mark.parametrize(("samples", "ranks", "each", "fillers"), [(5, 2, 3, 1), (1, 4, 1, 3)])
def test_fillers_make_up_for_samples_that_do_not_divide_among_ranks(samples, ranks, each, fillers):
    plan = plan_step([95] * samples, max_tokens=100, ranks=ranks, cost=float)

    assert [len(rank) for rank in plan] == [each] * ranks
    assert sum(rank.count([]) for rank in plan) == fillers


def test_a_long_tailed_step_is_packed_tightly_and_evenly():
    lengths = np.random.default_rng(0).lognormal(6, 1, 2000).clip(1, 8192).astype(int).tolist()

    plan = plan_step(lengths, max_tokens=8192, ranks=8, cost=float)

    loads = [sum(lengths[index] for batch in rank for index in batch) for rank in plan]
    assert len(plan[0]) == -(-sum(lengths) // (8192 * 8))
    assert max(loads) < 1.01 * min(loads)


def test_ranks_are_balanced_by_the_given_cost():
    plan = plan_step([8, 4, 4, 4, 4], max_tokens=100, ranks=2, cost=lambda length: length**2)

    assert sorted(plan) == [[[0]], [[1, 2, 3, 4]]]


@pytest.mark.parametrize(("lengths", "ranks"), [([11], 1), ([0, 5], 1), ([5], 0)])
def test_what_cannot_be_planned_is_refused(lengths, ranks):
    with pytest.raises(ValueError, match="must be"):
        plan_step(lengths, max_tokens=10, ranks=ranks, cost=float)
