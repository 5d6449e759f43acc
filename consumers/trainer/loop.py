"""The built-in training loop: it builds each part from its section of the config, and runs the steps."""

from datetime import timedelta
from functools import partial

from torch import nn

from consumers.trainer.client.divergence import Diverged
from consumers.trainer.client.session import TrainerSession
from consumers.trainer.learner import Learner
from consumers.trainer.modeling.load import load_model
from consumers.trainer.modeling.lora import score_as_served
from consumers.trainer.parallel import ParallelDims, set_collective_timeout
from consumers.trainer.state.adapter_export import LoraExporter
from consumers.trainer.state.checkpoint import CheckpointSnapshots, load_checkpoint, save_checkpoint
from consumers.trainer.state.export import Exporter
from consumers.trainer.state.finite import has_finite_weights
from schemas.config.run import RunConfig
from schemas.errors import DamageError, ModelError
from schemas.model.moe_blocks import moe_layout
from schemas.routed_experts import MoeLayout


def train(config: RunConfig, session: TrainerSession) -> None:
    """Train on each of the session's steps, publishing the weights after each."""
    timeout = timedelta(seconds=config.supervisor.collective_timeout_s)
    with ParallelDims.connect(config.trainer, timeout=timeout) as dims:
        _train(config, session, dims, timeout)


def _train(config: RunConfig, session: TrainerSession, dims: ParallelDims, timeout: timedelta) -> None:
    model = load_model(config.model, config.trainer, dims, seed=config.seed)
    set_collective_timeout(model, dims, timeout)
    if config.trainer.lora:
        score_as_served(model, config)
    learner = Learner(
        model,
        config.trainer,
        dims,
        temperature=config.sampling.temperature,
        max_steps=config.max_steps,
        max_reply_tokens=config.sampling.max_tokens,
        truncated=config.sampling.truncates,
        max_tokens=config.packer.max_tokens,
        note_progress=session.note_progress,
    )
    exporter = Exporter(model, config.model, dims, frozen_directory=session.run_dir.frozen_weights)
    lora = LoraExporter(model, config, dims, exporter) if config.trainer.lora else None
    checkpoints = CheckpointSnapshots(learner.optimizer, dims, timeout)
    if session.checkpoint_path is not None:
        load_checkpoint(learner.optimizer, dims, session.start_step, session.checkpoint_path)
    if dims.world.any_rank(not has_finite_weights(model)):
        if session.checkpoint_path is not None:
            raise DamageError(f"the weights in {session.checkpoint_path} are not finite")
        raise ModelError(f"the weights of {config.model.name} are not finite in {config.model.dtype}")

    text = model.config.get_text_config()
    max_positions = getattr(text, "max_position_embeddings", None)
    session.announce_model(
        _layout(model, config), vocab_size=text.vocab_size, max_positions=max_positions, batching=learner.batching
    )

    def publish(step: int) -> None:
        take = partial(lora.snapshot, step, session.last_step, session.step_config) if lora else exporter.snapshot
        session.publish_snapshot(step, take)

    # An adapter is served from the start: on vLLM, a request that began without one would never get one.
    if session.start_step == 0 and not config.model.random_init and not (lora and lora.serves_adapter):
        session.publish_weights(0, None)
    else:
        publish(session.start_step)

    def checkpoint_if_due(step: int) -> None:
        if not dims.world.any_rank(session.checkpoint_due(step)):
            return
        # The run or its job ends after any other checkpoint, so there is no training to go on with.
        is_routine = step % session.step_config.checkpoint.every == 0 and step < session.last_step
        if config.checkpoint.background and is_routine:
            session.save_checkpoint_snapshot(step, partial(checkpoints.take, step))
        else:
            session.save_checkpoint(step, partial(save_checkpoint, learner.optimizer, dims, step))

    planned_last_step = session.last_step
    for step in session.steps(checkpoint_if_due):
        planned_last_step = session.last_step
        learner.follow(session.step_config)
        session.report(step, learner.train_on(step) | learner.usage.end_step())
        if dims.world.any_rank(not has_finite_weights(model)):
            raise Diverged(f"the weights are not finite after step {step.number}")
        publish(step.number)
        checkpoint_if_due(step.number)
    # A run that ends early finds out only after its last step.
    if lora and not lora.has_model(session.trained_step, planned_last_step, session.step_config):
        publish(session.trained_step)
    checkpoint_if_due(session.trained_step)
    session.await_writes()


def _layout(model: nn.Module, config: RunConfig) -> MoeLayout | None:
    """Return the layout of the routes that engines are to send, or None for no routes.

    Without replay, a model whose routing fits no layout trains as a dense one does.
    """
    try:
        return moe_layout(model) if config.with_routes else None
    except ModelError:
        if config.trainer.replay_routes:
            raise
        return None
