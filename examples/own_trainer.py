"""A plain PyTorch loop in the place of rollbus's: `rollbus demo --set trainer.loop=examples/own_trainer.py:train`."""

from contextlib import nullcontext

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rollbus.trainer import Exporter, RunConfig, TrainerSession, moe_layout, replay_routes, sampled_logprobs


def train(config: RunConfig, session: TrainerSession) -> None:
    torch.manual_seed(config.seed)
    source, dtype = config.model.source, config.model.dtype
    if config.model.random_init:  # The demo's model has no weights.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(source), dtype=dtype).eval()
    else:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, use_kernels=False).eval()
    exporter = Exporter(model, config.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.trainer.lr, weight_decay=0)
    parts = {"model": model, "optimizer": optimizer}
    if session.checkpoint_path:
        for name, state in torch.load(session.checkpoint_path / "state.pt").items():
            parts[name].load_state_dict(state)
    layout = moe_layout(model) if config.with_routes else None
    session.announce_model(layout, vocab_size=model.config.get_text_config().vocab_size, max_positions=None)
    session.publish_weights(session.start_step, exporter.save)

    def checkpoint_if_due(step: int) -> None:
        if session.checkpoint_due(step):
            states = {name: part.state_dict() for name, part in parts.items()}
            session.save_checkpoint(step, lambda path: torch.save(states, path / "state.pt"))

    for step in session.steps(checkpoint_if_due):
        total, settings = 0.0, session.step_config.trainer  # With any changes that `rollbus set` has made.
        optimizer.param_groups[0]["lr"] = settings.lr
        for batch in step.micro_batches:
            session.note_progress()
            with replay_routes(model, batch.routes[None]) if layout else nullcontext():
                # With a cache, transformers would let packed samples attend to each other.
                logits = model(batch.tokens[None], position_ids=batch.position_ids[None], use_cache=False).logits[0]
            sampled = batch.loss_mask.nonzero()[:, 0]
            policy = torch.distributions.Categorical(logits=logits[sampled - 1].float() / config.sampling.temperature)
            ratio = (sampled_logprobs(logits, batch, config.sampling) - batch.logprobs[sampled]).exp().clamp(max=3)
            bonus = settings.loss.entropy_bonus * policy.entropy()
            loss = -(ratio * batch.advantages[sampled] + bonus).sum() / step.loss_tokens
            loss.backward()
            total += loss.item()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        session.report(step, {"loss": total, "grad_norm": grad_norm.item()})
        session.publish_weights(step.number, exporter.save)
        checkpoint_if_due(step.number)
    checkpoint_if_due(session.trained_step)  # A run can end before `max_steps`.
