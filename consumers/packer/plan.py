"""Which samples share a micro-batch, and which rank runs it."""

import bisect
import heapq
from collections.abc import Callable, Sequence

Bins = list[list[int]]


def plan_step(lengths: Sequence[int], *, max_tokens: int, ranks: int, cost: Callable[[int], float]) -> list[Bins]:
    """For each rank its micro-batches, each a list of indices into `lengths`; an empty one is a filler.

    Every sample is placed once, no micro-batch holds more than `max_tokens`, and all ranks get the same number.
    Ranks meet at each micro-batch, so the plan first keeps that number low, and then gives the micro-batches that run
    side by side a like `cost`.
    """
    if ranks < 1:
        raise ValueError(f"ranks must be at least 1, not {ranks}")
    lengths = [int(length) for length in lengths]
    if lengths and not 0 < min(lengths) <= max(lengths) <= max_tokens:
        raise ValueError(f"lengths must be from 1 to max_tokens = {max_tokens}, not {min(lengths)} to {max(lengths)}")
    costs = [cost(length) for length in lengths]
    order = sorted(range(len(lengths)), key=lambda sample: -lengths[sample])
    tight = _tightest(order, lengths, max_tokens)
    count = -(-len(tight) // ranks) * ranks
    bins = _evenly(order, lengths, costs, max_tokens, count) or _loosened(tight, costs, count)
    return _deal(bins, costs, ranks)


def _tightest(order: list[int], lengths: list[int], max_tokens: int) -> Bins:
    """Each sample into the fullest bin with room."""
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


def _evenly(order: list[int], lengths: list[int], costs: list[float], max_tokens: int, count: int) -> Bins | None:
    """Each sample into the cheapest of `count` bins that has room. None if one finds no room."""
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


def _loosened(bins: Bins, costs: list[float], count: int) -> Bins:
    """`bins`, with the dearest ones split in two until there are `count`."""
    while len(bins) < count:
        dearest = max(bins, key=lambda members: sum(costs[sample] for sample in members) * (len(members) > 1))
        bins.append(dearest[1::2])
        del dearest[1::2]
    return bins


def _deal(bins: Bins, costs: list[float], ranks: int) -> list[Bins]:
    """Dearest first, a round at a time, with each round's dearest going to the rank that has least so far."""
    priced = sorted(((sum(costs[sample] for sample in members), members) for members in bins), reverse=True)
    plan: list[Bins] = [[] for _ in range(ranks)]
    loads = [0.0] * ranks
    for start in range(0, len(priced), ranks):
        by_load = sorted(range(ranks), key=loads.__getitem__)
        for rank, (price, members) in zip(by_load, priced[start : start + ranks], strict=True):
            plan[rank].append(sorted(members))
            loads[rank] += price
    return plan
