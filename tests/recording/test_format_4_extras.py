"""The committed runs `format-4-sharded` and `format-4-catch-up`, which every later version must open whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from bus.recording.catch_up import steps_to_catch_up
from bus.recording.history import History
from bus.recording.reader import Recording
from consumers.trainer.state.checkpoint import load_checkpoint
from deploy.forking.catching_up import next_replay
from deploy.startup.final_weights import final_weights
from deploy.startup.preflight import check_contents, check_inputs
from deploy.startup.prepare import LauncherLock
from deploy.startup.resume import ResumeRefused
from schemas.config.loading import load_config
from schemas.events import decode_event
from schemas.micro_batches import decode_batches
from schemas.runtime.mode import resolve_mode
from schemas.runtime.run_dir import RunDir
from tests.consumers.trainer.training import ONE_RANK, assert_identical, learner_for, model_for
from tests.deploy.launching import read_metrics, rollbus

DATA = Path(__file__).parents[1] / "data"


@pytest.fixture
def sharded(tmp_path):
    """A copy of the run on two ranks: 2 steps of 4 groups of 8, with a checkpoint at step 2."""
    return RunDir(shutil.copytree(DATA / "format-4-sharded", tmp_path / "sharded"))


@pytest.fixture
def fork(tmp_path):
    """A copy of the fork at step 1, whose replay has saved a checkpoint that the fork has not taken over."""
    return RunDir(shutil.copytree(DATA / "format-4-catch-up", tmp_path / "fork"))


def load_on_one_rank(run_dir, step):
    """Return the model and the optimiser with the checkpoint of `step`."""
    config = load_config(run_dir.config, ["trainer.ranks=1", "trainer.expert_parallel=1"])
    model = model_for(config)
    optimizer = learner_for(model, config).optimizer
    load_checkpoint(optimizer, ONE_RANK, step, run_dir.checkpoint(step))
    return model, optimizer


def parameters_in(directory):
    return dict(AutoModelForCausalLM.from_pretrained(directory).named_parameters())


def catch_up(fork):
    """Do what a launcher does first, and return the replay that it would then run, if any."""
    config = load_config(fork.config)
    with LauncherLock(fork) as lock:
        return next_replay(config, fork, resolve_mode(fork, config.max_steps), lock, on_gpus=False)


def test_the_checkpoint_of_two_ranks_loads_on_one_to_the_published_bfloat16_weights(sharded):
    weights = final_weights(sharded, resolve_mode(sharded, 2))

    model, _ = load_on_one_rank(sharded, 2)

    assert (weights.step, weights.damage) == (2, None)
    assert f"{sharded.checkpoint(2)}: whole" in rollbus("verify", sharded.path)
    assert {tensor.dtype for tensor in load_file(weights.path / "model.safetensors").values()} == {torch.bfloat16}
    assert_identical(dict(model.named_parameters()), parameters_in(weights.path))


def test_the_bfloat16_checkpoint_has_float32_master_weights_and_the_moments_of_both_steps(sharded):
    config = load_config(sharded.config)
    beta2, (first, second) = config.trainer.betas[1], (line["grad_norm"] for line in read_metrics(sharded.path))

    _, optimizer = load_on_one_rank(sharded, 2)

    moments = optimizer.moments().values()
    assert all(torch.any(master != master.bfloat16().float()) for master in optimizer.weights().values())
    assert {int(each["step"]) for each in moments} == {2}
    # Neither gradient was clipped, so the second moments add up to a moving average of the squared norms.
    expected = (1 - beta2) * (beta2 * first**2 + second**2)
    assert sum(float(each["exp_avg_sq"].sum()) for each in moments) == pytest.approx(expected, rel=1e-4)


def test_the_message_that_was_set_aside_is_shown_with_its_reason(sharded):
    timeline = json.loads(rollbus("inspect", sharded.path, "--json"))["timeline"]

    [entry] = [entry for entry in timeline if entry["kind"] == "set_aside"]
    assert (entry["subject"], entry["reason"]) == ("control.pause", "Expected `object`, got `int`")


def test_splits_masked_rollouts_and_groups_without_signal_are_recorded(sharded):
    history = History(sharded)
    books = json.loads(rollbus("audit", sharded.path, "--json"))

    assert (books["opened"], books["trained"], books["dropped"]) == (10, 8, {"no_signal": 2})
    assert history.step(1).filtered["digits"].rollouts == 8
    assert [group.split for group in history.groups_of(1)] == ["even", "odd", "odd", "even"]
    assert history.groups_of(1)[0].masked == [0, 1, 2, 3, 4, 5, 7]


def test_the_micro_batches_from_the_broker_hold_the_recorded_rollouts_that_were_not_masked(sharded):
    history = History(sharded)
    groups = {group.group: group for group in history.groups_of(1)}
    placed = []

    for rank in range(2):
        subject = f"batches.2.{rank}"
        event = decode_event(subject, (sharded.path / "stream" / subject).read_bytes())
        parts = [event.payload.part(number).inline for number in range(len(event.payload.extents))]
        index, columns = decode_batches([np.frombuffer(part, np.uint8) for part in parts])
        [batch] = index.batches
        origins = [(sample.group, sample.rollout) for sample in batch.samples]
        recorded = [history.samples(groups[group])[rollout][0].columns["tokens"] for group, rollout in origins]

        assert (event.step, event.rank, event.loss_tokens) == (1, rank, read_metrics(sharded.path)[0]["tokens"])
        assert columns["tokens"][: batch.length() - batch.padding].tolist() == np.concatenate(recorded).tolist()
        placed += origins

    every_rollout = [(group, rollout) for group in groups for rollout in range(8)]
    assert sorted(placed) == [
        (group, rollout) for group, rollout in every_rollout if rollout not in groups[group].masked
    ]


@pytest.mark.parametrize("name", ["sharded", "fork"])
def test_its_identity_allows_a_resume(name, request):
    run_dir = request.getfixturevalue(name)
    config, reseeded = load_config(run_dir.config), load_config(run_dir.config, ["seed=1"])
    mode = resolve_mode(run_dir, config.max_steps)

    check_contents(config, run_dir, mode, check_inputs(config, run_dir, mode))
    with pytest.raises(ResumeRefused, match="seed"):
        check_contents(reseeded, run_dir, mode, check_inputs(reseeded, run_dir, mode))


def test_the_fork_takes_over_its_replays_checkpoint_without_training_again(fork):
    [weights] = RunDir(fork.catch_up / "steps-1-to-1").weights.iterdir()
    published = {name: tensor.clone() for name, tensor in parameters_in(weights).items()}
    assert steps_to_catch_up(Recording(fork)) == range(1, 2)

    assert catch_up(fork) is None

    model, _ = load_on_one_rank(fork, 1)
    assert not steps_to_catch_up(Recording(fork))
    assert not fork.catch_up.exists()
    assert f"{fork.checkpoint(1)}: whole" in rollbus("verify", fork.path)
    assert_identical(dict(model.named_parameters()), published)


def test_the_fork_replays_its_parents_step_with_the_config_that_it_kept(fork):
    shutil.rmtree(fork.catch_up)

    replay = catch_up(fork)

    assert (replay.config.trainer.lr, load_config(fork.config).trainer.lr) == (0.002, 0.0001)
    assert replay.config.model.name == str(fork.path / "model")
    assert replay.mode.replay.recorded[1]["loss"] == read_metrics(DATA / "format-1")[0]["loss"]


def test_a_bundle_of_a_step_with_a_kept_config_names_the_model_where_it_is_now(fork, tmp_path):
    rollbus("export", fork.path, "--bundle", "--step=1", "--out", tmp_path / "bundle")

    config = load_config(RunDir(tmp_path / "bundle").config)
    assert (config.model.name, config.trainer.lr) == (str(fork.path / "model"), 0.002)
