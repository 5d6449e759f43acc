import math
from functools import partial

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file

from consumers.trainer import loop
from consumers.trainer.__main__ import main
from consumers.trainer.client.divergence import Diverged
from consumers.trainer.state.checkpoint import save_checkpoint
from consumers.trainer.state.export import Exporter
from consumers.trainer.state.optimizer import Optimizer
from schemas.config.steering import with_values
from schemas.config.trainer import CheckpointConfig
from schemas.errors import DamageError, ModelError
from schemas.runtime.run_dir import RunDir
from tests.consumers.trainer.training import (
    ONE_RANK,
    assert_identical,
    model_for,
    numbered_step,
    run_config,
    sample,
    step_of,
    write_model,
)


class RecordingSession:
    """Hands out fixed steps, and keeps what the loop gives back. It writes snapshots as late as can be."""

    last_step = 4

    def __init__(self, directory, start_step=0, checkpoint_path=None):
        self.directory, self.start_step, self.checkpoint_path = directory, start_step, checkpoint_path
        self.metrics, self.weights, self.trained_step = {}, {}, start_step
        self.run_dir, self._unwritten = RunDir(directory), []

    def announce_model(self, layout, *, batching, **shape):
        self.announced = layout and layout.moe_layers, shape

    def steps(self, checkpoint_if_due):
        return map(numbered_step, range(self.start_step + 1, 5))

    def note_progress(self):
        pass

    def report(self, step, metrics):
        assert metrics.pop("peak_memory_bytes") > 0  # It and `mfu` differ between runs.
        del metrics["mfu"]
        self.metrics[step.number], self.trained_step = metrics, step.number

    def publish_weights(self, step, save):
        self.weights[step] = save and load_file(self._saved(f"weights-{step}", save) / "model.safetensors")

    def publish_snapshot(self, step, take):
        self._unwritten.append(partial(self.publish_weights, step, take().write))

    def save_checkpoint_snapshot(self, step, take):
        self._unwritten.append(partial(self.save_checkpoint, step, take().write))

    def await_writes(self):
        for write in self._unwritten:
            write()

    def checkpoint_due(self, step):
        return step == 2

    def save_checkpoint(self, step, save):
        self._saved(f"checkpoint-{step}", save)

    def _saved(self, name, save):
        (self.directory / name).mkdir(parents=True)
        save(self.directory / name)
        return self.directory / name


def train(config, session):
    session.step_config = config
    loop.train(config, session)


@pytest.mark.parametrize("background", [True, False])
def test_a_restarted_trainer_publishes_and_reports_what_the_first_one_did(tmp_path, background):
    config = run_config().model_copy(update={"checkpoint": CheckpointConfig(every=2, background=background)})
    first = RecordingSession(tmp_path / "first")
    second = RecordingSession(tmp_path / "second", 2, tmp_path / "first" / "checkpoint-2")

    train(config, first)
    train(config, second)

    assert first.announced == ((1, 2), {"vocab_size": 12, "max_positions": 2048})
    assert list(first.weights) == [0, 1, 2, 3, 4]
    assert_identical(second.weights, {step: first.weights[step] for step in (2, 3, 4)})
    assert second.metrics == {step: first.metrics[step] for step in (3, 4)}


def test_settings_that_change_at_a_step_train_as_a_config_that_has_them(tmp_path):
    config = run_config()
    changed = with_values(
        config, {"trainer.lr": 0.02, "trainer.loss.entropy_bonus": 0.5, "trainer.loss.clip_low": 0.01}
    )
    steered = RecordingSession(tmp_path / "steered")
    configured = RecordingSession(tmp_path / "configured", 2, tmp_path / "steered" / "checkpoint-2")

    def steps(_):
        for number in range(1, 5):
            steered.step_config = changed if number > 2 else config
            yield numbered_step(number)

    steered.steps = steps
    train(config, steered)
    train(changed, configured)

    assert configured.metrics == {step: steered.metrics[step] for step in (3, 4)}
    assert_identical(configured.weights[4], steered.weights[4])


def test_a_pretrained_model_is_not_exported_before_it_has_changed(tmp_path):
    session = RecordingSession(tmp_path)

    train(run_config(write_model(tmp_path / "model", "granitemoe")), session)

    assert [step for step, weights in session.weights.items() if weights is None] == [0]


def test_a_model_whose_routes_fit_no_layout_is_refused_with_replay_and_trains_without(tmp_path):
    model = write_model(tmp_path / "model", "jetmoe", num_experts_per_tok=1, kv_channels=8)
    session = RecordingSession(tmp_path)
    session.steps = lambda _: [step_of([sample(9, 0), sample(5, 1)], routes=False)]

    with pytest.raises(ModelError, match=r"^jetmoe: "):
        train(run_config(model), session)
    assert not session.weights
    train(run_config(model, replay_routes=False), session)

    assert session.announced[0] is None
    assert session.metrics[1]["grad_norm"] > 0
    assert math.isnan(session.metrics[1]["route_disagreement"])


def test_weights_that_overflow_are_neither_published_nor_saved(tmp_path):
    session = RecordingSession(tmp_path)
    session.checkpoint_due = lambda step: True

    with pytest.raises(Diverged, match="not finite after step 1"):
        train(run_config(lr=1e30), session)

    session.await_writes()
    assert [path.name for path in tmp_path.iterdir()] == ["weights-0"]


def test_a_nan_in_a_checkpoint_is_damage_and_one_in_a_users_model_is_not_exported(tmp_path):
    config = run_config()
    model = model_for(config)
    model.model.norm.weight.data[0] = math.nan
    save_checkpoint(Optimizer(model, config.trainer, ONE_RANK), ONE_RANK, 2, tmp_path / "bad")

    with pytest.raises(DamageError, match="bad are not finite"):
        train(config, RecordingSession(tmp_path, 2, tmp_path / "bad"))
    with pytest.raises(Diverged):
        Exporter(model, config.model).save(tmp_path / "exported")


def test_several_ranks_without_torchrun_are_refused_before_anything_starts(tmp_path):
    result = CliRunner().invoke(main, ["--out", str(tmp_path / "run"), "--set", "trainer.ranks=2"])

    assert result.exit_code == 2
    assert "trainer.ranks = 2" in result.output
    assert not (tmp_path / "run").exists()
