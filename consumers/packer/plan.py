"""Which samples share a micro-batch, and which rank runs it."""

import bisect
import heapq
import math
from collections.abc import Callable, Sequence

Bins = list[list[int]]
"""One rank's micro-batches, each a list of indices of samples."""

_ATTENTION_BREAK_EVEN_TOKENS = 15_000
"""The length at which attention costs as much as the rest of a typical large MoE."""


def sample_cost(length: int) -> float:
    """The work of a sample's first `length` tokens, in units of a token that attends to nothing."""
    return length * (1 + length / _ATTENTION_BREAK_EVEN_TOKENS)


def plan_step(lengths: Sequence[int], *, max_tokens: int, ranks: int, cost: Callable[[int], float]) -> list[Bins]:
    """Pack samples of the given `lengths` into micro-batches, and divide those among `ranks` data-parallel ranks.

    Returns a list of micro-batches for each rank, where a micro-batch is a list of indices into `lengths`. Every sample
    is placed once, and no micro-batch holds more than `max_tokens` tokens. All ranks get the same number of
    micro-batches, so some may be empty.

    `cost(length)` estimates the work of a sample; pass `float` to count tokens. Ranks wait for each other at every
    micro-batch, so the plan first keeps the number of micro-batches low, and then balances the cost of those that run
    at the same time. Raises `ValueError` if a length is not between 1 and `max_tokens`.
    """
    lengths = [int(length) for length in lengths]
    check_sizes(lengths, max_tokens, ranks)
    costs = [cost(length) for length in lengths]
    bins = fill_bins(lengths, costs, max_tokens, ranks)
    return assign_to_ranks(bins, bin_costs(bins, costs), ranks)


def check_sizes(lengths: Sequence[int], max_tokens: int, ranks: int) -> None:
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    if lengths and not 0 < min(lengths) <= max(lengths) <= max_tokens:
        raise ValueError(f"lengths must be from 1 to max_tokens = {max_tokens}, not {min(lengths)} to {max(lengths)}")


def fill_bins(lengths: list[int], costs: list[float], max_tokens: int, ranks: int) -> Bins:
    """Pack items into few bins of a like cost. Their number is a multiple of `ranks`."""
    order = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    packed = _best_fit_decreasing(order, lengths, max_tokens)
    count = math.ceil(len(packed) / ranks) * ranks
    return _longest_processing_time(order, lengths, costs, max_tokens, count) or split_costliest(packed, costs, count)


def bin_costs(bins: Bins, costs: Sequence[float]) -> list[float]:
    return [sum(costs[sample] for sample in members) for members in bins]


def _best_fit_decreasing(order: list[int], lengths: list[int], max_tokens: int) -> Bins:
    """Put each sample, longest first, into the fullest bin that has room."""
    bins: Bins = []
    rooms: list[tuple[int, int]] = []
    for sample in order:
        at = bisect.bisect_left(rooms, (lengths[sample], 0))
        if at == len(rooms):
            rooms.append((max_tokens, len(bins)))
            bins.append([])
        room, index = rooms.pop(at)
        bins[index].append(sample)
        bisect.insort(rooms, (room - lengths[sample], index))
    return bins


def _longest_processing_time(
    order: list[int], lengths: list[int], costs: list[float], max_tokens: int, count: int
) -> Bins | None:
    """Put each sample, longest first, into the cheapest of `count` bins that has room. None if one finds no room."""
    bins: Bins = [[] for _ in range(count)]
    fitting = [(0.0, index, max_tokens) for index in range(count)]
    waiting: list[tuple[int, float, int]] = []  # Bins too full for samples as long as the present one, roomiest first.
    for sample in order:
        length = lengths[sample]
        while waiting and -waiting[0][0] >= length:
            negated_room, load, index = heapq.heappop(waiting)
            heapq.heappush(fitting, (load, index, -negated_room))
        while fitting and fitting[0][2] < length:
            load, index, room = heapq.heappop(fitting)
            heapq.heappush(waiting, (-room, load, index))
        if not fitting:
            return None
        load, index, room = fitting[0]
        bins[index].append(sample)
        heapq.heapreplace(fitting, (load + costs[sample], index, room - length))
    return bins


def split_costliest(bins: Bins, costs: list[float], count: int) -> Bins:
    """Split the costliest bin of several samples in two, until there are `count` bins."""
    while len(bins) < count:
        splittable = [members for members in bins if len(members) > 1]
        costliest = max(splittable, key=lambda members: sum(costs[sample] for sample in members), default=[])
        bins.append(costliest[1::2])
        del costliest[1::2]
    return bins


def assign_to_ranks(bins: Bins, prices: list[float], ranks: int) -> list[Bins]:
    """Hand out the bins a round at a time, costliest first. A round's costliest goes to the rank with the least so far."""
    priced = sorted(zip(prices, bins, strict=True), reverse=True)
    plan: list[Bins] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(priced), ranks):
        by_load = sorted(range(ranks), key=loads.__getitem__)
        for rank, (price, members) in zip(by_load, priced[start : start + ranks], strict=True):
            plan[rank].append(sorted(members))
            loads[rank] += price
    return plan
