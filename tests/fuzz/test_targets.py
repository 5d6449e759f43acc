"""A short, seeded form of `make fuzz`, which needs no fuzzer."""

import importlib
import random

import pytest

from tests.fuzz.mutation import join, mutate, split
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_accepts_its_seeds_and_survives_their_mutations(name, tmp_path):
    target, rng = importlib.import_module(f"tests.fuzz.targets.{name}"), random.Random(0)
    seeds = target.seeds()
    assert all(target.check(parts, tmp_path) for parts in seeds)

    outcomes = []
    while len(outcomes) < 30 or (len(set(outcomes)) < 2 and len(outcomes) < 1000):
        outcomes.append(target.check(split(mutate(join(rng.choice(seeds)), rng)), tmp_path))

    assert set(outcomes) == {True, False}, "mutations must both reach past the parser's first checks and be refused"
