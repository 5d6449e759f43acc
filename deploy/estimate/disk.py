"""How large a run directory grows, and how many bytes each weight update moves."""

import math
from dataclasses import dataclass, replace

from deploy.estimate.shape import DTYPE_BYTES, ModelShape
from deploy.estimate.trained import Trained
from schemas.config.run import RunConfig
from schemas.config.trainer import CheckpointConfig
from schemas.model.hf_config import Settings, route_bytes
from schemas.model.lora_serving import serves_adapter
from schemas.payload import bucket_groups

CHECKPOINT_BYTES = 12
"""For each trained parameter: its master weight and AdamW's two moments, in float32."""
CHANGED_FRACTION = 0.03
"""Under `sparse_disk`, the assumed share of the trained values that a step changes in the published precision."""
_WEIGHT_VERSIONS = 3
"""Those that engines serve, those that they are to load, and those being written."""
_TOKEN_BYTES = 8
_TEACHER_TOKEN_BYTES = 4
_ROLLOUT_BYTES = 100
"""The size of one rollout's share of the events."""
_INDEX_BYTES = 4


@dataclass(frozen=True)
class DiskUse:
    """The run directory at its largest."""

    checkpoints: int
    checkpoint_bytes: int
    models: int
    """Published weights and kept models."""
    model_bytes: int
    """Of the files that change from step to step."""
    frozen_bytes: int
    """Of the files that all models share."""
    recording_bytes: int

    @property
    def total_bytes(self) -> int:
        weights = self.models * self.model_bytes + self.frozen_bytes
        return self.checkpoints * self.checkpoint_bytes + weights + self.recording_bytes


@dataclass(frozen=True)
class WeightUpdate:
    exported_bytes: int
    """Of the weights that the trainer gathers after each step. Every rank already holds an adapter whole."""
    applied_bytes: int
    """What an engine takes in while it is paused."""
    written_bytes: int
    read_bytes: int
    """From the shared file system. A node's engines share what it has read, through its page cache."""
    broadcast_bytes: int


def disk_use(config: RunConfig, settings: Settings, shape: ModelShape, trained: Trained) -> DiskUse:
    steps, keep_models = config.max_steps, config.keep_models
    kept_models = (steps // keep_models.every if keep_models.every else 0) + (1 if keep_models.best else 0)
    changing = _changing_bytes(config, trained)
    # Where engines serve an adapter, only the last step and the kept models are written whole.
    held_back = config.packer.max_policy_lag + 1 if config.evaluates else 0  # By an evaluation of earlier weights.
    versions = 1 if serves_adapter(config, settings) else _WEIGHT_VERSIONS + held_back
    return DiskUse(
        checkpoints=_most_checkpoints(config.checkpoint, steps),
        checkpoint_bytes=trained.parameters * CHECKPOINT_BYTES,
        models=min(versions + kept_models, steps),
        model_bytes=changing,
        frozen_bytes=shape.parameters * DTYPE_BYTES[config.model.dtype] - changing,
        recording_bytes=recording_bytes(config, settings),
    )


def _most_checkpoints(checkpoint: CheckpointConfig, steps: int) -> int:
    latest = checkpoint.keep + 1  # The oldest is deleted only when the next is complete.
    earlier = max(math.ceil(steps / checkpoint.every) - latest, 0)
    for_good = (
        earlier * checkpoint.every // max(checkpoint.keep_every, checkpoint.every) if checkpoint.keep_every else 0
    )
    return min(latest, math.ceil(steps / checkpoint.every)) + for_good


def recording_bytes(config: RunConfig, settings: Settings) -> int:
    """Return the recording's size if each rollout has `sampling.max_tokens` tokens."""
    token_bytes = _TOKEN_BYTES + (route_bytes(settings) if config.with_routes else 0)
    if config.teacher:
        token_bytes += _TEACHER_TOKEN_BYTES
    steps, keep = config.max_steps, config.recording.keep_steps
    groups = config.packer.groups_per_step
    bucket_steps = math.ceil(bucket_groups(groups) / groups)  # A bucket is deleted only when all of it may go.
    kept = steps if keep is None else min(steps, keep + config.checkpoint.every + bucket_steps)
    rollouts = groups * config.rollouts.group_size
    return rollouts * (kept * config.sampling.max_tokens * token_bytes + steps * _ROLLOUT_BYTES)


def weight_update(config: RunConfig, settings: Settings, shape: ModelShape, trained: Trained) -> WeightUpdate:
    inference, width = config.inference, DTYPE_BYTES[config.model.dtype]
    model, changing = shape.parameters * width, _changing_bytes(config, trained)
    nodes = (
        len(inference.external.engines + inference.external.prefill_engines)
        if inference.external
        else inference.deployment.node_count
    )
    adapter = trained.adapter_parameters * width
    if serves_adapter(config, settings):
        return WeightUpdate(0, adapter, written_bytes=adapter, read_bytes=nodes * adapter, broadcast_bytes=0)
    # Frozen files are written once, and stay in the page cache of a node that has read them.
    update = WeightUpdate(changing, model, written_bytes=changing, read_bytes=nodes * changing, broadcast_bytes=0)
    if inference.weight_transfer == "nccl":
        return replace(update, read_bytes=changing, broadcast_bytes=model)
    if inference.weight_transfer == "sparse_disk":
        patch = int(changing / width * CHANGED_FRACTION) * (_INDEX_BYTES + width)
        # The admin compares the new weights with the old.
        read = 2 * changing + nodes * patch
        return replace(update, applied_bytes=patch, written_bytes=changing + patch, read_bytes=read)
    return update


def _changing_bytes(config: RunConfig, trained: Trained) -> int:
    return sum(weight.size for weight in trained.weights | trained.adapted) * DTYPE_BYTES[config.model.dtype]
