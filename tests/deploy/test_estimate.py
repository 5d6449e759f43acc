"""`rollbus estimate`, and what `submit` prints of it. `tests/full_size` compares the trainer's memory with a trace."""

import json
import re
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from deploy.cli.main import main
from deploy.estimate.gpus import named_gpu
from deploy.estimate.rows import ONE_ROW_FAMILIES, PADDED_FAMILIES
from deploy.planning import processes
from deploy.startup.disk_estimate import disk_estimate
from producers.vllm.__main__ import main as start_engine
from schemas.config.loading import load_config
from schemas.gpus import GIB, GPUS
from tests.deploy.launching import EXAMPLES
from tests.full_size.models import DEEPSEEK_V2_LITE, GPT_OSS_20B, LLAMA_8B, QWEN3_30B, write_config

PARAMETERS = 30_532_122_624
"""Of Qwen3-30B-A3B, as transformers counts them."""
ATTENTION = 48 * (2 * 2048 * 4096 + 2 * 2048 * 512 + 2 * 128)
FULL_SIZE = ["single_node", "multi_node", "multi_node_llmd", "disaggregated", "disaggregated_llmd", "long_context"]


def invoke(command, name, *words):
    """`words` are flags, and `KEY=VALUE` overrides."""
    flags = [word if word.startswith("--") else f"--set={word}" for word in words]
    return CliRunner().invoke(main, [command, str(EXAMPLES / "slurm" / f"{name}.toml"), *flags])


def estimate(name, *words):
    result = invoke("estimate", name, "--json", *words)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.fixture
def dry_run(tmp_path):
    return lambda name, *words: invoke("submit", name, "--dry-run", f"--out={tmp_path / 'run'}", *words)


@pytest.fixture
def model(tmp_path):
    return lambda settings, name="model": str(write_config(tmp_path / name, settings))


@pytest.mark.parametrize("name", FULL_SIZE)
def test_every_example_fits(name):
    assert estimate(name)["fits"] is True
    assert invoke("estimate", name).output.endswith("it fits on h100\n")


def remedies_that_fit(name, *words):
    """Return the remedies for a trainer that does not fit, having tried each."""
    (problem,) = estimate(name, *words)["problems"]
    remedies = set(problem.partition("any one of: ")[2].replace(" = ", "=").split("; "))
    assert all(estimate(name, *words, *remedy.split(" with "))["fits"] for remedy in remedies)
    return remedies


def test_the_full_model_does_not_fit_8_ranks_of_80_gb_and_each_remedy_is_enough():
    result = estimate("multi_node", "trainer.ranks=8")

    assert result["fits"] is False
    assert result["step"] is None
    assert {"trainer.ranks=16", "trainer.offload_optimizer=true"} <= remedies_that_fit("multi_node", "trainer.ranks=8")
    assert estimate("multi_node", "trainer.ranks=8", "--gpu=h200")["fits"]
    assert estimate("multi_node", "trainer.ranks=8", "--gpu-memory=120")["fits"]


def test_a_sample_too_long_for_a_rank_is_to_be_split_and_too_many_replicas_merged():
    unsplit = "trainer.context_parallel=1", "packer.max_tokens=131072"

    assert "trainer.context_parallel=4 with packer.max_tokens=32768" in remedies_that_fit("long_context", *unsplit)
    assert "trainer.replicas=1" in remedies_that_fit("multi_node", "trainer.replicas=2")


def test_offloading_moves_12_bytes_a_parameter_to_the_host_and_replicas_spare_a_slow_network():
    slow = "--network-gb-per-s=5", "trainer.offload_optimizer=true"
    plain, offloaded = estimate("multi_node"), estimate("multi_node", *slow)
    replicated = estimate("multi_node", *slow, "trainer.replicas=2")

    moved = offloaded["trainer"]["optimizer_host_bytes"]
    assert moved == plain["trainer_peak_bytes"] - offloaded["trainer_peak_bytes"] == 12 * PARAMETERS // 16
    assert replicated["trainer"]["optimizer_host_bytes"] == 2 * moved
    assert sum(replicated["step"]["trainer"].values()) < sum(offloaded["step"]["trainer"].values()) / 4


