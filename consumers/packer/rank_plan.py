"""A step's plan, for the way in which the trainer runs micro-batches."""

from collections.abc import Container, Iterator, Sequence
from itertools import accumulate

from msgspec import Struct

from consumers.packer.advantages import load_advantage
from consumers.packer.padded import plan_padded
from consumers.packer.plan import Bins, plan_step, sample_cost
from consumers.packer.sharing import plan_shared
from consumers.packer.skipping import samples_to_run
from consumers.packer.updates import Split, recorded_split
from schemas.config.packer import PackerConfig
from schemas.events import AcceptedGroup, Batching, GroupFinished, PlannedUpdate, PrefixTree, RankPlan


class _Leaf(Struct, frozen=True, gc=False):
    """A sample that is to be run."""

    number: int
    """Its index among its group's samples."""
    length: int
    """After truncation."""
    shared: int
    """How many first tokens it has in common with the leaf before it."""


MAX_LISTED_PLACES = 65_536
"""The most samples and fillers that a manifest lists. Each takes up to 4 bytes."""


def plan_for_manifest(
    step: int,
    groups: Sequence[GroupFinished],
    taken: Sequence[AcceptedGroup],
    config: PackerConfig,
    *,
    batching: Batching,
    data_ranks: int,
    split: Split,
) -> RankPlan:
    """As `plan_ranks`, but a step with too many samples gets only its updates. Whoever builds it plans the rest."""
    most_fillers = data_ranks * max(len(split), 1)
    if _first_samples(groups)[-1] + most_fillers <= MAX_LISTED_PLACES:
        return plan_ranks(step, groups, taken, config, batching=batching, data_ranks=data_ranks, split=split)
    updates = [PlannedUpdate(members, 0) for members in split]
    return RankPlan(max_tokens=config.max_tokens, ranks=[], updates=updates, batching=batching)


def plan_ranks(
    step: int,
    groups: Sequence[GroupFinished],
    taken: Sequence[AcceptedGroup],
    config: PackerConfig,
    *,
    batching: Batching,
    data_ranks: int,
    split: Split,
) -> RankPlan:
    """Pack each update of `split` by itself, and give every rank the updates' micro-batches one after another."""
    capacity = batching.capacity(config.max_tokens)
    starts = _first_samples(groups)
    kept = _kept_samples(step, groups, taken, config, split) if batching.skips_zero_advantages else None
    ranks: list[Bins] = [[] for _ in range(data_ranks)]
    updates = []
    for members in split or [list(range(len(groups)))]:
        leaves, samples = [], []
        for index in members:
            numbers = range(starts[index + 1] - starts[index]) if kept is None else kept[index]
            for leaf in _leaves(groups[index], numbers, batching, capacity):
                leaves.append(leaf)
                samples.append(starts[index] + leaf.number)
        planned = _plan_update(leaves, batching, capacity, data_ranks)
        for rank, bins in zip(ranks, planned, strict=True):
            rank.extend([samples[index] for index in batch] for batch in bins)
        updates.append(PlannedUpdate(members, len(planned[0])))
    return RankPlan(max_tokens=config.max_tokens, ranks=ranks, updates=updates if split else [], batching=batching)


def skips_the_right_samples(
    plan: RankPlan, step: int, groups: Sequence[GroupFinished], taken: Sequence[AcceptedGroup], config: PackerConfig
) -> bool:
    """Whether a recorded plan suits the advantages of `taken`, which a replay may have computed in another way."""
    if not plan.batching.skips_zero_advantages:
        return True
    starts, kept = _first_samples(groups), _kept_samples(step, groups, taken, config, recorded_split(plan))
    planned = {sample for batches in plan.ranks for batch in batches for sample in batch}
    return planned == {starts[index] + number for index, numbers in kept.items() for number in numbers}


def _first_samples(groups: Sequence[GroupFinished]) -> list[int]:
    """The index in the step of each group's first sample, and then the number of samples."""
    return [0, *accumulate(sum(len(rollout.samples) for rollout in group.rollouts) for group in groups)]


def _kept_samples(
    step: int, groups: Sequence[GroupFinished], taken: Sequence[AcceptedGroup], config: PackerConfig, split: Split
) -> dict[int, set[int]]:
    """By a group's index in the step, the numbers of its samples that are not skipped."""
    is_on_policy = all(group.oldest_step >= step - 1 for group in groups)
    advantage = load_advantage(config.advantage)
    kept: dict[int, set[int]] = {}
    for members in split or [list(range(len(groups)))]:
        own_groups, own_taken = [groups[index] for index in members], [taken[index] for index in members]
        numbers = samples_to_run(own_groups, own_taken, advantage, is_on_policy=is_on_policy)
        kept.update(zip(members, numbers, strict=True))
    return kept


def _plan_update(leaves: list[_Leaf], batching: Batching, capacity: int, ranks: int) -> list[Bins]:
    lengths, shared = [leaf.length for leaf in leaves], [leaf.shared for leaf in leaves]
    if batching.layout == "padded":
        return plan_padded(lengths, max_tokens=capacity, ranks=ranks)
    if any(shared):
        return plan_shared(lengths, shared, max_tokens=capacity, ranks=ranks)
    return plan_step(lengths, max_tokens=capacity, ranks=ranks, cost=sample_cost)


def _leaves(group: GroupFinished, kept: Container[int], batching: Batching, capacity: int) -> Iterator[_Leaf]:
    """Yield the samples of `kept` in the order of the group's prefix tree."""
    lengths = [min(sample.length, capacity) for sample in group.samples()]
    tree = _shared_prefixes(group, batching) or PrefixTree(list(range(len(lengths))), [0] * len(lengths))
    common = 0
    for number, shared in zip(tree.order, tree.shared, strict=True):
        common = min(common, shared)  # Two leaves share the least that any neighbours between them do.
        if number in kept:
            yield _Leaf(number, lengths[number], common)
            common = lengths[number] - 1


def _shared_prefixes(group: GroupFinished, batching: Batching) -> PrefixTree | None:
    if batching.layout == "shared_routes":
        return group.route_prefixes or group.token_prefixes
    return group.token_prefixes if batching.layout == "shared_tokens" else None
