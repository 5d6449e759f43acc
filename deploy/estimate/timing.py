"""A rough time for one step, from counts of FLOPs and bytes. None of its rates has been measured on a GPU."""

import math
from dataclasses import dataclass

from deploy.estimate.disk import CHECKPOINT_BYTES, WeightUpdate
from deploy.estimate.engine_memory import EngineMemory, sequence_bytes
from deploy.estimate.rows import PADDED_FAMILIES, Rows, attention_kernel, fullest_rows, keeps_attention
from deploy.estimate.shape import DTYPE_BYTES, ModelShape
from deploy.estimate.trained import Trained
from schemas.config.run import RunConfig
from schemas.gpus import Gpu

FLOPS_FRACTION = 0.25
"""The share of a GPU's nominal FLOP/s that a pass reaches, with the work between its matrix products."""
BANDWIDTH_FRACTION = 0.6
"""The share of a GPU's memory bandwidth that decoding reaches."""
_DECODE_LAYER_S = 1e-4
"""What a layer costs in a decode step even for one sequence: launching its kernels, and its collectives."""
_PINNED_GB_PER_S = 20
"""Between a GPU and pinned host memory, while the node's other GPUs copy too."""
_PAGEABLE_GB_PER_S = 5
"""Between a GPU and other host memory, such as the page cache from which an engine takes its weights."""
_FLOAT32_SLOWDOWN = 15


@dataclass(frozen=True)
class Assumptions:
    gpu: Gpu
    prompt_tokens: int
    reply_tokens: int
    """The mean number of tokens that a rollout samples."""
    disk_gb_per_s: float
    """Of the shared file system, for all nodes together."""
    network_gb_per_s: float
    """Of one node, one way."""

    @property
    def rollout_tokens(self) -> int:
        return self.prompt_tokens + self.reply_tokens

    def rows(self, config: RunConfig, shape: ModelShape) -> Rows:
        return fullest_rows(config, shape, prompt_tokens=self.prompt_tokens, reply_tokens=self.reply_tokens)


@dataclass(frozen=True)
class StepTime:
    """Seconds in each step, by who spends them and on what."""

    trainer: dict[str, float]
    engines: dict[str, float]
    teacher: dict[str, float]
    storage: dict[str, float]
    """What the file system does while the GPUs work."""
    max_policy_lag: int

    @property
    def overlaps(self) -> bool:
        return self.max_policy_lag > 0

    @property
    def step_s(self) -> float:
        """The slowest side's time, or longer if the lag leaves too few steps in flight to keep that side busy."""
        sides = [sum(side.values()) for side in self._sides]
        return max(*sides, sum(sides) / (self.max_policy_lag + 1))

    @property
    def bottleneck(self) -> str:
        """The longest of the parts that the step waits for."""
        parts = max(self._sides, key=lambda side: sum(side.values()))
        if sum(parts.values()) < self.step_s:
            parts = self.trainer | self.engines | self.teacher | self.storage
        return max(parts, key=parts.__getitem__)

    @property
    def _sides(self) -> list[dict[str, float]]:
        return [self.trainer, self.engines, self.teacher, self.storage]