def test_shared_prompts_and_attention_without_a_mask_save_time():
    def training_s(*words):
        step = estimate("multi_node", "--prompt-tokens=2048", "trainer.expert_parallel=8", *words)["step"]
        return step["trainer"]["training"]

    assert training_s() < 0.7 * training_s("trainer.share_prefixes=false")
    assert training_s("trainer.share_prefixes=false") < 0.5 * training_s("trainer.attention=sdpa")


def test_padded_rows_are_counted_with_the_scores_of_eager_attention(model):
    words = [f"model.name={model(GPT_OSS_20B)}", "sampling.max_tokens=8192", "packer.max_tokens=32768"]

    result = estimate("multi_node", *words)

    assert "each sample is padded" in result["notes"][0]
    assert result["trainer"]["activations_bytes"] > 4 * 3 * 64 * 8192**2 * 2  # Three copies of 64 heads' scores.
    assert 'trainer.attention="flash_attention_4"' in remedies_that_fit("multi_node", *words)


def test_the_families_layouts_are_those_that_the_trainers_proof_found():
    page = (EXAMPLES.parent / "docs" / "moe-families.md").read_text()
    dense = {"gemma2", "granite_swa"}

    assert list(PADDED_FAMILIES) == re.findall(r"^\| `(\w+)` \| a row for each sample \|$", page, re.M)
    assert set(ONE_ROW_FAMILIES) - dense == set(re.findall(r"^\| `(\w+)` \| one row.* \|$", page, re.M))


def test_the_docs_show_the_real_output_and_list_every_gpu():
    page = (EXAMPLES.parent / "docs" / "estimate.md").read_text()

    assert invoke("estimate", "multi_node").output in page
    assert [name for name in GPUS if f"`{name}`" not in page] == []


