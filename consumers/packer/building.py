"""Micro-batches, as a pure function of a manifest and its groups' payloads."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from bus.committed_steps import CommittedStep
from consumers.packer.advantages import load_advantage
from consumers.packer.env_metrics import env_metrics
from consumers.packer.rank_plan import plan_ranks, skips_the_right_samples
from consumers.packer.turn_credit import credit_column
from consumers.packer.updates import ONE_UPDATE, UpdateSplitter, recorded_split
from schemas import columns
from schemas.columns import TEACHER_LOGPROBS, TURN_CREDIT, Column, Columns, Rows
from schemas.config.packer import PackerConfig
from schemas.events import PLAIN_BATCHING, Batching, GroupFinished, PlannedUpdate, RewardSum, Sample, UpdateSize
from schemas.group_payload import sample_routes
from schemas.micro_batches import Index, PackedBatch, PlacedSample
from schemas.routed_experts import MoeLayout


class _StepSample(msgspec.Struct, frozen=True, gc=False):
    """One sample of a step. There may be millions, so the garbage collector, which stops every thread, skips them."""

    group: GroupFinished
    rollout: int
    number: int
    """Its index among its group's samples."""
    offset: int
    """The row of its first token in the group's columns."""
    sample: Sample
    """Its `sampled` has the spans to train on, which is none in a masked rollout."""
    advantage: float


