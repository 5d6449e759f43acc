import statistics
import sys

import numpy as np
import pytest

from consumers.packer.advantages import load_advantage
from consumers.packer.checks import score
from schemas.errors import ConfigError
from tests.groups import fake_group

DEFINITIONS = {
    "mean": lambda own, others: own - statistics.mean([own, *others]),
    "normalized": lambda own, others: (own - statistics.mean([own, *others])) / statistics.stdev([own, *others]),
    "leave_one_out": lambda own, others: own - statistics.mean(others),
}


def scored(rewards, advantage):
    return score(fake_group(0, rewards=rewards).unstored(), advantage)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("size", [2, 3, 16])
def test_built_in_advantages_follow_their_definitions(name, size):
    rewards = np.random.default_rng(size).normal(3, 2, size).tolist()

    expected = [DEFINITIONS[name](own, rewards[:at] + rewards[at + 1 :]) for at, own in enumerate(rewards)]
    assert scored(rewards, load_advantage(name)).advantages == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", DEFINITIONS)
def test_equal_rewards_give_no_advantage(name):
    assert scored([0.1] * 3, load_advantage(name)).advantages == pytest.approx([0] * 3, abs=1e-9)


def test_a_users_function_is_loaded_from_its_file(tmp_path):
    (tmp_path / "mine.py").write_text("def best(rewards):\n    return [r == max(rewards) for r in rewards]\n")

    assert scored([0.2, 0.9, 0.4], load_advantage(f"{tmp_path}/mine.py:best")).advantages == [0, 1, 0]


def test_an_unknown_name_is_refused_with_the_choices():
    with pytest.raises(ConfigError, match=r"packer\.advantage.*leave_one_out"):
        load_advantage("gae")


@pytest.mark.parametrize(
    ("advantage", "detail"),
    [
        (lambda rewards: 1 / 0, "ZeroDivisionError"),
        (lambda rewards: sys.exit(3), "SystemExit"),
        (lambda rewards: None, "gave nan"),
        (lambda rewards: "high", "ValueError"),
        (lambda rewards: rewards[:1], "gave [0.]"),
        (lambda rewards: [0, float("inf")], "inf"),
    ],
)
def test_a_function_that_fails_drops_the_group_and_says_how(advantage, detail):
    drop = scored([0.0, 1.0], advantage)

    assert drop.reason == "advantage_failed"
    assert detail in drop.detail
