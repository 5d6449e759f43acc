"""The memory and the FLOPs of one trainer rank at full size, traced on a CPU.

rollbus's own `load_model` and `Learner` run as rank 0 of torch's fake process group. The weights are fake tensors, which
have a shape and no values. Tokens, masks and routes are real, so the code that reads them runs as it is. Attention by
segments calls `varlen_attn`, as on a GPU. Reading the checkpoint and the start-up proofs, which compare logits, are
replaced, and routers choose experts evenly.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import PreTrainedModel
from transformers.utils.loading_report import LoadStateDictInfo

from consumers.trainer.client.batches import MicroBatch, Step
from consumers.trainer.modeling.attention_kernels import VarlenKernel
from consumers.trainer.modeling.lm_head import ChunkedLmHead
from consumers.trainer.modeling.packed import Packing
from consumers.trainer.modeling.segments import SegmentLayout
from consumers.trainer.parallel import ParallelDims, local_shard
from deploy.estimate.model_config import find_settings
from deploy.estimate.rows import PADDED_FAMILIES
from schemas.model.moe_blocks import moe_layout
from tests.consumers.trainer.training import accumulate_gradient, learner_for, model_for
from tests.full_size.meter import MemoryMeter

_SDPA = torch.nn.functional.scaled_dot_product_attention


@dataclass(frozen=True)
class Trace:
    at_rest_bytes: int
    peak_bytes: int
    flops: Counter
    host_bytes: int
    """Of the reference and the offloaded state of the optimiser."""


class FakeTrainer:
    def __init__(self, model, learner, meter):
        self.learner, self._meter = learner, meter
        self.routes_layout = moe_layout(model)
        # Here the device is the host, so the meter has counted what a GPU would not hold.
        self._host_bytes = learner.optimizer.host_bytes + (learner.reference.nbytes if learner.reference else 0)
        self._at_rest_bytes = meter.current_bytes - self._host_bytes

    def trace(self, micro_batches, *, update=True):
        """Trace a step. Without `update` it ends before the optimiser's turn."""
        meter = self._meter
        meter.flops, meter.peak_bytes = Counter(), meter.current_bytes
        step = Step(number=1, loss_tokens=1, rollouts=1, micro_batches=micro_batches)
        with meter.counting():
            if update:
                self.learner.train_on(step)
            else:
                accumulate_gradient(self.learner, step)
        return Trace(self._at_rest_bytes, meter.peak_bytes - self._host_bytes, meter.flops, self._host_bytes)


@contextmanager
def fake_trainer(config):
    """Yield rank 0 of the config's trainer. The directory `model.name` needs only a `config.json`."""
    settings = find_settings(config.model)
    meter = MemoryMeter(settings["vocab_size"])

    def proven_layout(*_, segments_over, **__):
        if settings["model_type"] in PADDED_FAMILIES:
            return Packing.ROW_PER_SAMPLE
        return SegmentLayout(VarlenKernel, segments_over) if segments_over else Packing.ONE_ROW

    with (
        fake_ranks(config.trainer) as dims,
        patch("consumers.trainer.modeling.scorer.prove_model", proven_layout),
        patch.object(ChunkedLmHead, "_calibrate", return_value=True),
        patch.object(torch.nn.functional, "scaled_dot_product_attention", _fused_attention),
    ):
        model = _load_without_values(config, dims, meter.fake_mode)
        with meter.counting(local_shard(each) for each in model.parameters()):
            learner = learner_for(model, config, dims)
        yield FakeTrainer(model, learner, meter)


@contextmanager
def fake_ranks(trainer):
    """Be rank 0 of `trainer.ranks`, whose collectives return at once."""
    if trainer.ranks == 1:
        yield ParallelDims.single_process()
        return
    dist.init_process_group("fake", rank=0, world_size=trainer.ranks, store=FakeStore())
    try:
        yield ParallelDims.from_default_group(trainer)
    finally:
        dist.destroy_process_group()


def micro_batch(lengths, layout, *, prompts=None, groups=None):
    """Make a micro-batch of samples of `lengths`, with evenly spread routes.

    Samples with the same number in `groups` have the same prompt, and nothing else in common. By default each has a
    prompt of its own, of one token.
    """
    prompts, groups = prompts or [1] * len(lengths), groups or range(len(lengths))
    positions = torch.cat([torch.arange(length) for length in lengths])
    samples = torch.repeat_interleave(torch.tensor(lengths))
    loss_mask = positions >= torch.tensor(prompts)[samples]
    tokens = torch.where(loss_mask, samples, torch.tensor(groups)[samples])
    routed = positions < torch.tensor(lengths)[samples] - 1
    routes = None
    if layout:
        ids = (positions[:, None] * layout.top_k + torch.arange(layout.top_k)) % layout.num_experts
        ids = ids.to(torch.uint8 if layout.num_experts <= 256 else torch.int32)
        routes = ids[:, None].repeat(1, len(layout.moe_layers), 1)
    zeros = torch.zeros(len(tokens))
    return MicroBatch(tokens, lengths, loss_mask, zeros, zeros, routes, routed)


def _fused_attention(query, key, value, *args, **kwargs):
    """With values narrower than keys, a CPU would make the whole matrix of scores, which a GPU's kernel does not."""
    width = value.shape[-1]
    if width == key.shape[-1]:
        return _SDPA(query, key, value, *args, **kwargs)
    return _SDPA(query, key, torch.nn.functional.pad(value, (0, key.shape[-1] - width)), *args, **kwargs)[..., :width]


def _load_without_values(config, dims, fake_mode):
    def fill(model, *_):
        for name, parameter in list(model.named_parameters(remove_duplicate=False)):
            shape = local_shard(parameter).shape
            with fake_mode:
                value = torch.empty(shape, dtype=parameter.dtype)
            if isinstance(parameter, DTensor):
                value = DTensor(value, parameter._spec, requires_grad=False)
            value = torch.nn.Parameter(value)
            value._is_hf_initialized = True
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, value)
        for name, buffer in list(model.named_buffers()):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.zeros(buffer.shape, dtype=buffer.dtype))
        nothing = {name: set() for name in LoadStateDictInfo.__annotations__}
        nothing["missing_keys"] = set(model.all_tied_weights_keys)  # As in a checkpoint, so that they get tied.
        return LoadStateDictInfo(**nothing | {"error_msgs": [], "conversion_errors": {}}), None

    save_file({}, Path(config.model.name) / "model.safetensors")
    with patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(fill)):
        return model_for(config, dims)