class StepBuilder:
    def __init__(
        self,
        step: CommittedStep,
        layout: MoeLayout | None,
        config: PackerConfig,
        data_ranks: int,
        splitter: UpdateSplitter = ONE_UPDATE,
        batching: Batching = PLAIN_BATCHING,
    ) -> None:
        self._step = step
        self._layout = layout
        self._filters = config.drop_no_signal
        self._batching = batching
        self._capacity = batching.capacity(config.max_tokens)
        self._advantage_name = config.advantage
        self._pad_multiple = config.pad_multiple
        number, taken, plan = step.manifest.step, step.manifest.taken, step.manifest.plan
        split = splitter.split_of_committed(number, len(step.groups), plan)
        planned_for = plan.max_tokens, plan.batching, len(plan.ranks), recorded_split(plan)
        same_settings = planned_for == (config.max_tokens, batching, data_ranks, split)
        # A plan that its manifest does not list has no ranks, so it is made here. Every packer makes the same.
        if not (same_settings and skips_the_right_samples(plan, number, step.groups, taken, config)):
            plan = plan_ranks(number, step.groups, taken, config, batching=batching, data_ranks=data_ranks, split=split)
        self._ranks = plan.ranks
        self._samples = _samples(step)
        self._columns = _step_columns(step.groups)
        self._group_loss_tokens = dict.fromkeys((group.group for group in step.groups), 0)
        for entry in self._samples:
            self._group_loss_tokens[entry.group.group] += self._sampled_tokens(entry.sample)
        self.groups = step.groups
        self.settings = step.manifest.settings
        self.rollouts = sum(len(group.rollouts) for group in step.groups)
        self.loss_tokens = sum(self._group_loss_tokens.values())
        self.updates = [self._update_size(update) for update in plan.updates]

    def _sampled_tokens(self, sample: Sample) -> int:
        tokens = 0
        for span in sample.sampled:
            if span.start < self._capacity:
                tokens += min(span.end, self._capacity) - span.start
        return tokens

    def _update_size(self, update: PlannedUpdate) -> UpdateSize:
        groups = [self._step.groups[index] for index in update.groups]
        loss_tokens = sum(self._group_loss_tokens[group.group] for group in groups)
        return UpdateSize(update.micro_batches, loss_tokens, sum(len(group.rollouts) for group in groups))

    def metrics(self) -> dict[str, float]:
        step, groups = self._step.manifest.step, self._step.groups
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        # After a power cut has undone some steps, a group may come from weights that are ahead of this step.
        lags = [max(0, step - 1 - group.oldest_step) for group in groups]
        metrics = {
            "reward_mean": _mean([rollout.reward for rollout in rollouts]),
            "policy_lag": _mean(lags),
            "policy_lag_max": max(lags),
            "straggler_wait_s": self._step.manifest.straggler_wait_s,
            "completion_tokens": sum(self._sampled_tokens(sample) for group in groups for sample in group.samples())
            / len(rollouts),
            "hit_max_tokens": _mean([rollout.finish_reason == "length" for rollout in rollouts]),
            "truncated": _mean([entry.sample.length > self._capacity for entry in self._samples]),
        }
        metrics |= env_metrics(groups) | self._plan_metrics()
        return metrics | self._sampled_rewards() if self._filters else metrics

    def _plan_metrics(self) -> dict[str, float]:
        """Give the tokens before sharing and skipping, the share skipped, and what routes leave of sharing."""
        metrics: dict[str, float] = {
            "sample_tokens": sum(min(each.sample.length, self._capacity) for each in self._samples)
        }
        if self._batching.skips_zero_advantages:
            run = sum(len(members) for batches in self._ranks for members in batches)
            metrics["skipped_samples"] = 1 - run / len(self._samples)
        if self._layout and self._batching.layout == "shared_routes":
            by_tokens = by_routes = 0
            for group in self._step.groups:
                if group.token_prefixes:
                    by_tokens += sum(group.token_prefixes.shared)
                    by_routes += sum((group.route_prefixes or group.token_prefixes).shared)
            metrics["prefix_route_agreement"] = by_routes / by_tokens if by_tokens else 1
        return metrics

    def _sampled_rewards(self) -> dict[str, float]:
        """Compute the mean rewards with the groups that were dropped for having no signal."""
        sums = dict(self._step.manifest.filtered)
        for group in self._step.groups:
            sums[group.env] = sums.get(group.env, RewardSum()).plus(group)
        means = {f"env/{env}/sampled_reward_mean": each.total / each.rollouts for env, each in sums.items()}
        overall = sum(each.total for each in sums.values()) / sum(each.rollouts for each in sums.values())
        return {"sampled_reward_mean": overall, **means}

    def groups_of(self, rank: int) -> list[GroupFinished]:
        """The groups whose columns `build` needs."""
        groups = (self._samples[index].group for members in self._ranks[rank] for index in members)
        return list({group.group: group for group in groups}.values())

    def build(self, rank: int, groups: Mapping[int, Columns]) -> list[list[NDArray[Any]]]:
        """The extents of the rank's payload (`schemas.micro_batches`). `groups` has each group's columns, by its id.

        Every rank gets every column that any group of the step has.
        """
        groups = self._with_turn_credit(groups)
        batches = [self._place(members) for members in self._ranks[rank]]
        loss_mask = np.zeros(sum(batch.length() for batch in batches), np.bool_)
        parts, start = [], 0
        for members, batch in zip(self._ranks[rank], batches, strict=True):
            for index, placed in zip(members, batch.samples, strict=True):
                entry = self._samples[index]
                parts.append(Rows(groups[entry.group.group], entry.offset, placed.length))
                for span in entry.sample.sampled:
                    loss_mask[start + span.start : start + min(span.end, placed.length)] = True
                start += placed.length
            parts.append(Rows({}, 0, batch.padding))
            start += batch.padding
        packed = columns.concatenate(parts, like=self._columns) | {columns.LOSS_MASK.name: loss_mask}
        index_bytes = msgspec.msgpack.encode(Index(self._layout, batches, tuple(columns.describe(packed))))
        return [[np.frombuffer(index_bytes, np.uint8)], *([array] for array in columns.to_arrays(packed))]

    def _with_turn_credit(self, groups: Mapping[int, Columns]) -> Mapping[int, Columns]:
        credited = dict(groups)
        for group, taken in zip(self._step.groups, self._step.manifest.taken, strict=True):
            if group.turn_returns and (stored := groups.get(group.group)):
                credit = credit_column(group, stored, taken.advantages, load_advantage(self._advantage_name))
                credited[group.group] = {**stored, TURN_CREDIT.name: credit}
        return credited

    def _place(self, members: list[int]) -> PackedBatch:
        entries = [self._samples[index] for index in members]
        samples = [
            PlacedSample(
                min(entry.sample.length, self._capacity),
                entry.advantage,
                sample_routes(entry.group, entry.number),
                entry.group.group,
                entry.rollout,
            )
            for entry in entries
        ]
        used = sum(sample.length for sample in samples)
        if samples and self._batching.layout != "packed":
            return PackedBatch(samples, 0)  # Padding would align nothing, since other tokens are computed than these.
        # A filler has two tokens at least, so that it goes through the same code as any other micro-batch.
        padded = math.ceil(max(used, 2) / self._pad_multiple) * self._pad_multiple
        return PackedBatch(samples, min(padded, self._capacity) - used)


def _samples(step: CommittedStep) -> list[_StepSample]:
    samples = []
    for group, taken in zip(step.groups, step.manifest.taken, strict=True):
        number, offset, masked = 0, 0, set(group.masked)
        for index, (rollout, advantage) in enumerate(zip(group.rollouts, taken.advantages, strict=True)):
            for sample in rollout.samples:
                trained = Sample(sample.length, []) if index in masked else sample
                samples.append(_StepSample(group, index, number, offset, trained, advantage))
                number, offset = number + 1, offset + sample.length
    return samples


def _step_columns(groups: list[GroupFinished]) -> list[Column]:
    """Every column that any group has. The teacher's must be in all, since a logprob of 0 would read as certainty."""
    every = columns.union(group.columns for group in groups)
    if any(group.turn_returns for group in groups):
        every.append(TURN_CREDIT)
    if all(TEACHER_LOGPROBS in group.columns for group in groups):
        return every
    return [column for column in every if column.name != TEACHER_LOGPROBS.name]


def _mean(values: list[Any]) -> float:
    return float(sum(values)) / len(values)