@dataclass(frozen=True)
class Timer:
    config: RunConfig
    shape: ModelShape
    assumptions: Assumptions

    def trainer_parts(self, trained: Trained, update: WeightUpdate) -> dict[str, float]:
        config, trainer = self.config, self.config.trainer
        updates, own_tokens = trainer.updates_per_step, self._computed_tokens / trainer.ranks
        micro_batches = updates * math.ceil(own_tokens / updates / config.packer.max_tokens)
        # The planner gives padded rows of like lengths a micro-batch of their own.
        row_tokens = self._sample_tokens if self.shape.family in PADDED_FAMILIES else own_tokens / micro_batches
        compute = own_tokens * self.training_flops(trained, row_tokens) / self._flops
        communication = micro_batches * self._sharding_s(trained) + updates * self._replicas_s(trained)
        communication += own_tokens * (self._dispatch_s() + self._context_s())
        parts = {"training" if compute >= communication else "the trainer's collectives": max(compute, communication)}
        pinned = _PINNED_GB_PER_S * 1e9
        if trainer.offload_optimizer:
            state = (trained.sharded_parameters / trainer.shards + trained.adapter_parameters) * CHECKPOINT_BYTES
            parts["moving the optimiser's state"] = updates * 2 * state / pinned
        # Every rank gathers every tensor, and copies its own files' share to the host.
        exported = update.exported_bytes
        gathering = exported * (1 - 1 / trainer.shards) / self._link(trainer.shards, rings=1)
        parts["exporting weights"] = gathering + exported / trainer.ranks / pinned
        checkpoint_rate = trainer.shards * _PAGEABLE_GB_PER_S * 1e9 if config.checkpoint.background else self._disk
        return parts | {"checkpoints": self._checkpoint_bytes_a_step(trained) / checkpoint_rate}

    def storage_parts(self, trained: Trained, update: WeightUpdate) -> dict[str, float]:
        parts = {
            "writing weights": update.written_bytes / self._disk,
            "reading weights": update.read_bytes / self._disk,
        }
        if self.config.checkpoint.background:
            parts["writing checkpoints"] = self._checkpoint_bytes_a_step(trained) / self._disk
        return parts

    def _checkpoint_bytes_a_step(self, trained: Trained) -> float:
        return trained.parameters * CHECKPOINT_BYTES / min(self.config.checkpoint.every, self.config.max_steps)

    def training_flops(self, trained: Trained, row_tokens: float) -> float:
        """Count a token's FLOPs in the trainer. With a mask, it attends to all the `row_tokens` of its row."""
        shape = self.shape
        masked = attention_kernel(shape, self.config.trainer) in ("sdpa", "eager")
        attention = self._attention_flops(row_tokens, windows=False) if masked else self._trained_attention_flops
        changing = sum(
            shape.active_size(each) for each in trained.weights if each.kind != "table" or each == shape.head
        )
        # Backward costs one forward pass for the inputs' gradients, and one more for each trained weight's.
        head_again = 0 if self.config.trainer.activation_checkpointing else shape.head.size  # It is always recomputed.
        return (
            (2 + self._extra_passes) * 2 * shape.active_parameters
            + 2 * (changing + head_again)
            + (3.5 + self._extra_passes - keeps_attention(shape, self.config.trainer)) * attention
        )

    def engine_parts(self, engines: list[EngineMemory], update: WeightUpdate) -> dict[str, float]:
        """`engines` are the prefill engines and then the decode engines, or else the only kind."""
        config, assumptions = self.config, self.assumptions
        prefill_s = self.scoring_s(engines[0], config.packer.groups_per_step * assumptions.prompt_tokens)
        decode_s = self._decode_s(engines[-1])
        # A node reads new weights before its engines pause, and each GPU then takes its part of them.
        paused_bytes = update.applied_bytes / (self.shape.parameters * self._width) * engines[-1].weights_bytes
        return {
            "sampling": max(prefill_s, decode_s) if len(engines) > 1 else prefill_s + decode_s,
            "loading weights": paused_bytes / (_PAGEABLE_GB_PER_S * 1e9),
        }

    def scoring_s(self, engines: EngineMemory, tokens: int) -> float:
        """The time that `engines` take over one forward pass of `tokens`."""
        flops = tokens * (2 * self.shape.active_parameters + self._own_attention_flops)
        return flops / (self._flops * engines.count * engines.gpus_each)

    def _decode_s(self, engines: EngineMemory) -> float:
        config, assumptions, shape = self.config, self.assumptions, self.shape
        steps_ahead = config.packer.max_policy_lag + 1
        groups = min(
            config.packer.groups_per_step * steps_ahead,
            config.rollouts.processes * config.rollouts.max_groups_in_flight,
        )
        role = config.inference.deployment.slots[-1].role
        cached = sequence_bytes(config, shape, role, assumptions.prompt_tokens + assumptions.reply_tokens // 2)
        in_flight = groups * config.rollouts.group_size / engines.count
        batch = max(min(in_flight, config.inference.max_num_seqs, engines.kv_cache_bytes / cached), 1)

        def decode_step_s(batch: float) -> float:
            """A step reads each sequence's cache, and the weights but for the experts that no token chose."""
            unchosen = (
                (1 - shape.top_k / shape.experts) ** (batch * config.inference.parallel.data) if shape.experts else 0
            )
            read = engines.weights_bytes - unchosen * engines.expert_weights_bytes + batch * cached
            reading = read / (assumptions.gpu.memory_gb_per_s * 1e9 * BANDWIDTH_FRACTION)
            computing = batch * 2 * shape.active_parameters / (self._flops * engines.gpus_each)
            return float(max(reading, computing) + len(shape.layers) * _DECODE_LAYER_S)

        together = self._rollouts * assumptions.reply_tokens / (engines.count * batch) * decode_step_s(batch)
        # However idle the engines are, a step cannot end before its longest reply.
        return max(together, config.sampling.max_tokens * decode_step_s(1) / steps_ahead)

    def _sharding_s(self, trained: Trained) -> float:
        """What FSDP's collectives take in a micro-batch: it gathers the weights for each pass, and reduces gradients."""
        trainer = self.config.trainer
        gathers = 2 + self._extra_passes - trainer.activation_checkpointing
        seconds = 0.0
        for weight in self.shape.weights():
            spread = trainer.expert_parallel if weight.kind == "experts" else 1
            peers = trainer.shards // spread
            moved = weight.size / spread * (gathers * self._width + (4 if weight in trained.weights else 0))
            seconds += moved * (peers - 1) / peers / self._link(trainer.shards, rings=spread)
        return seconds

    def _replicas_s(self, trained: Trained) -> float:
        """What it takes to add up the replicas' gradients, in float32. Every rank of a node does so at once."""
        trainer = self.config.trainer
        moved = 2 * 4 * trained.sharded_parameters / trainer.shards * (1 - 1 / trainer.replicas)
        return moved / self._link(trainer.ranks, rings=trainer.shards)

    def _context_s(self) -> float:
        """What exchanging one token's queries, keys, values and output takes, over all layers and passes."""
        ranks = self.config.trainer.context_parallel
        values = sum(
            (each.heads + math.lcm(each.kv_heads, ranks)) * (each.key_dim + each.value_dim)
            for each in self.shape.attentions
        )
        return (2 + self._extra_passes) * values * self._width * (1 - 1 / ranks) / self._link(ranks, rings=ranks)

    def _dispatch_s(self) -> float:
        """What sending one token to its experts and back takes, over all layers and passes."""
        shape, spread = self.shape, self.config.trainer.expert_parallel
        layers = sum(layer.expert_width > 0 for layer in shape.layers)
        moved = (2 + self._extra_passes) * 2 * layers * shape.top_k * shape.hidden * self._width
        return moved * (spread - 1) / spread / self._link(spread, rings=spread)

    def _link(self, ranks: int, *, rings: int) -> float:
        """Bytes a second among consecutive `ranks`. If they span nodes, this many `rings` share each node's network."""
        link, on_node = self.assumptions.gpu.link_gb_per_s, self.config.slurm.gpus_per_node or ranks
        return 1e9 * (link if ranks <= on_node else min(link, self.assumptions.network_gb_per_s / min(rings, on_node)))

    def _attention_flops(self, keys: float, *, windows: bool) -> float:
        return sum(
            2
            * each.heads
            * (each.key_dim + each.value_dim)
            * (min(keys, each.window) if windows and each.window else keys)
            for each in self.shape.attentions
        )

    @property
    def _own_attention_flops(self) -> float:
        """Of a token that attends only to what comes before it in its rollout."""
        return self._attention_flops(self.assumptions.rollout_tokens / 2, windows=True)

    @property
    def _trained_attention_flops(self) -> float:
        """Of the mean token that the trainer computes. With a shared prompt, more of those are late in their rollout."""
        prompt, whole = self.assumptions.prompt_tokens, self.assumptions.rollout_tokens
        expansion = self.assumptions.rows(self.config, self.shape).expansion
        # The share of computed tokens that are a prompt's.
        in_prompt = max(1 - (whole - prompt) * expansion / whole, 0)
        return self._attention_flops(in_prompt * prompt / 2 + (1 - in_prompt) * (prompt + whole) / 2, windows=True)

    @property
    def _extra_passes(self) -> float:
        """Forward passes besides the gradient's: its recomputation, the reference's, and those with a step's first weights."""
        trainer = self.config.trainer
        return trainer.activation_checkpointing + trainer.loss.needs_reference + 1 - 1 / trainer.updates_per_step

    @property
    def _width(self) -> int:
        return DTYPE_BYTES[self.config.model.dtype]

    @property
    def _flops(self) -> float:
        slowdown = _FLOAT32_SLOWDOWN if self.config.model.dtype == "float32" else 1
        return self.assumptions.gpu.tflops * 1e12 * FLOPS_FRACTION / slowdown

    @property
    def _rollouts(self) -> int:
        return self.config.packer.groups_per_step * self.config.rollouts.group_size

    @property
    def _disk(self) -> float:
        return self.assumptions.disk_gb_per_s * 1e9

    @property
    def _sample_tokens(self) -> int:
        return min(self.assumptions.rollout_tokens, self.config.max_sample_tokens)

    @property
    def _computed_tokens(self) -> float:
        """Of a step in which no sample is skipped."""
        return self._rollouts * self._sample_tokens / self.assumptions.rows(self.config, self.shape).expansion
