"""Two and four real ranks against one, over gloo or, on GPUs, over NCCL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from schemas.runtime.ports import PortClaims
from tests.base_models import read_other_files, read_tensors, write_base
from tests.consumers.trainer import sharded
from tests.consumers.trainer.training import assert_identical, model_for, run_config, write_model
from tests.devices import GPUS, cpu_and_gpus
from tests.tiny_models import tiny_model

# One process runs them all, since the fixtures do most of the work.
pytestmark = [pytest.mark.runs, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module", params=cpu_and_gpus(2))
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    write_model(directory / "tied", "granitemoe", tie_word_embeddings=True, logits_scaling=3.0)
    write_model(directory / "olmo2", "olmo2", pad_token_id=None, eos_token_id=None)
    write_model(directory / "deepseek", "llama")  # For its tokenizer.
    tiny_model("deepseek_v3", vocab_size=12, num_hidden_layers=3, n_group=1).save_pretrained(directory / "deepseek")
    for case in sharded.CASES:
        sharded.train(directory, case)
    for case, (family, _) in sharded.UNTRAINED_CASES.items():
        write_base(directory / case, family, tie_word_embeddings="tied" in case)
    run_ranks(directory, 2)
    return directory


@pytest.fixture(scope="module")
def four_ranks(directory):
    if torch.cuda.is_available() and GPUS < 4:
        pytest.skip(f"needs 4 GPUs, and this machine shows {GPUS}")
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    write_model(directory / "four heads", "qwen3_moe", num_attention_heads=4, initializer_range=0.1, **experts)
    for case in sharded.FOUR_RANK_CASES.keys() - sharded.CASES.keys():
        sharded.train(directory, case)
    run_ranks(directory, 4)
    return directory


def run_ranks(directory, ranks):
    run_module_on_ranks(ranks, sharded.__name__, directory, timeout=400)


def run_module_on_ranks(ranks, module, *arguments, timeout):
    with PortClaims() as ports:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={ports.claim('127.0.0.1', 0, key='torchrun')}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]
        subprocess.run(
            [*torchrun, "-m", module, *arguments],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            check=True,
            timeout=timeout,
        )


def tolerance(case):
    """Return the relative error that a gradient may have."""
    return 0.05 if "bfloat16" in case else 1e-5


def approx_metrics(expected, case):
    return pytest.approx(expected, rel=0.02 if "bfloat16" in case else 1e-4)


def assert_trains_as_one_rank(directory, case, ranks):
    one, many = (torch.load(directory / f"{case}-{count}" / "results") for count in (1, ranks))
    assert many["held"] < 1.04 * one["held"] / sharded.config_of(directory, case, ranks).trainer.shards
    assert many["gradients"].keys() == one["gradients"].keys()
    for name, gradient in one["gradients"].items():
        assert (many["gradients"][name] - gradient).norm() <= tolerance(case) * gradient.norm(), name
    assert one["metrics"][0]["route_disagreement"] > 0.5
    assert one["metrics"][0]["grad_norm"] > 0
    for found, expected in zip(many["metrics"], one["metrics"], strict=True):
        assert found == approx_metrics(expected, case)


def assert_exports_as_one_rank(directory, case, ranks):
    """Compare what training changed in each tensor, which is small beside the weights themselves."""
    settings = sharded.config_of(directory, case, 1).model
    untrained = model_for(run_config(settings.name, settings.dtype)).cpu().state_dict()
    one, many = (
        AutoModelForCausalLM.from_pretrained(directory / f"{case}-{count}" / "weights").state_dict()
        for count in (1, ranks)
    )
    assert many.keys() == one.keys() == untrained.keys()
    changes = {name: (one[name].double() - untrained[name].double()).norm() for name in one}
    assert any(change > 0 for change in changes.values())
    # Rounding a weight to bfloat16 costs a good part of a small update. An untrained tensor is off by 1.
    allowed = 0.25 if "bfloat16" in case else 1e-3
    for name, change in changes.items():
        assert (many[name].double() - one[name].double()).norm() <= allowed * change, name


@pytest.mark.parametrize("case", sharded.CASES)
def test_two_ranks_hold_their_share_of_the_model_and_have_one_ranks_gradients(directory, case):
    assert_trains_as_one_rank(directory, case, 2)


@pytest.mark.parametrize("case", sharded.CASES)
def test_two_ranks_export_the_model_that_one_does(directory, case):
    assert_exports_as_one_rank(directory, case, 2)

    one, two = (directory / f"{case}-{count}" / "weights" for count in (1, 2))
    assert (two / "config.json").read_text() == (one / "config.json").read_text()
    assert "name" in sharded.CASES[case] or len(list(two.glob("model-*"))) > 1


@pytest.mark.parametrize("case", sharded.UNTRAINED_CASES)
def test_two_ranks_publish_the_base_until_there_is_an_update(directory, case):
    base, published = directory / case, directory / f"{case}-published"

    assert_identical(read_tensors(published), read_tensors(base))
    assert read_other_files(published) == read_other_files(base)
    assert len(list(published.glob("model-*"))) > 1


def test_one_ranks_failed_write_is_raised_on_every_rank_with_its_cause(directory):
    assert torch.load(directory / "write-errors-0") == [
        ("rank 1: the disk is full", False),
        ("rank 1: no broker", True),
    ]
    assert torch.load(directory / "write-errors-1") == [("the disk is full", False), ("no broker", True)]


def test_context_ranks_with_shared_prefixes_and_split_experts_give_the_plain_gradient_under_every_loss(directory):
    found = torch.load(directory / "losses-1")

    for case, (metrics, gradient) in sharded.gradients_by_loss(attention="sdpa").items():
        assert found[case][0] == approx_metrics(metrics, case), case
        assert (found[case][1] - gradient).norm() < tolerance(case) * gradient.norm(), case


def test_sharding_does_not_round_a_layers_float32_inputs(directory):
    assert_identical(torch.load(directory / "logits-1"), sharded.float32_rotary_logits(directory))


@pytest.mark.parametrize("case", sharded.FOUR_RANK_CASES)
def test_four_ranks_give_one_ranks_gradient_and_export_and_a_checkpoint_that_it_resumes(four_ranks, case):
    assert_trains_as_one_rank(four_ranks, case, 4)
    assert_exports_as_one_rank(four_ranks, case, 4)

    expected = torch.load(four_ranks / f"{case}-4" / "results")["metrics"][1]
    assert sharded.resume(four_ranks, case, written_by=4) == approx_metrics(expected, case)


def test_context_ranks_give_the_plain_gradient_with_windows_latent_attention_and_kept_sets(four_ranks):
    errors = torch.load(four_ranks / "context-errors-3")

    assert all(error < 1e-5 for own in errors.values() for error in own), errors


def test_experts_are_spread_over_consecutive_ranks_whose_groups_have_the_timeout(four_ranks):
    assert torch.load(four_ranks / "experts-4" / "results")["expert_groups"] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert ["Timed out waiting 100ms" in error for error in torch.load(four_ranks / "timeouts")] == [True, True]


def test_a_checkpoint_of_two_ranks_resumes_on_offloaded_replicas(four_ranks):
    expected = torch.load(four_ranks / "experts-2" / "results")["metrics"][1]

    assert torch.load(four_ranks / "resumed-on-4-3") == approx_metrics(expected, "experts")


@pytest.mark.parametrize("case", sharded.CASES)
def test_a_checkpoint_of_two_ranks_resumes_on_one(directory, case):
    expected = torch.load(directory / f"{case}-2" / "results")["metrics"][1]

    assert sharded.resume(directory, case, written_by=2) == approx_metrics(expected, case)


def test_a_checkpoint_of_one_rank_resumes_on_two(directory):
    expected = torch.load(directory / "experts-1" / "results")["metrics"][1]

    assert torch.load(directory / "resumed-1") == pytest.approx(expected, rel=1e-4)
