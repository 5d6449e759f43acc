"""Everything about a finished group that could keep it from training, found before a step names it."""

import math

import numpy as np

from consumers.packer.advantages import Advantage
from schemas.config.run import PackerConfig
from schemas.events import Drop, GroupFinished, Sample, Taken
from schemas.group_arrays import SampleArrays, extent_sizes
from schemas.routed_experts import MoeLayout


def check_shape(group: GroupFinished, layout: MoeLayout | None, config: PackerConfig) -> Drop | None:
    """What the event alone shows."""
    if not group.rollouts or not all(rollout.samples and math.isfinite(rollout.reward) for rollout in group.rollouts):
        return Drop(group.group, "malformed", "a rollout has no samples or no finite reward")
    if not all(map(_spans_fit, group.samples())):
        return Drop(group.group, "malformed", "a sample's sampled spans do not fit its tokens")
    sizes = [extent.size for extent in group.payload.extents]
    if sizes != extent_sizes(group, layout):
        return Drop(group.group, "malformed", "the payload's arrays do not have the sizes of its samples")
    prompt = max(rollout.samples[0].sampled[0].start for rollout in group.rollouts)
    if prompt >= config.max_tokens:
        return Drop(group.group, "too_long", f"a prompt of {prompt} tokens fills packer.max_tokens")
    if config.drop_no_signal and len({rollout.reward for rollout in group.rollouts}) == 1:
        return Drop(group.group, "no_signal", f"every reward is {group.rollouts[0].reward:g}")
    return None


def check_arrays(group: GroupFinished, arrays: SampleArrays, vocab_size: int) -> Drop | None:
    """`arrays` holds all of the group's samples."""
    if not 0 <= arrays.tokens.min() <= arrays.tokens.max() < vocab_size:
        return Drop(group.group, "malformed", f"a token is outside the vocabulary of {vocab_size}")
    if not np.isfinite(arrays.logprobs).all():
        return Drop(group.group, "malformed", "a logprob is not finite")
    return None


def score(group: GroupFinished, advantage: Advantage) -> Taken | Drop:
    rewards = np.array([rollout.reward for rollout in group.rollouts])
    try:
        advantages = np.asarray(advantage(rewards), np.float32)
    except Exception as error:
        return Drop(group.group, "advantage_failed", f"{type(error).__name__}: {error}"[:500])
    if advantages.shape != rewards.shape or not np.isfinite(advantages).all():
        return Drop(group.group, "advantage_failed", f"rewards {rewards} gave {advantages}"[:500])
    return Taken(group.group, advantages.tolist())


def _spans_fit(sample: Sample) -> bool:
    position = 1  # Nothing predicts the first token.
    for span in sample.sampled:
        if not position <= span.start < span.end <= sample.length:
            return False
        position = span.end
    return bool(sample.sampled)
