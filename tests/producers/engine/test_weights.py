import pytest
import torch
from safetensors.torch import load_file, save_file

from producers.engine.weights import WeightLoader
from schemas.errors import ModelError
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "gpt_oss", "nemotron_h", "gemma2"])
@pytest.mark.parametrize("options", [{"max_shard_size": "30KB"}, {"save_original_format": False}])
def test_what_save_pretrained_writes_is_loaded_exactly(family, options, tmp_path):
    model, wanted = tiny_model(family, seed=0), tiny_model(family, seed=1)
    wanted.save_pretrained(tmp_path, **options)

    WeightLoader(model).load(tmp_path)

    torch.testing.assert_close(model.state_dict(), wanted.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("lost", "named"),
    [
        ("model.norm.weight", "model.norm.weight"),
        ("layers.1.mlp.experts.3.down_proj", "layers.1.mlp.experts.down_proj"),
        ("layers.1.mlp.experts.3.up_proj", "layers.1.mlp.experts.gate_up_proj"),
        ("up_proj", "experts.gate_up_proj"),
    ],
)
def test_a_missing_tensor_is_named(lost, named, tmp_path):
    model = tiny_model("qwen3_moe")
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    save_file({name: tensor for name, tensor in stored.items() if lost not in name}, tmp_path / "model.safetensors")

    with pytest.raises(ModelError, match=named):
        WeightLoader(model).load(tmp_path)
