"""A published model is its base's directory with new values."""

import errno
import os
import runpy
import shutil
import stat
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from consumers.trainer.state.export import Exporter
from deploy.startup.model_files import check_model
from deploy.startup.snapshots import with_snapshot
from producers.engine.forward import CausalModel
from producers.engine.model import load_model as load_engine_model
from producers.engine.weights import WeightLoader
from schemas.model import carried_files
from schemas.model.tokenizer import load_tokenizer
from schemas.runtime.run_dir import RunDir
from tests.base_models import (
    change_config,
    read_config,
    read_other_files,
    read_tensors,
    write_base,
    write_files,
    write_fp8,
    write_mxfp4,
    write_tensors,
)
from tests.consumers.trainer.test_families import FAMILIES
from tests.consumers.trainer.training import ONE_RANK, assert_identical, model_for, run_config, write_snapshot
from tests.tiny_models import random_tokens, tiny_config

EXAMPLES = Path(__file__).parents[3] / "examples"


def trainer_of(base, dtype="bfloat16", *, file_bytes=4 << 30, frozen_directory=None, **trainer):
    config = run_config(base, dtype, **trainer)
    model = model_for(config)
    return model, Exporter(model, config.model, ONE_RANK, file_bytes, frozen_directory=frozen_directory)


def publish(base, out, dtype="bfloat16", **options):
    trainer_of(base, dtype, **options)[1].save(out)
    return out


@torch.no_grad()
def update(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.1 * torch.randn_like(parameter))


def engine_after_reload(base, published, dtype="bfloat16"):
    engine = load_engine_model(run_config(base, dtype).model, seed=0)
    WeightLoader(engine).load(published)
    return engine


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_published_as_its_base_until_an_update_and_then_with_the_trainers_values(family, tmp_path):
    base = write_base(tmp_path / "base", family)
    model, exporter = trainer_of(base, file_bytes=100_000, frozen_directory=tmp_path / "frozen")

    write_snapshot(exporter.snapshot(), tmp_path / "0")
    update(model)
    write_snapshot(exporter.snapshot(), tmp_path / "1")

    assert_identical(read_tensors(tmp_path / "0"), read_tensors(base))
    assert read_other_files(tmp_path / "0") == read_other_files(tmp_path / "1") == read_other_files(base)
    assert read_tensors(tmp_path / "1").keys() == read_tensors(base).keys()
    engine = engine_after_reload(base, tmp_path / "1")
    assert_identical(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "trainer"),
    [
        ("glm4_moe", {"train_only": ["*.self_attn.*"]}),
        ("qwen3_moe", {"train_only": ["*.experts.down_proj"]}),
        ("qwen3_moe", {"lora": {"rank": 2, "targets": ["*.q_proj", "*.experts"]}}),
    ],
)
def test_snapshots_keep_their_steps_values_and_share_the_files_of_what_is_frozen(family, trainer, tmp_path):
    base = write_base(tmp_path / "base", family)
    model, exporter = trainer_of(base, frozen_directory=tmp_path / "frozen", **trainer)
    plain, snapshots = Exporter(model, run_config(base).model), []
    for step in "12":
        update(model)
        snapshots.append(exporter.snapshot())
        plain.save(tmp_path / f"plain-{step}")
    update(model)

    first, second = map(write_snapshot, snapshots, [tmp_path / "1", tmp_path / "2"])

    before, after = read_tensors(tmp_path / "plain-1"), read_tensors(tmp_path / "plain-2")
    assert_identical([read_tensors(first), read_tensors(second)], [before, after])
    rewritten = [path for path in second.glob("*.safetensors") if not path.samefile(first / path.name)]
    changed = {name for name in before if not before[name].equal(after[name])}
    # Buffers are written each time too, since a loop may change them.
    assert {name for path in rewritten for name in load_file(path) if "e_score" not in name} == changed
    shutil.rmtree(tmp_path / "frozen")
    assert_identical(
        engine_after_reload(base, second).state_dict(), engine_after_reload(base, tmp_path / "plain-2").state_dict()
    )


