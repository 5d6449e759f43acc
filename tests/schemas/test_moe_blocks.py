import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from schemas.errors import ModelError
from schemas.model.hf_config import expert_count, route_bytes
from schemas.model.moe_blocks import capture_routes, moe_layout
from schemas.routed_experts import MoeLayout
from tests.tiny_models import random_tokens, tiny_model

TOKENS = random_tokens(2, 6)


@pytest.fixture(scope="module")
def model():
    return tiny_model("qwen3_moe", mlp_only_layers=[0, 2]).requires_grad_(False)


def test_the_layout_tells_dense_layers_from_moe_layers(model):
    assert moe_layout(model) == MoeLayout(num_layers=4, moe_layers=(1, 3), num_experts=8, top_k=2)
    assert moe_layout(torch.nn.ModuleDict({"wrapped": model})) == moe_layout(model)


def test_the_layout_of_a_full_size_model_needs_no_weights():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", num_hidden_layers=48))

    assert moe_layout(model) == MoeLayout(48, tuple(range(48)), 128, 8)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama", {}), ("qwen3_moe", {"mlp_only_layers": [0, 1, 2, 3]}), ("granitemoehybrid", {"num_local_experts": 0})],
)
def test_a_dense_model_has_no_layout_and_nothing_to_capture(family, overrides):
    dense = tiny_model(family, **overrides)

    assert moe_layout(dense) is None
    with pytest.raises(ModelError, match=f"{family} is a dense model"), capture_routes(dense):
        pass


def test_captured_routes_are_the_routers_best_experts(model):
    with capture_routes(model) as capture:
        logits = model(TOKENS, output_router_logits=True).router_logits

    assert torch.equal(capture.take(), torch.stack(logits, dim=1).topk(2).indices)


def test_decoding_with_a_cache_captures_the_rows_of_one_whole_pass(model):
    with capture_routes(model) as capture:
        output = model.generate(TOKENS, max_new_tokens=2, do_sample=False)
        last = capture.take()  # Only the latest pass is kept.
        model(output[:, :-1])

        assert torch.equal(last, capture.take().unflatten(0, (2, 7))[:, 6])


def test_nothing_is_captured_twice_or_after_the_block(model):
    with capture_routes(model) as capture:
        model(TOKENS)
        capture.take()
    model(TOKENS)

    with pytest.raises(ModelError, match="but 0 ran"):
        capture.take()


@pytest.mark.parametrize(("family", "ids"), [("qwen3_moe", 8), ("dbrx", 8), ("zaya", 9), ("longcat_flash", 12)])
def test_the_layout_counts_the_configs_experts_and_the_ids_that_run_none(family, ids):
    model = tiny_model(family)

    assert expert_count(model.config.to_dict()) == 8
    assert moe_layout(model).num_experts == ids


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"num_hidden_layers": 10, "num_experts": 256, "num_experts_per_tok": 8}, 80),
        ({"num_layers": 10, "n_routed_experts": 256, "zero_expert_num": 128, "moe_topk": 12}, 240),
        ({"n_layers": 10, "ffn_config": {"moe_num_experts": 16, "moe_top_k": 4}}, 40),
        ({"num_hidden_layers": 10, "top_k": 50}, 0),
    ],
    ids=["one byte", "ids that run no expert need a second byte", "nested", "dense"],
)
def test_the_size_of_a_tokens_routes_is_read_from_the_config(settings, size):
    assert route_bytes(settings) == size


def test_a_config_that_gives_another_number_of_experts_than_the_routers_is_refused():
    model = tiny_model("qwen3_moe")
    model.config.num_experts = 4

    with pytest.raises(ModelError, match="qwen3_moe: its routers choose among 8 experts, but its config reads as 4"):
        moe_layout(model)
