"""One optimiser step: score each micro-batch, add up the gradient, update the weights."""

import logging
import math
from collections import defaultdict

from torch import Tensor
from transformers import PreTrainedModel

from consumers.trainer.batches import MicroBatch, Step
from consumers.trainer.logprobs import score_tokens
from consumers.trainer.losses import ScoredTokens, grpo_loss, mismatch_kl
from consumers.trainer.optimizer import Optimizer
from consumers.trainer.packed import Packing, prove_model
from consumers.trainer.schedule import learning_rate
from schemas.config.run import RunConfig

log = logging.getLogger("rollbus.trainer")

_CHEAP_PADDING = 1 / 8


class Learner:
    def __init__(self, model: PreTrainedModel, config: RunConfig) -> None:
        """Raises `ModelError` for a model on which packing or routing replay would not be exact."""
        self._model = model
        self._config = config
        self._packing = prove_model(model, replay=config.trainer.replay_routes)
        self.optimizer = Optimizer(model, config.trainer)

    def train_on(self, step: Step) -> dict[str, float]:
        """Make the step's one update, and return its metrics."""
        means = self.accumulate_gradient(step)
        lr = learning_rate(step.number, self._config.trainer, self._config.max_steps)
        grad_norm = self.optimizer.step(lr)
        skipped = not math.isfinite(grad_norm)
        if skipped:
            log.warning("step %d: the gradient's norm is %s, so the weights stay as they were", step.number, grad_norm)
        return {**means, "grad_norm": grad_norm, "lr": lr, "update_skipped": int(skipped)}

    def accumulate_gradient(self, step: Step) -> dict[str, float]:
        """Leave the gradient of the step's mean loss with the optimiser, and return the step's means."""
        loss_tokens = max(step.loss_tokens, 1)
        sums: defaultdict[str, Tensor | float] = defaultdict(float)
        for batch in step.micro_batches:
            for name, value in self._forward_backward(batch.to(self._model.device), loss_tokens).items():
                sums[name] += value
            self.optimizer.collect_gradients()
        means = {name: float(sums[name]) / loss_tokens for name in ("loss", "entropy", "mismatch_kl")}
        return means | {"route_disagreement": float(sums["disagreeing_rows"]) / max(float(sums["routed_rows"]), 1)}

    def _forward_backward(self, batch: MicroBatch, loss_tokens: int) -> dict[str, Tensor | float]:
        """Returns sums, which add up over micro-batches and ranks. A filler takes the same path, and adds zeros."""
        trainer = self._config.trainer
        forward = self._packing_for(batch).forward(
            self._model, batch.tokens, batch.lengths, batch.routes, replay=trainer.replay_routes
        )
        with forward as out:
            tokens, entropy = self._score(out.flatten(out.output.logits), batch)
            loss = grpo_loss(tokens, trainer.loss).sum() - trainer.loss.entropy_bonus * entropy.sum()
            # Inside the block, because a checkpointed layer reads its routes again.
            (loss / loss_tokens).backward()
            sums: dict[str, Tensor | float] = {
                "loss": loss.detach(),
                "entropy": entropy.detach().sum(),
                "mismatch_kl": mismatch_kl(tokens).sum(),
            }
            if out.disagrees is not None:
                real = out.disagrees[batch.routed]
                sums |= {"disagreeing_rows": real.sum(), "routed_rows": real.numel()}
        return sums

    def _packing_for(self, batch: MicroBatch) -> Packing:
        """Masked attention costs the square of a row's length, so samples of nearly one length get a row each."""
        padded = len(batch.lengths) * max(batch.lengths)
        return Packing.ROW_PER_SAMPLE if padded <= (1 + _CHEAP_PADDING) * len(batch.tokens) else self._packing

    def _score(self, logits: Tensor, batch: MicroBatch) -> tuple[ScoredTokens, Tensor]:
        """The sampled tokens, each predicted from the position before it, and the policy's entropy at each."""
        sampled = batch.loss_mask.nonzero().squeeze(-1)
        logprobs, entropy = score_tokens(
            logits[sampled - 1],
            batch.tokens[sampled],
            temperature=self._config.sampling.temperature,
            entropy_grad=self._config.trainer.loss.entropy_bonus > 0,
        )
        return ScoredTokens(logprobs, batch.logprobs[sampled], batch.advantages[sampled]), entropy
