"""Attention by segments: its kernels, what the scorer computes with it, and which models take it."""

import logging
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from consumers.trainer.modeling import attention_kernels
from consumers.trainer.modeling.attention_kernels import BatchedKernel, VarlenKernel
from consumers.trainer.modeling.kernel_check import attend_in_full
from consumers.trainer.modeling.packed import Packing
from consumers.trainer.modeling.prefix_tree import Branch, PrefixTree
from consumers.trainer.modeling.scorer import Scorer
from consumers.trainer.modeling.self_check import prove_model
from consumers.trainer.parallel import Axis
from schemas.config.packer import PackerConfig
from schemas.config.trainer import TrainerConfig
from schemas.errors import ConfigError, ModelError
from tests.consumers.trainer.same_gradient import (
    TOLERANCE,
    branching_batch,
    checkpointed_model,
    plain_gradient,
    relative_error,
    scored_gradient,
)
from tests.consumers.trainer.training import ONE_RANK, accumulate_gradient, learner_for, run_config, sample, step_of
from tests.tiny_models import gradients, tiny_model

CPU = torch.device("cpu")


def flash_on_the_cpu(query, key, value, query_bounds, key_bounds, most_queries, most_keys, *, lower_right=True, **rest):
    """FlashAttention's documented rule, after torch's own `varlen_attn` has taken the arguments without values."""
    shapes = [torch.empty_like(each, device="meta") for each in (query, key, value, query_bounds, key_bounds)]
    varlen_attn(*shapes, most_queries, most_keys, **rest)
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query.shape[-1] == key.shape[-1] == value.shape[-1]
    assert (query_bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert (query_bounds.diff().max(), key_bounds.diff().max()) == (most_queries, most_keys)
    (left, right), outputs = rest["window_size"], []
    for queries, keys in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        q, k, v = (x[slice(*at)].transpose(0, 1) for x, at in ((query, queries), (key, keys), (value, keys)))
        offset = k.shape[1] - q.shape[1] if lower_right else 0
        seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(offset + right)
        seen = seen if left < 0 else seen.triu(offset - left)
        output = torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, scale=rest["scale"], enable_gqa=True)
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def flash(monkeypatch):
    """Take CUDA's path on the CPU."""
    monkeypatch.setattr(VarlenKernel, "takes", staticmethod(lambda *_: True))
    monkeypatch.setattr(attention_kernels, "varlen_attn", flash_on_the_cpu)


def layout_of(model, context=ONE_RANK.context):
    return prove_model(model, replay=True, segments_over=context)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kernel", [BatchedKernel, VarlenKernel])
def test_a_kernel_computes_attention_over_any_tree(flash, monkeypatch, kernel, seed):
    monkeypatch.setattr(attention_kernels, "_LONG", 24)
    rng, branches, start, before = np.random.default_rng(seed), [], 0, 0
    for length in rng.integers(1, 50, size=10).tolist():
        branches.append(Branch(start, length, int(rng.integers(min(length, before) + 1)) if seed else 0))
        start, before = start + length, length
    tree, window = PrefixTree.of(branches, start), [None, 1, 20][seed % 3]
    generator = torch.Generator().manual_seed(seed)
    inputs = [torch.randn(len(tree.sources), heads, 8, generator=generator, requires_grad=True) for heads in (4, 2, 2)]

    found, expected = kernel(tree, CPU)(*inputs, 0.3, window), attend_in_full(tree, *inputs, 0.3, window)

    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (found, expected)))


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", {}),
        ("deepseek_v3", {"v_head_dim": 8}),  # Its values are narrower than its keys.
        ("phimoe", {}),  # Its window is in its mask alone.
        ("olmoe", {"sliding_window": 3}),  # It passes on a window that its mask does not have.
        ("gemma4_text", {}),  # Its layers have different windows and heads.
    ],
)
@pytest.mark.parametrize("cuda_path", [False, True])
def test_shared_prefixes_give_the_gradient_of_each_sample_alone(request, family, overrides, cuda_path):
    if cuda_path:
        request.getfixturevalue("flash")
    model = checkpointed_model(family, **overrides)
    batch = branching_batch(model)

    gradient, _ = scored_gradient(model, batch)

    assert relative_error(gradient, plain_gradient(model, batch)) < TOLERANCE


