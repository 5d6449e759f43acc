"""Replay and packing on each MoE family of transformers.

Run as a module, it checks the gradient of each family that takes segments, with shared prefixes on 1, 2 and 4 context
ranks, and then rewrites the table in the docs.
"""

import functools
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

from consumers.trainer.modeling.packed import Packing
from consumers.trainer.modeling.prefix_tree import PrefixTree, separate_branches
from consumers.trainer.modeling.routing_replay import replay_routes
from consumers.trainer.modeling.segments import SegmentLayout
from consumers.trainer.modeling.self_check import prove_model
from schemas.errors import ModelError
from schemas.model.moe_blocks import capture_routes, find_moe_blocks
from schemas.runtime.ports import PortClaims
from tests.consumers.trainer import same_gradient
from tests.consumers.trainer.training import ONE_RANK
from tests.tiny_models import random_routes, random_tokens, tiny_model

DOC = Path(__file__).parents[3] / "docs/moe-families.md"
TABLE = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
_FAMILIES = """
    afmoe aria_text axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4
    dots1 dots3_note_text ergo ernie4_5_moe exaone_moe flex_olmo flint gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa
    gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe hy_v3 hy_v4 inkling2_text
    inkling_text jamba kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2_moe llama4_text longcat_flash mellum
    mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl_text mixtral nemotron_h olmoe phimoe qwen2_moe
    qwen3_5_moe qwen3_moe qwen3_next qwen4_exp_text solar_open zaya
"""
FAMILIES = _FAMILIES.split()
REFUSED = {
    "doge": {"is_moe": True, "num_experts": 16},
    "inkling2_loop_text": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3},
    "jetmoe": {},
}
LENGTHS = [3, 1, 10]  # The last is longer than the sliding windows.
TOKENS = random_tokens(sum(LENGTHS))
BATCH = random_tokens(2, 5)


@functools.cache
def proven(family):
    model = tiny_model(family)
    return model, prove_model(model, replay=True, segments_over=ONE_RANK.context)


@functools.cache
@torch.no_grad()
def free_pass(family):
    """The logits and routes of `BATCH` when the routers choose."""
    model, _ = proven(family)
    with capture_routes(model) as capture:
        return model(BATCH, use_cache=False).logits, capture.take().unflatten(0, BATCH.shape)


def rewrite_table():
    families = [family for family in FAMILIES if isinstance(proven(family)[1], SegmentLayout)]
    with PortClaims() as ports:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={ports.claim('127.0.0.1', 0, key='torchrun')}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", *meeting]
        command, env = [*torchrun, "-m", same_gradient.__name__, *families], os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        errors = json.loads(subprocess.check_output(command, env=env).splitlines()[-1])
    for family, own in errors.items():
        sys.stdout.write(f"{family}: gradient errors on 1, 2 and 4 ranks: {', '.join(f'{e:.1e}' for e in own)}\n")
    assert all(error < same_gradient.TOLERANCE for own in errors.values() for error in own)
    DOC.write_text(TABLE.sub(table(), DOC.read_text()))


def layout_name(layout):
    return "segments" if isinstance(layout, SegmentLayout) else layout.value


def table():
    rows = [f"| `{family}` | {layout_name(proven(family)[1])} |" for family in FAMILIES]
    return "\n".join(["| Model type | Layout of a micro-batch |", "|---|---|", *rows, ""])


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_familys_own_routes_give_its_own_logits(family):
    model, _ = proven(family)
    free, routes = free_pass(family)

    with replay_routes(model, routes) as replay:
        assert torch.equal(model(BATCH, use_cache=False).logits, free)

    assert not replay.disagrees.any()


@pytest.mark.parametrize("family", FAMILIES)
def test_other_routes_reach_the_experts_with_weight_and_every_router_learns(family):
    model, _ = proven(family)
    blocks = find_moe_blocks(model).blocks
    free, _ = free_pass(family)
    routes, weights = random_routes(model, *BATCH.shape), []

    with ExitStack() as contexts:
        capture = contexts.enter_context(capture_routes(model))
        contexts.enter_context(replay_routes(model, routes))
        for block in blocks:
            if block.hands_ids_to_experts:
                contexts.enter_context(block.experts.register_forward_pre_hook(lambda _, args: weights.append(args[2])))
        logits = model(BATCH, use_cache=False).logits
    logits.square().sum().backward()

    assert torch.equal(capture.take().sort().values, routes.flatten(0, 1).sort().values)
    assert len(weights) == sum(block.hands_ids_to_experts for block in blocks)
    assert all((layer > 0).all() for layer in weights)
    assert not torch.allclose(logits, free, atol=1e-3)
    for block in blocks:
        learners = set(block.router.parameters()) - set(block.experts.parameters())
        assert sum(weight.grad.abs().sum() for weight in learners if weight.grad is not None) > 0


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_packed_samples_give_the_logits_of_each_alone(family):
    model, layout = proven(family)
    routes = random_routes(model, len(TOKENS))
    alone = []
    for tokens, own in zip(TOKENS.split(LENGTHS), routes.split(LENGTHS), strict=True):
        with replay_routes(model, own[None]):
            alone.append(model(tokens[None], use_cache=False).logits[0])

    if isinstance(layout, SegmentLayout):
        tree = PrefixTree.of(separate_branches(LENGTHS, np.ones(len(TOKENS), bool)), len(TOKENS))
        with layout.forward(model, tree, TOKENS, routes, replay=True) as out:
            logits = out.logits[0]
    else:
        with layout.forward(model, TOKENS, LENGTHS, routes, replay=True) as out:
            logits = out.flatten(out.output.logits)
    torch.testing.assert_close(logits, torch.cat(alone), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", REFUSED)
def test_a_family_whose_routes_do_not_fit_is_refused_by_name(family):
    with pytest.raises(ModelError, match=f"^{family}: "):
        prove_model(tiny_model(family, **REFUSED[family]), replay=True)

    assert f"`{family}`" in TABLE.sub("", DOC.read_text())


@pytest.mark.parametrize("family", ["phimoe", "deepseek_v4", "llama4_text"])
def test_an_adapted_router_replays_in_training_mode_under_checkpoints(family):
    model = tiny_model(family).train()
    model.activation_checkpointing_enable()
    routes = random_routes(model, len(TOKENS))

    with (
        capture_routes(model) as capture,
        Packing.ROW_PER_SAMPLE.forward(model, TOKENS, [len(TOKENS)], routes, replay=True) as out,
    ):
        assert torch.equal(capture.take().sort().values, routes.sort().values)
        out.output.logits.sum().backward()

    assert all(module.training for module in model.modules())


def test_at_least_45_families_are_tested_and_the_widely_trained_ones_are_among_them():
    widely_trained = """
        afmoe deepseek_v2 deepseek_v3 glm4_moe glm_moe_dsa gpt_oss granitemoe minimax_m2 mixtral nemotron_h olmoe
        qwen3_5_moe qwen3_moe qwen3_next
    """

    assert len(set(FAMILIES)) >= 45
    assert set(widely_trained.split()) <= set(FAMILIES)


def test_the_table_in_the_docs_is_up_to_date():
    assert TABLE.search(DOC.read_text())[0] == table(), "run: python -m tests.consumers.trainer.test_families"


if __name__ == "__main__":
    rewrite_table()