def test_without_hard_links_frozen_files_are_copied_with_one_warning(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    base = write_base(tmp_path / "base", "llama")
    _, exporter = trainer_of(base, frozen_directory=tmp_path / "frozen", train_only=["*.mlp.*"])
    monkeypatch.setattr(os, "link", refuse)

    for step in "12":
        assert_identical(read_tensors(write_snapshot(exporter.snapshot(), tmp_path / step)), read_tensors(base))

    assert caplog.text.count("frozen weights are copied at each step") == 1


@pytest.mark.models
@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_real_model_is_published_as_its_base(name, tmp_path):
    config = with_snapshot(run_config(name).model)
    check_model(config)

    published = read_tensors(publish(name, tmp_path))

    assert_identical(published, read_tensors(config.directory))
    assert read_other_files(tmp_path) == read_other_files(config.directory)
    texts = ["Add these:\n\n1. plums\n\n2. pears", "x =  12"]  # AutoTokenizer's rebuild splits these in another way.
    assert load_tokenizer(run_config(tmp_path).model)(texts) == load_tokenizer(config)(texts)


def test_a_wrapper_is_published_with_its_processor_and_the_code_that_its_config_names(tmp_path):
    base = write_base(tmp_path / "base", "llama")
    vision = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(base)
    change_config(base, auto_map={"AutoConfig": "configuration_mine.MineConfig"})

    out = publish(base, tmp_path / "out")

    assert_identical(read_tensors(out), read_tensors(base))
    assert read_other_files(out) == read_other_files(base)
    assert {"preprocessor_config.json", "configuration_mine.py"} <= read_other_files(out).keys()


@pytest.mark.parametrize(("family", "part"), [("glm4_moe", "model.layers.4."), ("qwen3_5_moe", ".visual.")])
@pytest.mark.parametrize("trainer", [{}, {"lora": {"rank": 2}}], ids=["full", "lora"])
def test_what_the_trainer_does_not_hold_outlasts_an_update(family, part, trainer, tmp_path):
    before = read_tensors(write_base(tmp_path / "base", family))
    model, exporter = trainer_of(tmp_path / "base", **trainer)

    update(model)
    exporter.save(tmp_path / "out")

    after = read_tensors(tmp_path / "out")
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert after.keys() == before.keys()
    assert any(name.endswith("layers.3.self_attn.q_proj.weight") for name in changed)
    assert any(part in name for name in after)
    assert not any(part in name for name in changed)


@pytest.mark.parametrize("family", ["minimax_m2", "longcat_flash", "lfm2_moe", "glm4_moe"])
def test_trainer_and_engine_compute_with_the_routers_unrounded_bias(family, tmp_path):
    stored = read_tensors(write_base(tmp_path, family))
    model, engine = trainer_of(tmp_path)[0], load_engine_model(run_config(tmp_path, "bfloat16").model, seed=0)

    held = [each for name, each in model.named_buffers() if name.endswith("_bias")]

    assert held
    for bias in held:
        assert any(each.dtype == bias.dtype == torch.float32 and each.equal(bias) for each in stored.values())
    assert_identical(engine(random_tokens(1, 9)).logits, model(random_tokens(1, 9)).logits)


@pytest.mark.parametrize("names", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]], ids=str)
def test_a_tied_weight_has_its_new_value_under_each_name_that_the_base_has(names, tmp_path):
    base = write_base(tmp_path / "base", "llama", tie_word_embeddings=True)
    tensors = read_tensors(base)
    embedding = tensors.pop("model.embed_tokens.weight")
    write_tensors(base, tensors | {f"{name}.weight": embedding.clone() for name in names})
    model, exporter = trainer_of(base)

    update(model)
    exporter.save(tmp_path / "out")

    published = read_tensors(tmp_path / "out")
    assert published.keys() == read_tensors(base).keys()
    assert all(published[f"{name}.weight"].equal(model.lm_head.weight) for name in names)


@pytest.mark.parametrize("form", ["no prefix", "fused experts"])
def test_a_base_in_another_form_than_the_usual_keeps_its_names(form, tmp_path):
    base = write_base(tmp_path / "base", "qwen3_moe", tie_word_embeddings=True)
    if form == "no prefix":
        write_tensors(base, {name.removeprefix("model."): each for name, each in read_tensors(base).items()})
    else:
        AutoModelForCausalLM.from_pretrained(base).save_pretrained(base, save_original_format=False)

    assert_identical(read_tensors(publish(base, tmp_path / "out")), read_tensors(base))