@pytest.mark.parametrize(
    ("settings", "computed"),
    [
        ({"share_prefixes": False}, 13 + 10 + 20 + 13 + 9),  # No sample's last token.
        ({}, 20 + 2 + (13 - 5) + 9),
        ({"replay_routes": False}, 20 + 2 + 9),
    ],
)
def test_the_model_runs_each_distinct_token_once_and_the_head_only_those_that_predict(settings, computed):
    model, shapes = tiny_model("qwen3_moe"), []
    batch = branching_batch(model)
    scorer, packed = (
        Scorer(model, TrainerConfig(**settings, attention=attention), ONE_RANK, temperature=1.0, truncated=False)
        for attention in (None, "sdpa")
    )
    with packed.score(batch, raw=False) as expected:
        model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:-1]))
    project = model.lm_head.forward
    model.lm_head.forward = lambda hidden: (shapes.append(hidden.shape[:-1]), project(hidden))[1]

    with scorer.score(batch, raw=False) as scores:
        assert shapes == [(1, computed), (batch.loss_mask.sum(),)]

    assert scores.computed_tokens == computed
    torch.testing.assert_close((scores.logprobs, scores.entropy), (expected.logprobs, expected.entropy))
    # Without replay, a shared token is compared with the routes of one of its samples. One token here has two.
    differing = (scores.disagrees != expected.disagrees)[batch.routed].any(-1).sum()
    assert differing <= (0 if settings.get("replay_routes", True) else 2)


@pytest.mark.parametrize(("max_tokens", "shape"), [(20, (2, 10)), (19, (1, 19))])
def test_samples_of_nearly_one_length_get_a_row_each_only_within_the_micro_batchs_capacity(max_tokens, shape):
    model, shapes = tiny_model("llama"), []
    config = run_config(attention="sdpa").model_copy(update={"packer": PackerConfig(max_tokens=max_tokens)})
    learner = learner_for(model, config)
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:-1]))

    accumulate_gradient(learner, step_of([sample(10, 0), sample(9, 1)], routes=False))

    assert learner.batching.layout == "packed"
    assert shapes == [shape]


def test_a_pass_with_the_models_own_attention_may_come_between_forward_and_backward():
    model = checkpointed_model("qwen3_moe")
    batch = branching_batch(model)
    expected, before = plain_gradient(model, batch), model(batch.tokens[None]).logits
    scorer = Scorer(model, TrainerConfig(), ONE_RANK, temperature=1.0, truncated=False)

    with scorer.score(batch, raw=False) as scores:
        loss = (scores.logprobs * batch.advantages[batch.loss_mask]).sum()
    between = model(batch.tokens[None]).logits
    loss.backward()

    assert relative_error(gradients(model), expected) < TOLERANCE
    assert torch.equal(between, before)
    assert torch.equal(model(batch.tokens[None]).logits, before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_takes_flash_attention_only_if_its_mask_aligns_to_the_lower_right(flash, monkeypatch, caplog, dtype):
    model = tiny_model("qwen3_moe", dtype=dtype)
    assert layout_of(model).kernel is VarlenKernel

    def upper_left(*args, **kwargs):
        return flash_on_the_cpu(*args, **kwargs, lower_right=False)

    for kernel, reason in (upper_left, "its results are wrong"), (varlen_attn, "Could not run"):
        monkeypatch.setattr(attention_kernels, "varlen_attn", kernel)
        assert layout_of(model).kernel is BatchedKernel
        assert f"varlen_attn is not used for attention on cpu: {reason}" in caplog.text


@pytest.mark.parametrize(
    ("family", "packing", "reason"),
    [
        ("gpt_oss", Packing.ROW_PER_SAMPLE, "attention sinks"),
        ("gemma2", Packing.ONE_ROW, "a soft cap on attention"),
        ("nemotron_h", Packing.SPLIT_MIXERS, "recurrent or convolutional layers"),
        ("glm_moe_dsa", Packing.ROW_PER_SAMPLE, "indexed_attention layers"),
        ("falcon", Packing.ONE_ROW, "attention code of its own"),
    ],
)
def test_a_model_that_needs_more_keeps_an_exact_layout_and_is_refused_context_ranks(caplog, family, packing, reason):
    model, message = tiny_model(family), f"{family} cannot take attention by segments, because it has {reason}"

    with caplog.at_level(logging.INFO):
        assert layout_of(model) is packing

    assert message in caplog.text
    with pytest.raises(ModelError, match=f"{message}; set trainer.context_parallel = 1"):
        layout_of(model, Axis(2, 0, None))


def test_a_model_that_mixes_tokens_outside_attention_fails_the_test_of_shared_prefixes(caplog):
    model = tiny_model("qwen3_moe")
    pad = torch.nn.functional.pad
    model.model.layers[0].register_forward_hook(lambda _, args, output: output + 1e-5 * pad(output, (0, 0, 1, -1)))

    with caplog.at_level(logging.INFO):
        assert layout_of(model) is Packing.ROW_PER_SAMPLE

    assert "because it failed the test of shared prefixes" in caplog.text


@pytest.mark.parametrize(
    ("attention", "message"),
    [(None, "= 3 does not divide the model's 2 attention heads"), ("sdpa", "leave trainer.attention unset")],
)
def test_context_ranks_that_cannot_work_are_refused(attention, message):
    dims = replace(ONE_RANK, context=Axis(3, 0, None))

    with pytest.raises(ConfigError, match=message):
        Scorer(tiny_model("llama"), TrainerConfig(attention=attention), dims, temperature=1.0, truncated=False)
