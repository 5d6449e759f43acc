import json
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from consumers.trainer.client.sealing import seal
from consumers.trainer.client.writer_group import WriterGroup
from consumers.trainer.state.export import Exporter
from consumers.trainer.state.file_plan import plan_files
from schemas.errors import DamageError, RunError
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.checksums import verify_directory, write_checksums
from tests.consumers.trainer.training import (
    ONE_RANK,
    assert_identical,
    learner_for,
    model_for,
    numbered_step,
    run_config,
    write_model,
)
from tests.damaging import flip


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_export_loads_as_the_model_of_its_step_and_uses_the_hubs_names(tmp_path, dtype):
    config = run_config(dtype=dtype)
    model, tokenizer = model_for(config), load_tokenizer(config.model)
    learner, exporter = learner_for(model, config), Exporter(model, config.model, ONE_RANK)

    for number in (1, 2):
        learner.train_on(numbered_step(number))
        directory = tmp_path / str(number)
        directory.mkdir()
        exporter.save(directory)

        assert_identical(AutoModelForCausalLM.from_pretrained(directory).state_dict(), model.state_dict())

    assert "model.layers.1.mlp.experts.7.gate_proj.weight" in load_file(directory / "model.safetensors")
    exported = AutoTokenizer.from_pretrained(directory)
    assert (exported.get_vocab(), exported.chat_template) == (tokenizer.get_vocab(), tokenizer.chat_template)


@pytest.mark.parametrize("ranks", [1, 8, 16, 24])
def test_every_rank_writes_about_as_much_of_a_large_model(ranks):
    """The sizes are those of Qwen3-30B-A3B."""
    sizes = {"embed": 622_000_000, **{f"layers.{n}.weight": 1_246_000_000 for n in range(48)}, "head": 622_000_000}

    files, frozen = plan_files(sizes, None, SimpleNamespace(carried={}), 4 << 30, ranks)

    assert (len(files) % ranks, frozen) == (0, [])
    assert sorted(name for file in files for name in file.held) == sorted(sizes)
    shares = [sum(sizes[name] for file in files[rank::ranks] for name in file.held) for rank in range(ranks)]
    assert max(shares) < 1.25 * sum(sizes.values()) / ranks


def test_a_frozen_file_is_hashed_once_so_damage_to_it_never_gets_a_good_checksum(tmp_path):
    config = run_config(train_only=["*.self_attn.*"])
    exporter = Exporter(model_for(config), config.model, ONE_RANK, frozen_directory=tmp_path / "frozen")

    def publish(directory):
        directory.mkdir()
        snapshot = exporter.snapshot()
        snapshot.write(directory)
        return directory, write_checksums(directory, seal(snapshot, directory, WriterGroup()))

    assert verify_directory(*publish(tmp_path / "1"))
    (frozen,) = (tmp_path / "frozen").iterdir()
    flip(frozen)

    with pytest.raises(DamageError, match=f"2/{frozen.name} fails its checksum"):
        verify_directory(*publish(tmp_path / "2"))


def test_weights_that_cannot_be_written_are_reported_with_their_place(tmp_path):
    config = run_config()
    (tmp_path / "model.safetensors").mkdir()

    with pytest.raises(RunError, match=f"cannot write weights to {tmp_path}"):
        Exporter(model_for(config), config.model, ONE_RANK).save(tmp_path)


def test_adapters_alone_train_and_the_export_is_a_plain_model_with_their_effect(tmp_path):
    config = run_config(lora={"rank": 2, "targets": ["*.q_proj", "*.layers.0.mlp.*"]})
    model, base = model_for(config), model_for(run_config()).state_dict()
    learner, tokens = learner_for(model, config), torch.arange(10)[None]
    for number in (1, 2):
        learner.train_on(numbered_step(number))

    Exporter(model, config.model, ONE_RANK).save(tmp_path)

    exported = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits)
    changed = {name.split(".")[-2] for name, tensor in exported.state_dict().items() if not tensor.equal(base[name])}
    assert changed == {"q_proj", "gate_proj", "up_proj", "down_proj"}
    assert all(".lora_" in name for name in learner.optimizer.weights())


def test_an_export_keeps_the_tokenizers_rules_and_the_name_of_its_class(tmp_path):
    base = write_model(tmp_path / "base", "llama")
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"tokenizer_class": "Qwen2Tokenizer"}))
    config = run_config(base)

    Exporter(model_for(config), config.model, ONE_RANK).save(tmp_path / "out")

    assert json.loads((tmp_path / "out/tokenizer_config.json").read_text())["tokenizer_class"] == "Qwen2Tokenizer"
    before, after = (json.loads((each / "tokenizer.json").read_text()) for each in (base, tmp_path / "out"))
    assert after["pre_tokenizer"] == before["pre_tokenizer"]
    assert after["model"]["vocab"] == before["model"]["vocab"]
