import errno
import io
import os
from pathlib import Path

import pytest
import torch

from consumers.trainer.state.checkpoint import CheckpointSnapshots, load_checkpoint, save_checkpoint
from schemas.errors import DamageError, RunError
from tests.consumers.trainer.training import (
    ONE_RANK,
    assert_identical,
    learner_for,
    model_for,
    numbered_step,
    run_config,
    write_model,
)


def start(*args, **settings):
    config = run_config(*args, warmup_steps=1, lr_decay="cosine", **settings)
    model = model_for(config)
    return model, learner_for(model, config)


def finish(model, learner):
    metrics = [learner.train_on(numbered_step(number)) for number in (3, 4)]
    return metrics, model.state_dict(), learner.optimizer.moments(), torch.rand(3)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "train_only": ["*.self_attn.*"]}])
def test_a_resumed_run_is_the_uninterrupted_one_bit_for_bit(tmp_path, settings):
    model, learner = start(**settings)
    for number in (1, 2):
        learner.train_on(numbered_step(number))
    snapshot = CheckpointSnapshots(learner.optimizer, ONE_RANK).take(2)
    uninterrupted = finish(model, learner)
    snapshot.write(tmp_path)

    model, learner = start(**settings)
    torch.manual_seed(1)
    load_checkpoint(learner.optimizer, ONE_RANK, 2, tmp_path)

    assert_identical(finish(model, learner), uninterrupted)


def test_a_trained_tied_weight_is_restored_in_full_precision(tmp_path):
    tied = write_model(tmp_path / "model", "granitemoe", tie_word_embeddings=True)
    (model, learner), (resumed_model, resumed) = start(tied, "bfloat16"), start(tied, "bfloat16")
    learner.train_on(numbered_step(1))
    save_checkpoint(learner.optimizer, ONE_RANK, 1, tmp_path / "checkpoint")

    load_checkpoint(resumed.optimizer, ONE_RANK, 1, tmp_path / "checkpoint")

    assert resumed.optimizer.weights()["model.embed_tokens.weight"].dtype == torch.float32
    assert_identical(resumed.optimizer.weights(), learner.optimizer.weights())
    assert_identical(resumed_model.state_dict(), model.state_dict())


def test_a_disk_that_is_full_for_a_moment_in_the_middle_of_a_tensor_is_named_as_the_cause(tmp_path, monkeypatch):
    class FullOnce(io.FileIO):
        writes = 0

        def write(self, data):
            self.writes += 1
            if self.writes == 10:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    _, learner = start()
    learner.train_on(numbered_step(1))
    monkeypatch.setattr(Path, "open", lambda path, mode: FullOnce(path, mode))

    with pytest.raises(RunError, match=r"cannot write the checkpoint of step 1: .*No space left on device"):
        save_checkpoint(learner.optimizer, ONE_RANK, 1, tmp_path)


def test_a_checkpoint_that_does_not_fit_is_refused_with_the_reason(tmp_path):
    _, learner = start()
    save_checkpoint(learner.optimizer, ONE_RANK, 2, tmp_path)

    with pytest.raises(RunError, match=r"another trainer\.train_only"):
        load_checkpoint(start(train_only=["lm_head.*"])[1].optimizer, ONE_RANK, 2, tmp_path)
    with pytest.raises(RunError, match="holds step 2, not step 3"):
        load_checkpoint(learner.optimizer, ONE_RANK, 3, tmp_path)


@pytest.mark.parametrize("pattern", ["*.distcp", ".metadata"])
def test_a_torn_checkpoint_is_reported_with_its_place(tmp_path, pattern):
    _, learner = start()
    save_checkpoint(learner.optimizer, ONE_RANK, 2, tmp_path)
    os.truncate(next(tmp_path.glob(pattern)), 100)

    with pytest.raises(DamageError, match=rf"{tmp_path}/\S+ (has 100 bytes|is cut short or damaged: \w)"):
        load_checkpoint(learner.optimizer, ONE_RANK, 2, tmp_path)
