"""One step: for each of its updates, score the micro-batches, add up the gradient and change the weights."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor
from transformers import PreTrainedModel

from consumers.trainer.client.batches import MicroBatch, Step
from consumers.trainer.determinism import ordered_sums
from consumers.trainer.losses import ScoredTokens
from consumers.trainer.metrics import StepMetrics
from consumers.trainer.modeling.scorer import Scorer, TokenScores
from consumers.trainer.modeling.transfer import to_device
from consumers.trainer.objective import Objective
from consumers.trainer.parallel import ParallelDims, reshard
from consumers.trainer.state.optimizer import Optimizer
from consumers.trainer.state.reference import ReferenceWeights
from consumers.trainer.state.schedule import learning_rate
from consumers.trainer.usage import UsageMeter
from schemas.columns import TEACHER_LOGPROBS
from schemas.config.run import RunConfig
from schemas.config.trainer import TrainerConfig
from schemas.errors import ConfigError
from schemas.events import Batching
from schemas.model.hf_config import expert_count

log = logging.getLogger("rollbus.trainer")


@dataclass
class _Prepared:
    """A micro-batch, with what is computed for it before the step changes any weight."""

    batch: MicroBatch
    update: Step
    several_updates: bool
    reference_logprobs: Tensor | None = None
    first_logprobs: Tensor | None = None
    """None in the first update, whose own forward pass gives them."""

    @property
    def needs_raw_logprobs(self) -> bool:
        return self.reference_logprobs is not None or TEACHER_LOGPROBS.name in self.batch.columns

    def scored_tokens(self, scores: TokenScores) -> ScoredTokens:
        """Gather the loss's input. The sampled tokens are picked out on the host, so nothing waits for the device."""
        batch, device = self.batch, scores.logprobs.device
        columns = batch.sampled_columns()
        columns.update({name: to_device(rows, device) for name, rows in columns.items()})

        def sampled(values: Tensor) -> Tensor:
            return to_device(values[batch.loss_mask], device)

        return ScoredTokens(
            logprobs=scores.logprobs,
            sampler_logprobs=sampled(batch.logprobs),
            advantages=sampled(batch.advantages),
            samples=sampled(batch.sample_ids),
            mean_length=self.update.loss_tokens / max(self.update.rollouts, 1),
            columns=columns,
            token_ids=sampled(batch.tokens),
            first_logprobs=scores.logprobs.detach() if self.first_logprobs is None else self.first_logprobs,
            several_updates=self.several_updates,
            reference_logprobs=self.reference_logprobs,
            teacher_logprobs=columns.get(TEACHER_LOGPROBS.name),
            raw_logprobs=scores.raw_logprobs,
        )


