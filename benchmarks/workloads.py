"""Steps of made-up rollouts, with the long-tailed lengths of real ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schemas.routed_experts import MoeLayout

GROUP_SIZE = 8
VOCAB = 150_000
PROMPT = 16
LAYOUT = MoeLayout(num_layers=48, moe_layers=tuple(range(48)), num_experts=128, top_k=8)
"""Qwen3-30B-A3B's: 384 bytes a token."""


@dataclass(frozen=True)
class Sample:
    tokens: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    routes: NDArray[np.uint8] | None
    """A row for every token but the last."""


@dataclass(frozen=True)
class Workload:
    rollouts: int
    median: int
    max_tokens: int
    ranks: int
    routes: bool

    def lengths(self) -> list[int]:
        drawn = np.random.default_rng(0).lognormal(np.log(self.median), 0.8, self.rollouts)
        return [int(length) for length in drawn.clip(32, self.max_tokens)]

    def samples(self) -> list[Sample]:
        """Each sample's first token is its index, by which it is known on arrival."""
        rng, samples = np.random.default_rng(1), []
        first_experts = rng.integers(128, size=(2 * self.max_tokens, 48, 1), dtype=np.uint8)
        rows: NDArray[Any] = (first_experts + np.arange(8, dtype=np.uint8)) % 128
        for index, length in enumerate(self.lengths()):
            tokens, logprobs = rng.integers(VOCAB, size=length, dtype=np.int32), -rng.random(length, np.float32)
            tokens[0], logprobs[:PROMPT] = index, 0
            start = int(rng.integers(self.max_tokens))
            samples.append(Sample(tokens, logprobs, rows[start : start + length - 1].copy() if self.routes else None))
        return samples


WORKLOADS = {
    "math": Workload(512, 3000, 32768, 8, routes=True),
    "short": Workload(4096, 400, 8192, 8, routes=True),
    "dense": Workload(512, 3000, 32768, 8, routes=False),
    "wide": Workload(4096, 800, 4096, 64, routes=False),
}


def cost(length: int) -> float:
    """Floating-point operations of a sample in a model like Qwen3-30B-A3B."""
    return 6e9 * length + 4e5 * length**2


def plan_figures(ranks: Sequence[Sequence[Sequence[int]]]) -> dict[str, float]:
    """From the lengths in each rank's micro-batches. Lockstep is the time that ranks take together, over their mean."""
    costs = np.array([[sum(map(cost, batch)) for batch in rank] for rank in ranks])
    return {"micro_batches": costs.size, "lockstep": float(costs.max(axis=0).sum() / costs.sum(axis=1).mean())}


def raw_bytes(samples: Sequence[Sample]) -> int:
    return sum(
        array.nbytes for each in samples for array in (each.tokens, each.logprobs, each.routes) if array is not None
    )


class Arrivals:
    """Checks that each sample arrives once and unchanged."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        self._due = dict(enumerate(samples))

    def check(self, tokens: NDArray[Any], logprobs: NDArray[Any], routes: NDArray[Any] | None) -> int:
        """Of the sample that these arrays begin with, whose length it returns."""
        sample = self._due.pop(int(tokens[0]))
        length = len(sample.tokens)
        same = np.array_equal(tokens[:length], sample.tokens) and np.array_equal(logprobs[:length], sample.logprobs)
        if sample.routes is not None:
            same = same and routes is not None and np.array_equal(routes[: length - 1], sample.routes)
        if not same:
            raise AssertionError(f"sample {tokens[0]} arrived changed")
        return length

    def finish(self) -> None:
        if self._due:
            raise AssertionError(f"{len(self._due)} samples did not arrive")
