"""The plan for a trainer that computes a prefix once for all the samples of a micro-batch that begin with it.

Samples come in the order of their prefix trees' leaves, so those with most in common are neighbours. A *run* of
neighbours computes its first sample whole, and of each other only what the one before it lacks. Cutting a run in two
lets it fit, or evens out the ranks, and costs the prefix at the cut a second time.
"""

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from consumers.packer.plan import Bins, assign_to_ranks, bin_costs, check_sizes, fill_bins, sample_cost

MAX_EXPANSION = 8
"""A micro-batch's samples, each counted whole, add up to at most this many times its capacity.

That bounds what is still held for every token: the columns, the routes, and the keys and values that attention gathers.
"""
_PASS_OVERHEAD = 1 / 8
"""What a pass costs whatever it holds, such as gathering the weights, as a share of a full micro-batch's tokens."""
_GOOD_ENOUGH = 1.01
"""A plan within this factor of the best possible ends the search."""


def plan_shared(lengths: Sequence[int], shared: Sequence[int], *, max_tokens: int, ranks: int) -> list[Bins]:
    """As `plan_step`, but `max_tokens` bounds the tokens that a micro-batch computes.

    `shared[i]` is how many first tokens sample `i` has in common with sample `i - 1`, and is less than either's length.
    Of a few candidate plans, it returns the one in which the ranks, meeting after each micro-batch, finish first.
    """
    check_sizes(lengths, max_tokens, ranks)
    trees = _Trees(lengths, shared, max_tokens)
    runs = list(trees.runs_that_fit())
    least_count = math.ceil(sum(map(trees.size, runs)) / (max_tokens * ranks)) * ranks

    def time_of(plan: _Candidate) -> float:
        slowest_of_each_round = sorted(plan.costs, reverse=True)[::ranks]
        return sum(slowest_of_each_round) + len(slowest_of_each_round) * _PASS_OVERHEAD * max_tokens

    def is_good_enough(plan: _Candidate, total_cost: float) -> bool:
        """Whether no plan with so much work could be much faster."""
        return time_of(plan) <= _GOOD_ENOUGH * (total_cost + least_count * _PASS_OVERHEAD * max_tokens) / ranks

    best = _pack_whole(trees, runs, ranks)
    if not is_good_enough(best, sum(best.costs)):
        tight = _pack_with_cuts(trees, runs, ranks, least_count)
        best = min(best, tight, key=time_of)
        if len(tight.bins) > least_count:  # Its last micro-batches hold leftovers, so spread the work over all of them.
            best = min(best, _pack_with_cuts(trees, runs, ranks, len(tight.bins)), key=time_of)
    if not is_good_enough(best, sum(map(sample_cost, lengths))):
        apart = [range(sample, sample + 1) for sample in range(len(lengths))]
        best = min(best, _pack_whole(trees, apart, ranks), key=time_of)
    return assign_to_ranks(best.bins, best.costs, ranks)


@dataclass(frozen=True)
class _Candidate:
    bins: Bins
    costs: list[float]
    """The cost of each bin."""


class _Trees:
    """The size and cost of any run of samples, in constant time."""

    def __init__(self, lengths: Sequence[int], shared: Sequence[int], max_tokens: int) -> None:
        self.lengths = lengths
        self.max_tokens = max_tokens
        self._shared = shared
        pairs = list(zip(lengths, shared, strict=True))
        self._whole_before = [0, *accumulate(lengths)]
        self._new_before = [0, *accumulate(length - common for length, common in pairs)]
        self._cost_before = [0.0, *accumulate(sample_cost(length) - sample_cost(common) for length, common in pairs)]

    def size(self, run: range) -> int:
        """The room that `run` takes: the tokens that it computes, or more if `MAX_EXPANSION` is the tighter bound."""
        computed = self._shared[run.start] + self._new_before[run.stop] - self._new_before[run.start]
        whole = self._whole_before[run.stop] - self._whole_before[run.start]
        return max(computed, math.ceil(whole / MAX_EXPANSION))

    def cost(self, run: range) -> float:
        return self.cost_of_cut(run.start) + self._cost_before[run.stop] - self._cost_before[run.start]

    def cost_of_cut(self, sample: int) -> float:
        """What is computed a second time if a run ends just before `sample`."""
        return sample_cost(self._shared[sample])

    def fitting(self, run: range, room: int) -> range:
        """The longest start of `run` that takes at most `room`."""
        if self.size(run) <= room:
            return run
        return run[: bisect.bisect_right(range(1, len(run)), room, key=lambda count: self.size(run[:count]))]

    def runs_that_fit(self) -> Iterator[range]:
        """Yield each tree, cut into several runs if it is too large for a micro-batch."""
        roots = [sample for sample, common in enumerate(self._shared) if not common]
        for start, stop in pairwise([*roots, len(self.lengths)]):
            rest = range(start, stop)
            while (head := self.fitting(rest, self.max_tokens)) != rest:
                # Other samples can use the room that an early cut leaves, so it counts for less than a repeated token.
                cut = min(rest[1 : len(head) + 1], key=lambda at: 4 * self._shared[at] - self._new_before[at])
                yield range(rest.start, cut)
                rest = range(cut, stop)
            yield rest


