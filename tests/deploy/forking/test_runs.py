"""Forks that train: of a live run, of a fork, and of a run of format 1."""

import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from bus.recording.reader import Recording
from schemas.events import Rewound
from schemas.runtime.run_dir import RunDir
from tests.deploy.launching import FREE_PORTS, Launch, assert_whole, files_under, read_metrics, recorded, rollbus

pytestmark = pytest.mark.runs
with_the_story = pytest.mark.xdist_group("story")  # Otherwise each worker would run the fixture.
EVERY_CHECKPOINT = "checkpoint.every=1", "checkpoint.keep=1000"
LR, BETAS, EPS, WEIGHT_DECAY = 5e-4, (0.5, 0.8), 1e-3, 0.1


def tensors_of(checkpoint, tmp_path):
    dcp_to_torch_save(checkpoint, tmp_path / "tensors.pt")
    return torch.load(tmp_path / "tensors.pt", weights_only=True)


def assert_same_bits(tensors, expected):
    assert tensors.keys() == expected.keys()
    assert any(name.endswith(".exp_avg_sq") for name in expected)
    assert [name for name in expected if not torch.equal(tensors[name], expected[name])] == []


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    """A fork at step 4, made while its parent ran and trained after that was deleted. It started from step 2."""
    root = tmp_path_factory.mktemp("forks")
    small = "packer.groups_per_step=8", "bus.spill_bytes=0", *FREE_PORTS
    parent = Launch(root / "parent", "max_steps=1000", *small, *EVERY_CHECKPOINT, command=["demo"])
    try:
        parent.wait_until(lambda: Recording(RunDir(parent.out)).checkpoint_step() >= 6, "the checkpoint of step 6")
        parents_state = tensors_of(RunDir(parent.out).checkpoint(4), root)
        for step in 3, 4:
            shutil.rmtree(RunDir(parent.out).checkpoint(step))
        optimizer = [f"lr={LR}", f"betas={list(BETAS)}", f"eps={EPS}", f"weight_decay={WEIGHT_DECAY}"]
        settings = [*(f"trainer.{each}" for each in optimizer), "max_steps=6", "seed=7", "packer.max_policy_lag=0"]
        rollbus("fork", parent.out, "--step=4", "--out", root / "fork", "--no-run", *(f"--set={x}" for x in settings))
        steps = len(parent.metrics)
        parent.wait_until(lambda: len(parent.metrics) > steps + 1, "the parent to go on")
        parent.process.send_signal(signal.SIGTERM)
        assert parent.wait() == 128 + signal.SIGTERM, parent.output
    finally:
        parent.process.kill()
    assert "the books balance" in rollbus("audit", parent.out)
    parents_metrics = parent.metrics
    shutil.rmtree(parent.out)
    fork = Launch(root / "fork", command=["run", root / "fork" / "config.toml"])
    try:
        assert fork.wait() == 0, fork.output
    finally:
        fork.process.kill()
    return SimpleNamespace(fork=fork, parents_state=parents_state, parents_metrics=parents_metrics)


@with_the_story
def test_a_fork_between_checkpoints_has_its_parents_weights_and_optimiser_state(story, tmp_path):
    fork = story.fork

    assert_same_bits(tensors_of(RunDir(fork.out).checkpoint(4), tmp_path), story.parents_state)
    assert "trained steps 3 to 4 again: every loss and gradient norm equals the recorded one" in fork.output
    assert fork.metrics[:4] == story.parents_metrics[:4]
    assert max(line["mismatch_kl"] for line in fork.metrics[4:]) < 1e-9
    assert len(recorded(fork, Rewound)) == 1
    assert not RunDir(fork.out).catch_up.exists()
    assert_whole(fork, 6)


@with_the_story
def test_a_fork_goes_on_from_those_moments_with_its_own_settings_of_adamw(story, tmp_path):
    before, after = story.parents_state, tensors_of(RunDir(story.fork.out).checkpoint(5), tmp_path)
    name, lr = "model.layers.0.self_attn.q_proj.weight", LR * 5 / 10  # Step 5 of the parent's warm-up of 10.
    mean, square = (after[f"optimizer.{name}.{key}"] for key in ("exp_avg", "exp_avg_sq"))

    gradient = (mean - BETAS[0] * before[f"optimizer.{name}.exp_avg"]) / (1 - BETAS[0])
    expected_square = BETAS[1] * before[f"optimizer.{name}.exp_avg_sq"] + (1 - BETAS[1]) * gradient**2
    direction = mean / (1 - BETAS[0] ** 5) / ((square / (1 - BETAS[1] ** 5)).sqrt() + EPS)
    expected = before[f"model.{name}"] * (1 - lr * WEIGHT_DECAY) - lr * direction

    torch.testing.assert_close(square, expected_square, rtol=1e-3, atol=1e-14)
    torch.testing.assert_close(after[f"model.{name}"], expected, rtol=1e-6, atol=1e-9)


@with_the_story
def test_a_fork_of_a_fork_catches_up_through_both_runs_settings_though_it_is_killed(story, launch, tmp_path):
    parent = RunDir(shutil.copytree(story.fork.out, tmp_path / "parent"))
    expected = tensors_of(parent.checkpoint(5), tmp_path)
    for step in 4, 5:
        shutil.rmtree(parent.checkpoint(step))
    before, run_dir = files_under(parent.path), RunDir(tmp_path / "run")

    killed = launch("trainer.lr=1e-4", command=["fork", parent.path, "--step=5"])
    killed.wait_until((run_dir.catch_up / "steps-5-to-5" / "processes.json").exists, "the second replay")
    killed.process.kill()
    killed.wait()
    resumed = launch(command=["run", run_dir.config])

    assert resumed.wait() == 0, resumed.output
    assert "steps 3 to 5, from the checkpoint of step 2, in 2 replays" in killed.output
    assert "1 step must be trained again" in resumed.output
    assert_same_bits(tensors_of(run_dir.checkpoint(5), tmp_path), expected)
    assert [each.step for each in recorded(resumed, Rewound)] == [4, 5]
    assert resumed.metrics[-1]["mismatch_kl"] < 1e-9
    assert files_under(parent.path) == before
    assert_whole(resumed, 6)


def test_a_run_of_format_1_is_forked_between_its_checkpoints(launch, tmp_path):
    parent = shutil.copytree(Path(__file__).parents[2] / "data" / "format-1", tmp_path / "parent")
    before = files_under(parent)

    fork = launch("trainer.lr=1e-4", "checkpoint.keep=9", *FREE_PORTS, command=["fork", parent, "--step=3"])

    assert fork.wait() == 0, fork.output
    assert files_under(parent) == before
    assert fork.metrics[:3] == read_metrics(parent)[:3]
    assert fork.metrics[3]["mismatch_kl"] < 1e-9
    assert_whole(fork, 4)
