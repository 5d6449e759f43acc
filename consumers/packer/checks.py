"""Everything about a finished group that could keep it from training, found before a step names it."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from consumers.packer.advantages import Advantage
from consumers.packer.turn_credit import returns_by_turn, turn_advantages
from schemas import columns
from schemas.columns import Column, Columns, Ragged
from schemas.config.packer import PackerConfig
from schemas.events import PLAIN_BATCHING, AcceptedGroup, Batching, Drop, GroupFinished, Sample, label_step
from schemas.group_payload import extent_sizes
from schemas.payload import Payload
from schemas.routed_experts import MoeLayout

NO_SIGNAL = "no_signal"
_MAX_ENV_NAME = 256
"""It becomes part of a metric's name."""


def check_shape(
    group: GroupFinished,
    layout: MoeLayout | None,
    config: PackerConfig,
    bus_bytes: int,
    batching: Batching = PLAIN_BATCHING,
) -> Drop | None:
    """Check what the event alone shows. `bus_bytes` is the broker's room for payloads."""
    fault = _rollouts_fault(group) or _prefixes_fault(group) or _columns_fault(group.columns)
    if fault := fault or _payload_fault(group.payload, extent_sizes(group, layout), bus_bytes):
        return Drop(group.group, "malformed", fault)
    prompt = max(rollout.samples[0].sampled[0].start for rollout in group.rollouts)
    if prompt >= batching.capacity(config.max_tokens):
        return Drop(group.group, "too_long", f"a prompt of {prompt} tokens fills packer.max_tokens")
    if config.drop_no_signal and (group.tie or not has_signal(group)):
        return Drop(group.group, NO_SIGNAL, group.tie or f"every reward is {group.rollouts[0].reward:g}")
    return None


class ColumnTypes:
    """The type of each column seen so far. Groups that differ in one could not be packed together."""

    def __init__(self) -> None:
        self._seen: dict[str, Column] = {}

    def check(self, group: GroupFinished) -> Drop | None:
        """Check a group that has passed every other check, and remember its columns if it passes this one too."""
        for column in group.columns:
            first = self._seen.get(column.name, column)
            if (column.dtype, column.ragged) != (first.dtype, first.ragged):
                return Drop(group.group, "malformed", f"the column {column.name} has another type in earlier groups")
        self._seen |= {column.name: column for column in group.columns}
        return None


def check_values(group: GroupFinished, stored: Columns, vocab_size: int) -> Drop | None:
    """Check the columns that were read from the group's payload."""
    tokens = columns.dense(stored, columns.TOKENS)
    if not 0 <= tokens.min() <= tokens.max() < vocab_size:
        return Drop(group.group, "malformed", f"a token is outside the vocabulary of {vocab_size}")
    if group.turn_returns:
        turns = columns.dense(stored, columns.CREDIT_TURN)
        if not 0 <= turns.min() <= turns.max() <= max(map(len, group.turn_returns)):
            return Drop(group.group, "malformed", "a token's turn has no return")
    for name, rows in stored.items():
        if rows.dtype.kind == "f" and not np.isfinite(rows.values if isinstance(rows, Ragged) else rows).all():
            return Drop(group.group, "malformed", f"a value of the column {name} is not finite")
        if isinstance(rows, Ragged) and not rows.adds_up():
            return Drop(group.group, "malformed", f"the counts of the column {name} do not add up to its values")
    return None


def score(group: GroupFinished, advantage: Advantage) -> AcceptedGroup | Drop:
    """Compute the group's advantages."""
    rewards = np.array([rollout.reward for rollout in group.rollouts])
    try:
        advantages = np.asarray(advantage(rewards), np.float32)
        by_turn = turn_advantages(group, advantage)
    except (Exception, SystemExit) as error:
        return Drop(group.group, "advantage_failed", f"{type(error).__name__}: {error}")
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        return Drop(group.group, "advantage_failed", f"rewards {rewards} gave {advantages}")
    if not np.isfinite(by_turn).all():
        return Drop(group.group, "advantage_failed", f"the turns' returns {group.turn_returns} gave {by_turn}")
    return AcceptedGroup(group.group, advantages.tolist())


def has_signal(group: GroupFinished) -> bool:
    rewards_differ = len({rollout.reward for rollout in group.rollouts}) > 1
    return rewards_differ or any(len(set(returns.values())) > 1 for returns in returns_by_turn(group))


def _rollouts_fault(group: GroupFinished) -> str | None:
    if len(group.env) > _MAX_ENV_NAME:
        return f"the environment's name is longer than {_MAX_ENV_NAME} characters"
    if not group.rollouts or not all(rollout.samples and math.isfinite(rollout.reward) for rollout in group.rollouts):
        return "a rollout has no samples or no finite reward"
    if any(len(values) != len(group.rollouts) for values in group.metrics.values()):
        return "a metric does not have one value for each rollout"
    if group.turn_returns and (
        len(group.turn_returns) != len(group.rollouts) or columns.CREDIT_TURN not in group.columns
    ):
        return "credit for turns needs returns for each rollout, and the column credit_turn"
    if not all(map(_spans_fit, group.samples())):
        return "a sample's sampled spans do not fit its tokens"
    oldest = min(label_step(span.label) for sample in group.samples() for span in sample.sampled)
    if group.oldest_step != oldest:
        return f"oldest_step is {group.oldest_step}, but its oldest tokens are from step {oldest}"
    return None


def _prefixes_fault(group: GroupFinished) -> str | None:
    lengths = [sample.length for sample in group.samples()]
    for tree in filter(None, (group.token_prefixes, group.route_prefixes)):
        if sorted(tree.order) != list(range(len(lengths))) or len(tree.shared) != len(lengths):
            return "a prefix tree does not have each sample once"
        limits = [1, *(min(lengths[left], lengths[right]) for left, right in pairwise(tree.order))]
        if any(shared >= limit for shared, limit in zip(tree.shared, limits, strict=True)):
            return "a shared prefix is not shorter than its samples"
    return None


def _columns_fault(description: Sequence[Column]) -> str | None:
    names = {column.name for column in description}
    if not len(names) == len(description) <= columns.MAX_COLUMNS:
        return f"a group has at most {columns.MAX_COLUMNS} columns, each with a name of its own"
    if not {columns.TOKENS, columns.LOGPROBS} <= set(description) or columns.LOSS_MASK.name in names:
        return "a group's columns include tokens (int32) and logprobs (float32), and no loss_mask"
    if columns.TURN_CREDIT.name in names:
        return "the column turn_credit is the packer's own"
    return None


def _payload_fault(payload: Payload, sizes: list[int], bus_bytes: int) -> str | None:
    if [extent.size for extent in payload.extents] != sizes:
        return "the payload's arrays do not have the sizes of its samples"
    start = payload.extents[0].offset if payload.inline is None else 0
    if [extent.offset for extent in payload.extents] != list(accumulate(sizes[:-1], initial=start)):
        return "the payload's arrays do not follow one another"
    # Reading allocates what the event claims.
    if payload.inline is not None and len(payload.inline) != payload.size:
        return f"the payload claims {payload.size} bytes and has {len(payload.inline)}"
    if payload.on_bus and payload.size > bus_bytes:
        return f"the payload claims {payload.size} bytes on the bus, more than bus.max_bytes"
    return None


def _spans_fit(sample: Sample) -> bool:
    position = 1  # Nothing predicts the first token.
    for span in sample.sampled:
        if not position <= span.start < span.end <= sample.length:
            return False
        position = span.end
    return bool(sample.sampled)