def _pack_whole(trees: _Trees, runs: list[range], ranks: int) -> _Candidate:
    """Pack runs as if each were one sample."""
    costs = [trees.cost(run) for run in runs]
    bins = fill_bins([trees.size(run) for run in runs], costs, trees.max_tokens, ranks)
    return _Candidate([[sample for run in members for sample in runs[run]] for members in bins], bin_costs(bins, costs))


def _pack_with_cuts(trees: _Trees, runs: list[range], ranks: int, count: int) -> _Candidate:
    """Put each run into the cheapest of `count` bins that has room, and queue again what is better left for another.

    Runs with the longest samples go first, since a sample cannot be cut. If one finds no room, every rank gets a bin more.
    """
    bins, total = _Bins(trees.max_tokens, count), sum(map(trees.cost, runs))

    def queued(run: range) -> tuple[int, int, range]:
        return -max(trees.lengths[run.start : run.stop]), run.start, run

    queue = sorted(map(queued, runs))
    while queue:
        negated_longest, _, run = heapq.heappop(queue)
        if (found := bins.take_cheapest(with_room=-negated_longest)) is None:
            bins.add(ranks)
            heapq.heappush(queue, queued(run))
            continue
        head = trees.fitting(run, bins.rooms[found])
        if ranks > 1:
            head = _most_even(trees, run, head, bins.costs[found], total, count)
        bins.put(found, head, trees.size(head), trees.cost(head))
        if rest := run[len(head) :]:
            total += trees.cost_of_cut(rest.start)
            heapq.heappush(queue, queued(rest))
    return _Candidate(bins.members, bins.costs)


def _most_even(trees: _Trees, run: range, fitting: range, load: float, total: float, count: int) -> range:
    """Choose how much of `fitting`, the start of `run`, to add to a bin that costs `load`.

    The costliest of `count` bins costs at least as much as this one, and as their mean, which a cut raises.
    """
    if load + trees.cost(fitting) <= total / count:
        return fitting

    def costliest(head: range) -> float:
        repeated = trees.cost_of_cut(head.stop) if head != run else 0
        return max(load + trees.cost(head), (total + repeated) / count)

    return min((fitting[:length] for length in range(len(fitting), 0, -1)), key=costliest)


class _Bins:
    """Bins that are asked for less and less room."""

    def __init__(self, capacity: int, count: int) -> None:
        self._capacity = capacity
        self.members: Bins = []
        self.costs: list[float] = []
        self.rooms: list[int] = []
        self._cheapest_first: list[tuple[float, int]] = []
        self._roomiest_first: list[tuple[int, int]] = []
        """Bins that were too full when they were last looked at."""
        self.add(count)

    def add(self, count: int) -> None:
        for _ in range(count):
            heapq.heappush(self._cheapest_first, (0.0, len(self.members)))
            self.members.append([])
            self.costs.append(0.0)
            self.rooms.append(self._capacity)

    def take_cheapest(self, *, with_room: int) -> int | None:
        """Return a bin's index. The bin is not offered again until something is `put` into it."""
        while self._roomiest_first and -self._roomiest_first[0][0] >= with_room:
            _, index = heapq.heappop(self._roomiest_first)
            heapq.heappush(self._cheapest_first, (self.costs[index], index))
        while self._cheapest_first:
            _, index = heapq.heappop(self._cheapest_first)
            if self.rooms[index] >= with_room:
                return index
            heapq.heappush(self._roomiest_first, (-self.rooms[index], index))
        return None

    def put(self, index: int, samples: range, size: int, cost: float) -> None:
        self.members[index] += samples
        self.costs[index] += cost
        self.rooms[index] -= size
        heapq.heappush(self._cheapest_first, (self.costs[index], index))