class Learner:
    """Trains a model on the micro-batches of one step at a time."""

    def __init__(
        self,
        model: PreTrainedModel,
        config: TrainerConfig,
        dims: ParallelDims,
        *,
        temperature: float,
        max_steps: int,
        max_reply_tokens: int,
        truncated: bool = False,
        max_tokens: int | None = None,
        note_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """Check the model and build its optimiser. The model as it is now becomes the reference.

        `temperature` and `max_reply_tokens` are those that engines sample with. `truncated` says that they use top-p or
        top-k, so that a step without kept sets is an error. `max_tokens` is `packer.max_tokens`. `note_progress` is
        called before each pass over a micro-batch.
        Raises `ModelError` for a model on which packing or routing replay would not be exact.
        """
        self._model = model
        self._config = config
        self._dims = dims
        self._max_steps = max_steps
        self._note_progress = note_progress
        self._objective = Objective(config.loss, max_reply_tokens=max_reply_tokens)
        self._has_experts = expert_count(model.config.get_text_config().to_dict()) > 0
        self._scorer = Scorer(model, config, dims, temperature=temperature, truncated=truncated, max_tokens=max_tokens)
        self.reference = ReferenceWeights(model) if config.loss.needs_reference else None
        if self.reference:
            log.info("the reference takes %.3g GB of this process's host memory", self.reference.nbytes / 1e9)
        self.optimizer = Optimizer(model, config, dims)
        self.usage = UsageMeter(model, dims)

    @property
    def batching(self) -> Batching:
        """What packers must know to plan this learner's micro-batches."""
        config = self._config
        batching = Batching(
            layout="padded" if self._scorer.layout == "padded" else "packed",
            context_ranks=self._dims.context.size,
            skips_zero_advantages=config.skip_zero_advantages and self._objective.needs_an_advantage,
        )
        if self._scorer.layout == "segments" and config.share_prefixes:
            return replace(batching, layout="shared_routes" if config.replay_routes else "shared_tokens")
        return batching

    def follow(self, config: RunConfig) -> None:
        """Take the learning rate, its schedule's length and the loss's coefficients from `config` from now on."""
        loss = config.trainer.loss
        if loss.kl_coef and not self.reference:
            raise ConfigError(
                "`rollbus set` has raised trainer.loss.kl_coef, and this config keeps no reference; "
                "set trainer.loss.score_reference = true"
            )
        self._config, self._max_steps = config.trainer, config.max_steps
        self._objective.config = loss
        self._scorer.set_entropy_grad(loss.entropy_bonus > 0)

    def train_on(self, step: Step) -> dict[str, float]:
        """Make the step's updates, all at one learning rate, and return its metrics."""
        self.usage.begin_step()
        metrics = StepMetrics(self._dims, self._config.loss)
        lr = learning_rate(step.number, self._config, self._max_steps)
        norms = []
        for update in self._prepare(step.updates, metrics):
            self._accumulate(update, metrics)
            norms.append(self.optimizer.step(lr))
        skipped = [norm for norm in norms if not math.isfinite(norm)]
        for norm in skipped:
            log.warning("step %d: a gradient's norm is %s, so its update left the weights alone", step.number, norm)
        means = metrics.reduce(step.loss_tokens, has_experts=self._has_experts)
        return {**means, "grad_norm": sum(norms) / len(norms), "lr": lr, "update_skipped": len(skipped)}

    def _prepare(self, updates: list[Step], metrics: StepMetrics) -> list[list[_Prepared]]:
        """Run the passes that need other weights than an update will find: the reference's, and the step's first."""
        several = len(updates) > 1
        prepared = [[_Prepared(batch, update, several) for batch in update.micro_batches] for update in updates]
        everything = [each for update in prepared for each in update]
        if self._config.loss.distill_coef and any(
            TEACHER_LOGPROBS.name not in each.batch.columns for each in everything
        ):
            raise ConfigError(
                f"trainer.loss.distill_coef is set, and step {updates[0].number} has rollouts without a teacher's "
                "logprobs. They are recorded as a rollout is sampled, so the run needs its teacher from the start"
            )
        if self.reference:
            with self.reference.swapped_in():
                for each in everything:
                    self._note_progress()
                    with self._scorer.score(each.batch, raw=True, own_routes=True) as scores:
                        each.reference_logprobs = scores.raw_logprobs
        if several:
            for each in everything[len(prepared[0]) :]:
                self._note_progress()
                self._score_with_first_weights(each, metrics)
            reshard(self._model)
        return prepared

    @torch.no_grad()
    def _score_with_first_weights(self, prepared: _Prepared, metrics: StepMetrics) -> None:
        with self._scorer.score(prepared.batch, raw=prepared.needs_raw_logprobs) as scores:
            metrics.add_first_scores(prepared.batch, prepared.scored_tokens(scores), scores)
            prepared.first_logprobs = scores.logprobs

    def _accumulate(self, update: list[_Prepared], metrics: StepMetrics) -> None:
        for each in update:
            self._note_progress()
            self.optimizer.prepare_backward(last=each is update[-1])
            with ordered_sums(self._dims.device):
                self._forward_backward(each, metrics)
            self.optimizer.collect_gradients()

    def _forward_backward(self, prepared: _Prepared, metrics: StepMetrics) -> None:
        """Add one micro-batch's gradient and metrics. A filler micro-batch takes the same path, and adds zeros."""
        with self._scorer.score(prepared.batch, raw=prepared.needs_raw_logprobs) as scores:
            tokens = prepared.scored_tokens(scores)
            loss = self._objective.token_losses(tokens).sum() - self._config.loss.entropy_bonus * scores.entropy.sum()
            # Gradients are averaged over all ranks, and multiplying by their number makes that a sum. Every rank of a
            # context group has this same loss, so the backward pass of the scorer's gather supplies that axis's factor.
            (loss * self._dims.data.size / max(prepared.update.loss_tokens, 1)).backward()
            self.usage.add_pass(scores)
            metrics.add_loss(tokens, loss)
            if prepared.first_logprobs is None:
                metrics.add_first_scores(prepared.batch, tokens, scores)