@pytest.mark.parametrize(
    ("stored", "dtype"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16"), (torch.float16, "bfloat16")]
)
def test_another_dtype_than_the_bases_is_published_and_the_config_says_so(stored, dtype, tmp_path):
    base = write_base(tmp_path / "base", "qwen3_5_moe")
    write_tensors(base, {name: tensor.to(stored) for name, tensor in read_tensors(base).items()})
    config = read_config(base)
    change_config(base, dtype=str(stored)[6:], text_config=config["text_config"] | {"dtype": str(stored)[6:]})
    model, exporter = trainer_of(base, dtype)

    update(model)
    exporter.save(out := tmp_path / "out")

    assert read_config(out) == config | {"dtype": dtype, "text_config": config["text_config"] | {"dtype": dtype}}
    assert_identical(AutoModelForCausalLM.from_pretrained(out).state_dict(), model.state_dict())
    assert read_tensors(out)["lm_head.weight"].dtype == getattr(torch, dtype)
    assert read_tensors(out)["mtp.layers.0.eh_proj.weight"].dtype == stored


@pytest.mark.parametrize(
    "write",
    [write_fp8, write_mxfp4, lambda path: write_fp8(path, "qwen3_5_moe")],
    ids=["fp8", "mxfp4", "fp8 with a vision tower"],
)
def test_a_quantised_base_is_published_as_a_plain_model(write, tmp_path):
    base = write(tmp_path / "base")
    model, exporter = trainer_of(base)

    update(model)
    exporter.save(out := tmp_path / "out")

    published = read_tensors(out)
    plain_names = {name.removesuffix("_blocks") for name in read_tensors(base) if "_scale" not in name}
    assert published.keys() == plain_names
    assert {tensor.dtype for tensor in published.values()} <= {torch.bfloat16, torch.float32}
    assert read_config(out) | {"quantization_config": read_config(base)["quantization_config"]} == read_config(base)
    assert "quantization_config" not in read_config(out)
    assert_identical(AutoModelForCausalLM.from_pretrained(out).state_dict(), model.state_dict())
    assert_identical(engine_after_reload(base, out).state_dict(), model.state_dict())


@pytest.mark.parametrize("write", [write_fp8, write_mxfp4])
def test_the_example_makes_a_plain_copy_with_the_values_that_the_trainer_would_load(write, tmp_path):
    base = write(tmp_path / "base")

    runpy.run_path(EXAMPLES / "dequantise.py")["dequantise"](str(base), tmp_path / "copy")

    assert_identical(read_tensors(tmp_path / "copy"), read_tensors(publish(base, tmp_path / "out")))
    assert "quantization_config" not in read_config(tmp_path / "copy")


def test_an_mtp_layer_in_fp8_is_dequantised(tmp_path):
    name = "model.layers.4.eh_proj.weight"
    original = read_tensors(write_base(tmp_path / "plain", "glm4_moe"))[name]

    published = read_tensors(publish(write_fp8(tmp_path / "base"), tmp_path / "out"))[name]

    torch.testing.assert_close(published, original, rtol=0.07, atol=1e-3)  # FP8 has three bits of mantissa.


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe", "olmoe"])
@torch.inference_mode()
def test_training_switches_are_off_in_the_engine(family, tmp_path):
    def decode():
        engine = CausalModel(load_engine_model(run_config(tmp_path).model, seed=0))
        return engine.decode([7, 8], engine.prefill([[1, 2, 3, 4], [5, 6]]).cache).logits

    write_base(tmp_path, family)
    expected = decode()
    change_config(tmp_path, output_router_logits=True, use_cache=False, attention_dropout=0.5, return_dict=False)

    assert_identical(decode(), expected)


def test_training_switches_stay_in_the_published_config(tmp_path):
    base = write_base(tmp_path / "base", "mixtral")
    change_config(base, output_router_logits=True, use_cache=False, router_jitter_noise=0.1)

    assert read_other_files(publish(base, tmp_path / "out")) == read_other_files(base)


@pytest.mark.parametrize("run", [".", "runs/first"])
def test_old_weights_training_state_and_runs_are_not_carried_over(run, tmp_path, monkeypatch, caplog):
    base = write_base(tmp_path / "base", "llama")
    wanted = read_other_files(base)
    stale = """
        pytorch_model.bin pytorch_model.bin.index.json consolidated.safetensors model.safetensors.index.json q4.gguf
        onnx/model.onnx onnx/config.json optimizer.pt rng_state_0.pth checkpoint-5/optimizer.pt checkpoint-5/config.json
        .git/HEAD .env
    """
    write_files(base, dict.fromkeys(stale.split(), "{}") | {"data/train.jsonl": "x" * 20_000})
    monkeypatch.setattr(carried_files, "MAX_BYTES", 10_000)
    RunDir(base / run).create()
    write_files(base / run, {"metrics.jsonl": "{}", "logs/trainer.log": "step 1"})

    out = publish(base, tmp_path / "out")

    assert read_other_files(out) == wanted
    assert [path.name for path in out.glob("*.safetensors*")] == ["model.safetensors"]
    assert "leave out the base model's data" in caplog.text


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_a_snapshot_of_links_is_published_as_plain_files_with_the_umasks_mode(umask, mode, tmp_path):
    blobs, snapshot = write_base(tmp_path / "blobs", "llama"), tmp_path / "snapshot"
    for blob in filter(Path.is_file, blobs.rglob("*")):
        blob.chmod(0o400)
        link = snapshot / blob.relative_to(blobs)
        link.parent.mkdir(exist_ok=True, parents=True)
        link.symlink_to(os.path.relpath(blob, link.parent))

    before = os.umask(umask)
    try:
        out = publish(snapshot, tmp_path / "out", file_bytes=10_000)
    finally:
        os.umask(before)

    assert read_other_files(out) == read_other_files(blobs)
    assert {path.lstat().st_mode for path in out.rglob("*") if not path.is_dir()} == {stat.S_IFREG | mode}