def test_it_imports_neither_torch_nor_transformers():
    command = [sys.executable, "-X", "importtime", "-m", "rollbus", "estimate", EXAMPLES / "slurm" / "multi_node.toml"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "deploy.estimate.run" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


def test_lora_trains_whole_adapters_on_each_rank_and_publishes_them_or_the_weights_that_they_change():
    adapters = 48 * 8 * (2 * (2048 + 4096) + 2 * (2048 + 512))

    result = estimate("multi_node", "trainer.lora.rank=8", "trainer.loss.kl_coef=0.1")

    assert result["trainer"]["trained_parameters"] == adapters
    assert result["trainer"]["optimizer_bytes"] == 16 * adapters
    assert result["trainer"]["reference_host_bytes"] == 2 * adapters
    assert result["disk"]["checkpoint_bytes"] == 12 * adapters
    assert result["weight_update"]["written_bytes"] == 2 * adapters
    on_experts = estimate("multi_node", "trainer.lora.rank=8", 'trainer.lora.targets=["*.experts"]')
    assert on_experts["trainer"]["trained_parameters"] == 48 * 128 * 8 * (2 * 768 + 2048 + 2048 + 768)
    assert on_experts["weight_update"]["written_bytes"] == 2 * 48 * 128 * 3 * 768 * 2048


def test_frozen_weights_are_written_once():
    result = estimate("single_node")

    assert result["weight_update"]["written_bytes"] == result["disk"]["model_bytes"] == 2 * ATTENTION
    assert result["disk"]["frozen_bytes"] == 2 * (PARAMETERS - ATTENTION)


def test_the_trainer_waits_for_the_file_system_only_in_checkpoints_that_are_not_in_the_background():
    def trainer_s(*words):
        return sum(estimate("multi_node", *words)["step"]["trainer"].values())

    assert trainer_s("--disk-gb-per-s=0.1") == trainer_s()
    blocking = trainer_s("--disk-gb-per-s=0.1", "checkpoint.background=false")
    assert blocking - trainer_s() == pytest.approx(12 * PARAMETERS / 0.1e9 / 50, rel=0.01)


@pytest.mark.parametrize(("name", "ranks", "trained"), [("multi_node", 16, PARAMETERS), ("single_node", 4, ATTENTION)])
def test_the_reference_takes_host_memory_and_time_but_no_gpu_memory(name, ranks, trained):
    fast = "--network-gb-per-s=400"
    plain, with_kl = estimate(name, fast), estimate(name, fast, "trainer.loss.kl_coef=0.1")

    assert (plain["trainer"]["reference_host_bytes"], with_kl["trainer"]["reference_host_bytes"]) == (
        0,
        2 * trained // ranks,
    )
    assert with_kl["trainer_peak_bytes"] == plain["trainer_peak_bytes"]
    assert with_kl["step"]["trainer"]["training"] > plain["step"]["trainer"]["training"]


def test_a_teacher_is_counted_and_can_be_what_does_not_fit(model):
    teacher = [f"teacher.name={model(QWEN3_30B | {'num_hidden_layers': 96})}", "trainer.loss.distill_coef=1"]

    alone, split = estimate("multi_node", *teacher), estimate("multi_node", *teacher, "teacher.tensor_parallel=2")

    assert (alone["fits"], alone["trainer"]["fits"], split["fits"]) == (False, True, True)
    assert "raise teacher.tensor_parallel" in alone["problems"][0]
    assert [engine["role"] for engine in split["engines"]] == ["engine", "teacher"]
    assert split["step"]["teacher"]


def test_a_quantised_checkpoint_is_small_as_a_teacher_and_noted_as_the_model_to_train(model):
    large = QWEN3_30B | {"num_hidden_layers": 96}
    name = model({"text_config": large, "quantization_config": {"quant_method": "fp8"}})

    result = estimate("multi_node", f"model.name={name}", f"teacher.name={name}", "trainer.loss.distill_coef=1")

    engine, teacher = result["engines"]
    assert teacher["fits"]
    assert teacher["weights_bytes"] == pytest.approx(result["model"]["parameters"], rel=0.02)
    assert engine["weights_bytes"] * engine["gpus_each"] == pytest.approx(2 * result["model"]["parameters"], rel=0.02)
    assert "quantised with fp8" in result["notes"][0]


@pytest.mark.parametrize(
    ("settings", "overrides", "token_bytes"),
    [
        (QWEN3_30B, [], 48 * 2 * 2 * 128 * 2),
        (QWEN3_30B, ["inference.parallel.tensor=8"], 48 * 2 * 1 * 128 * 2),  # The 4 key-value heads are repeated.
        (QWEN3_30B, ["inference.vllm.args.kv-cache-dtype=fp8"], 48 * 2 * 2 * 128),
        (DEEPSEEK_V2_LITE, [], 27 * (512 + 64) * 2),
        (LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}, [], 32 * 2 * 4 * 128 * 2 // 2),
    ],
)
def test_kv_capacity_is_the_cache_over_a_tokens_bytes(model, settings, overrides, token_bytes):
    (engine,) = estimate("multi_node", f"model.name={model(settings)}", *overrides)["engines"]

    assert engine["kv_tokens"] == engine["kv_cache_bytes"] // token_bytes > 0


def test_an_engine_holds_its_share_of_the_weights_within_what_vllm_is_given():
    experts = 48 * 128 * 3 * 2048 * 768
    prefill, decode = estimate("disaggregated", "inference.vllm.decode.args.kv_cache_memory_bytes=4G")["engines"]
    (fp8,) = estimate("multi_node", "inference.vllm.args.quantization=fp8")["engines"]
    starved = estimate("multi_node", "inference.vllm.args.gpu_memory_utilization=0.4")

    assert prefill["weights_bytes"] == 2 * (PARAMETERS - experts + experts // 8)
    assert decode["kv_cache_bytes"] == 4 * GIB != prefill["kv_cache_bytes"]
    assert fp8["weights_bytes"] == pytest.approx(PARAMETERS / 2, rel=0.03)
    assert not starved["fits"]
    assert "raise inference.parallel.tensor" in starved["problems"][0]


@pytest.mark.parametrize("size", ["60G", "100M"])
def test_a_fixed_cache_of_the_wrong_size_is_named_as_the_cause(size):
    (problem,) = estimate("multi_node", f"inference.vllm.args.kv_cache_memory_bytes={size}")["problems"]

    assert problem.startswith("kv_cache_memory_bytes gives")
    assert "between 0.4 GiB" in problem
    assert "and 46.8 GiB" in problem  # 79.2, less 28.4 of weights and 4 of working memory.
    assert "e+" not in problem
    assert estimate("multi_node", "inference.vllm.args.kv_cache_memory_bytes=46G")["fits"]


def test_the_disk_has_one_checkpoint_more_than_is_kept_and_the_kept_models():
    disk = estimate("multi_node", "keep_models.every=100")["disk"]

    recording = 500 * 128 * 8 * (4096 * (8 + 48 * 8) + 100)
    assert disk["total_bytes"] == 3 * 12 * PARAMETERS + (3 + 5) * 2 * PARAMETERS + recording
    assert estimate("multi_node", "max_steps=20")["disk"]["checkpoints"] == 1
    # Those of steps 100, 200 and 300, beside those of 400, 450 and 500.
    assert estimate("multi_node", "checkpoint.every=50", "checkpoint.keep_every=100")["disk"]["checkpoints"] == 6
    held_out = "env.arithmetic.holdout=8", "packer.max_policy_lag=2"
    assert estimate("multi_node", *held_out)["disk"]["models"] == 3 + 3


def test_a_launch_counts_checkpoints_and_warns_when_they_alone_lack_room(model, run_dir, monkeypatch):
    config = load_config(
        EXAMPLES / "slurm" / "multi_node.toml", [f"model.name={model(QWEN3_30B)}", "recording.keep_steps=1"]
    )

    def with_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
        return disk_estimate(config, run_dir)

    assert "checkpoints 3 x 366.4 GB" in with_free(2e12)
    assert "WARNING" not in with_free(2e12)
    assert "lower checkpoint.keep" in with_free(1e12)
    for step in 50, 100:
        run_dir.checkpoint(step).mkdir(parents=True)
    assert "WARNING" not in with_free(1e12)


@pytest.mark.parametrize(
    ("words", "bottleneck"),
    [
        (["--disk-gb-per-s=0.5"], "reading weights"),
        (["--disk-gb-per-s=0.5", "checkpoint.every=1"], "writing checkpoints"),
        (["--disk-gb-per-s=100", "trainer.attention=sdpa"], "training"),
        (["--disk-gb-per-s=100", "--network-gb-per-s=5"], "the trainer's collectives"),
        (["--disk-gb-per-s=100", "inference.max_num_seqs=8"], "sampling"),
    ],
)
def test_the_bottleneck_is_what_is_made_scarce(words, bottleneck):
    assert estimate("multi_node", *words)["step"]["bottleneck"] == bottleneck


def test_without_lag_the_trainer_and_the_engines_take_turns():
    ahead, in_turns = (estimate("multi_node", f"packer.max_policy_lag={lag}")["step"] for lag in (1, 0))

    sides = "trainer", "engines", "storage"
    assert ahead["step_s"] == max(sum(ahead[side].values()) for side in sides)
    assert in_turns["step_s"] == sum(sum(in_turns[side].values()) for side in sides)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("H100", "h100"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("a100_80gb", "a100"),
        ("gpu:gh200:4", "gh200"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("h200|a100", "a100"),
    ],
)
def test_gpus_are_known_by_their_usual_names(text, name):
    assert named_gpu(text).name == name


def test_the_gpu_comes_from_the_option_and_else_from_the_job():
    def gpu(*words):
        return estimate("multi_node", *words)["assumptions"]["gpu"]["name"]

    assert gpu("slurm.options.constraint=b200") == "b200"
    assert gpu("slurm.partition=gpu-l40s") == "l40s"
    assert gpu("slurm.options.gres=gpu:a100:8", "slurm.options.constraint=a100_40gb") == "a100-40gb"
    assert gpu("slurm.options.gres=gpu:h200:8", "slurm.partition=a100-40gb-and-h200") == "h200"
    assert gpu("slurm.options.constraint=b200", "--gpu=a100") == "a100"


@pytest.mark.parametrize(
    ("words", "note"),
    [
        (['trainer.train_only=["*.attn.*"]'], "'*.attn.*' seems to match nothing"),
        (["trainer.ranks=8"], "`rollbus submit` would refuse this layout"),
    ],
)
def test_what_the_run_would_refuse_later_is_noted(words, note):
    assert note in invoke("estimate", "single_node", *words).output


def test_an_unknown_family_is_estimated_with_a_note(model):
    result = estimate("multi_node", f"model.name={model({'text_config': QWEN3_30B | {'model_type': 'new'}})}")

    assert result["model"]["parameters"] == pytest.approx(PARAMETERS, rel=0.001)
    assert "the family new" in result["notes"][0]


@pytest.mark.parametrize(
    ("settings", "word", "cause"),
    [
        (QWEN3_30B, "--gpu=h1000", "'h1000' is not known"),
        (QWEN3_30B, "--gpu-memory=nan", "not a positive number"),
        (QWEN3_30B, "--gpu-memory=1e300", "not a positive number"),
        (QWEN3_30B | {"num_hidden_layers": [0]}, "--json", "it has no num_hidden_layers"),
        (QWEN3_30B | {"vocab_size": 10**400}, "--json", "vocab_size is 1000"),
        (QWEN3_30B, "--disk-gb-per-s=0", "not a positive number"),
        (QWEN3_30B, "inference.vllm.args.gpu_memory_utilization=90", "not a fraction"),
        (QWEN3_30B, "trainer.attention=flash", "there is no kernel 'flash'"),
        (QWEN3_30B, "inference.parallel.tensor=3", "these sizes can: 1, 2, 4, 8, 16, 32"),
        (QWEN3_30B | {"hidden_size": "wide"}, "--json", "hidden_size is 'wide'"),
        (QWEN3_30B | {"num_experts_per_tok": None}, "--json", "num_experts_per_tok is missing"),
        (QWEN3_30B | {"layer_types": ["full_attention"]}, "--json", "cannot be read"),
        ({"model_type": "mamba"}, "--json", "it has no hidden_size"),
        ([], "--json", "does not hold a JSON object"),
    ],
)
def test_bad_input_is_refused_with_its_cause(model, settings, word, cause):
    result = invoke("estimate", "multi_node", f"model.name={model(settings)}", word)

    assert result.exit_code == 2
    assert cause in result.output


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback that has one model. Yields the path and the credential of each request."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append((self.path, self.headers["Authorization"]))
            self.send_response(200 if self.path.startswith("/lab/known/") else 404)
            self.end_headers()
            self.wfile.write(json.dumps(LLAMA_8B).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        template = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_TOKEN", "gated")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        yield asked
        server.shutdown()


def test_of_a_model_on_the_hub_only_the_config_is_fetched(hub, tmp_path):
    assert estimate("multi_node", "model.name=lab/known")["model"]["parameters"] == 8_030_261_248
    assert hub == [("/lab/known/resolve/main/config.json", "Bearer gated")]
    assert not (tmp_path / "cache").exists()


def test_without_the_config_there_is_no_estimate_but_a_dry_run_goes_on(hub, dry_run):
    refused, dry = invoke("estimate", "multi_node", "model.name=lab/gone"), dry_run("multi_node", "model.name=lab/gone")

    assert (refused.exit_code, dry.exit_code) == (2, 0)
    assert "the hub did not give its config.json" in refused.output
    assert "there is no estimate" in dry.output
    assert dry.output.count("-m producers.vllm ") == 8


def test_submit_prints_the_estimate_and_warns_of_a_job_that_cannot_fit(dry_run):
    fitting, too_large = dry_run("multi_node"), dry_run("multi_node", "trainer.ranks=8")

    assert (fitting.exit_code, too_large.exit_code) == (0, 0)
    assert invoke("estimate", "multi_node").output in fitting.output
    assert "DOES NOT FIT" not in fitting.output
    assert "WARNING: THIS JOB DOES NOT FIT on h100" in too_large.output
    assert "DOES NOT FIT" not in dry_run("multi_node", "trainer.ranks=8", "--gpu=h200").output
    assert "DOES NOT FIT" not in dry_run("multi_node", "trainer.ranks=8", "--inference-only").output


@pytest.mark.parametrize(
    ("settings", "overrides", "cause"),
    [
        (QWEN3_30B, ["trainer.ranks=24", "trainer.expert_parallel=3"], "does not divide the model's 128 experts"),
        (LLAMA_8B, ["trainer.expert_parallel=2"], "does not divide the model's 0 experts"),
        (QWEN3_30B, ["trainer.ranks=24", "trainer.context_parallel=3"], "does not divide the model's 32 attention"),
        (QWEN3_30B, ["trainer.context_parallel=2", "trainer.attention=sdpa"], "leave trainer.attention unset"),
        (GPT_OSS_20B, ["trainer.context_parallel=2"], "which the family gpt_oss cannot take"),
        (QWEN3_30B, ["trainer.replicas=4", "trainer.expert_parallel=8"], "the 4 ranks of one replica"),
        (QWEN3_30B, ["inference.parallel.tensor=3", "inference.deployment.engines_per_node=2"], "32 attention heads"),
        (LLAMA_8B | {"num_attention_heads": 12, "num_key_value_heads": 3}, [], "3 key-value heads"),
        (LLAMA_8B, ["inference.parallel.data=2"], "parallel.data is for MoE models"),
        (LLAMA_8B, ["inference.parallel.expert=true"], "parallel.expert is for MoE models"),
        (QWEN3_30B, ["inference.deployment.nodes=5", "inference.parallel.data=5"], "768 wide"),
        (QWEN3_30B | {"num_experts": 8}, ["inference.parallel={tensor=2,data=8,expert=true}"], "8 experts are too few"),
        (QWEN3_30B, ["inference.max_model_len=50000"], "40960 positions"),
        (
            QWEN3_30B,
            ["teacher={name='Qwen/Qwen3-30B-A3B',tensor_parallel=3}", "trainer.loss.distill_coef=1"],
            "teacher.tensor_parallel = 3",
        ),
        (QWEN3_30B, ["trainer.attention=flash_attention2"], "did you mean flash_attention_2?"),
        (QWEN3_30B, ["trainer.experts=grouped"], "did you mean grouped_mm?"),
    ],
)
def test_a_dry_run_refuses_impossible_sizes_and_kernels_before_it_writes(
    dry_run, model, tmp_path, settings, overrides, cause
):
    result = dry_run("multi_node", f"model.name={model(settings)}", *overrides)

    assert result.exit_code == 2
    assert cause in result.output
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("role", ["engine", "teacher"])
def test_a_dry_run_shows_the_command_that_vllm_is_started_with(dry_run, model, tmp_path, monkeypatch, role):
    specs, executed, directory = [], [], model(QWEN3_30B)
    monkeypatch.setattr(
        "deploy.slurm.preview.plan", lambda *args, **kwargs: specs.extend(processes.plan(*args, **kwargs)) or specs
    )
    monkeypatch.setattr("secrets.randbits", lambda _: 7)
    monkeypatch.setattr("os.execvpe", lambda _, command, env: executed.append(command))
    monkeypatch.setattr("schemas.runtime.entrypoint.tune_gc", lambda: None)
    overrides = [f"model.name={directory}", f"teacher.name={directory}", "trainer.loss.distill_coef=1"]
    overrides += ["inference.weight_transfer=nccl", "sampling.top_p=0.9", "inference.vllm.decode.args.note=it's $(a b)"]

    shown = dry_run("disaggregated", *overrides).output
    engines = [spec for spec in specs if spec.role == role]
    for spec in engines:
        assert CliRunner().invoke(start_engine, spec.command[3:]).exit_code == 0

    assert len(executed) == len(engines) == (16 if role == "engine" else 1)
    assert [command for command in executed if f"    {shlex.join(command)}\n" not in shown] == []
