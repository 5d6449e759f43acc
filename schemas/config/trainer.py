"""Config of the trainer and its checkpoints."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from schemas.config.section import CodeName, PerCluster, Section

_Beta = Annotated[float, Field(ge=0, lt=1)]


LOSSES = ("grpo", "truncated_is", "masked_is", "gspo", "cispo", "dppo")


class LossConfig(Section):
    """The `[trainer.loss]` section of the config. Your own `loss(tokens, config)` gets it as `config`."""

    type: CodeName = "grpo"
    """The policy loss: `grpo`, `truncated_is`, `masked_is`, `gspo`, `cispo`, `dppo`, or your own `loss(tokens, config)`."""
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    """The lower clip bound of `r` is `1 - clip_low`. Unset: 0.2 for `grpo`, 3e-4 for `gspo`, and 1 (no lower bound) for `cispo`."""
    clip_high: PositiveFloat | None = None
    """The upper clip bound of `r` is `1 + clip_high`. Unset: 0.2 for `grpo`, 4e-4 for `gspo`, and 2 for `cispo`."""
    max_ratio: Annotated[float, Field(gt=1)] | None = None
    """A cap on `r`. `truncated_is` and `dppo` weight the gradient by `min(r, max_ratio)`. `grpo` and `gspo` give no gradient where `r > max_ratio`. `masked_is` gives a gradient only where `1 / max_ratio <= r <= max_ratio`. Unset: 20 for `dppo`, and 3 for the other losses."""
    max_divergence: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For `dppo`: a token gets no gradient once `sign(A) * (p - p_old) > max_divergence`."""
    aggregation: Literal["token_mean", "sample_mean", "constant"] = "token_mean"
    """How the tokens' losses become an update's loss. `token_mean` is `sum / sampled tokens`. `sample_mean` is `sum of each sample's mean / rollouts`. `constant` is `sum / (rollouts * sampling.max_tokens)`, as in Dr. GRPO."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Free settings for your own loss, which reads them as `config.args`."""
    entropy_bonus: NonNegativeFloat = 0
    """Subtracts `entropy_bonus * entropy` from the loss, where `entropy` is the policy's mean entropy over the sampled positions, in nats."""
    distill_coef: NonNegativeFloat = 0
    """Adds `distill_coef * KL(policy ‖ teacher)` to the loss. It needs a `[teacher]` section."""
    kl_coef: NonNegativeFloat = 0
    """Adds a KL penalty, weighted by `kl_coef`, towards the reference model, which is the model that the run began with."""
    kl_estimator: Literal["unbiased", "k3"] = "unbiased"
    """The form of the KL penalty. `unbiased` has the gradient of `KL(policy ‖ reference)`. `k3` is the GRPO paper's `exp(d) - d - 1`, where `d` is the reference's logprob minus the policy's."""
    score_reference: bool = False
    """Compute the reference model's logprobs even if `kl_coef` is 0, for the metric `ref_kl` or for your own loss."""

    @property
    def needs_reference(self) -> bool:
        """Whether the trainer has to compute the reference model's logprobs."""
        return self.kl_coef > 0 or self.score_reference

    @model_validator(mode="after")
    def _samples_are_weighted_once(self) -> Self:
        if self.type == "gspo" and self.aggregation != "token_mean":
            raise ValueError("gspo already gives every sample the same weight; leave aggregation unset")
        return self


class LoraConfig(Section):
    rank: Annotated[int, Field(gt=0, le=65536)] = 16
    """The rank of each adapter's two matrices."""
    alpha: PositiveInt = 32
    """Each adapter adds `alpha / rank * B @ A` to its layer's weight."""
    targets: tuple[str, ...] = Field(default=("*.self_attn.*",), min_length=1)
    """Shell-style patterns for the names of the linear layers to adapt. The output head is never adapted. A pattern that ends in `experts`, such as `*.experts`, adapts an MoE layer's fused expert weights."""
    serve: Literal["auto", "adapter", "merged"] = "auto"
    """What the engines load after each step. `adapter` sends only the adapter, and `merged` sends the whole model with the adapter merged in. `auto` chooses `adapter` [wherever that is known to work](lora.md#what-the-engines-serve)."""

    @property
    def expert_targets(self) -> tuple[str, ...]:
        return tuple(pattern for pattern in self.targets if pattern.endswith("experts"))

    @property
    def linear_targets(self) -> tuple[str, ...]:
        return tuple(pattern for pattern in self.targets if pattern not in self.expert_targets)


class TrainerConfig(Section):
    ranks: PerCluster = 1
    """The number of trainer processes over all nodes, one for each GPU. Several ranks shard the model with FSDP2."""
    replicas: PerCluster = 1
    """Hybrid sharding: the number of copies of the model, each sharded over `ranks / replicas` consecutive ranks. With one copy on each node, FSDP's all-gathers stay within a node, and only gradients cross the network, once for each update."""
    expert_parallel: PerCluster = 1
    """Expert parallelism: the number of ranks among which each MoE layer's experts are divided. It must divide `ranks / replicas` and the number of experts."""
    context_parallel: PerCluster = 1
    """Context parallelism, for samples too long for one GPU: the number of consecutive ranks among which each micro-batch's tokens are divided. It must divide `ranks` and the number of attention heads."""
    loop: CodeName | None = None
    """[Your own training loop](training.md#a-trainer-of-your-own), a function `train(config, session)`, to run in place of the built-in loop."""
    replay_routes: bool = True
    """[Routing replay](routed-experts.md), for MoE models: send each token through the experts that the engine chose for it, and not those that the trainer's own gate would choose."""
    share_prefixes: bool = True
    """Compute a prefix that several samples have in common, such as a group's prompt, only once."""
    skip_zero_advantages: bool = True
    """Skip the forward and backward pass of samples whose advantage is 0. The gradient stays the same. Nothing is skipped if the loss is your own, or has an entropy, KL or distillation term."""
    max_mismatch_kl: PositiveFloat | None = None
    """Stop the run if `mismatch_kl`, the KL divergence between the engine and the trainer, exceeds this in a step of lag 0. Both had the same weights in such a step, so a high value shows a fault. Unset: 0.25, or 0.05 if `model.dtype` is `float32`."""
    max_route_disagreement: Annotated[float, Field(gt=0, le=1)] | None = None
    """Stop the run if `route_disagreement`, how often the trainer's gates would choose other experts than the engine did, exceeds this in a step of lag 0. 1 turns the check off. Unset: 0.9, or 0.5 if `model.dtype` is `float32`."""
    max_skipped_updates: PositiveInt = 5
    """Stop the run when this many updates in a row are skipped because their gradient is not finite."""
    train_only: tuple[str, ...] = ()
    """Shell-style patterns for the names of the parameters to train, such as `*.self_attn.*`. All other parameters are frozen. An empty list trains every parameter."""
    activation_checkpointing: bool = False
    """Save GPU memory by recomputing each layer's activations in the backward pass. Also known as gradient checkpointing."""
    recompute_attention: bool = False
    """With `activation_checkpointing` and rollbus's own attention: recompute attention too. Otherwise each layer keeps its attention output, which is faster and takes more memory."""
    offload_optimizer: bool = False
    """Keep the float32 master weights and AdamW's moments in host memory. That frees 12 bytes of GPU memory for each trained bfloat16 parameter."""
    attention: str | None = None
    """An `attn_implementation` of transformers, such as `sdpa`, `eager` or `flash_attention_2`. Setting it turns prefix sharing off. Unset: rollbus's own [attention for packed samples](attention.md), if the model supports it."""
    experts: str | None = None
    """An `experts_implementation` of transformers, such as `grouped_mm`, `batched_mm` or `eager`. Unset: transformers' default."""
    compile: bool = False
    """Compile each decoder layer with `torch.compile`."""
    lora: LoraConfig | None = None
    """With this section, even an empty one, the model is frozen and only low-rank adapters are trained. See [LoRA](lora.md)."""
    loss: LossConfig = Field(default_factory=LossConfig)
    """The loss. Below, `A` is a token's advantage, and `r = p / p_old` is its importance ratio. `p` is the token's probability under the weights in training. `p_old` is its probability under the engine that sampled it or, if `trainer.updates_per_step` is above 1, under the weights that the step began with. [Training](training.md#losses) defines each loss, and [Recipes](recipes.md) has the papers' settings."""
    updates_per_step: PositiveInt = 1
    """Optimiser updates in each step, like PPO's mini-batches. The step's groups are split at random among the updates, and the engines get new weights only after the last update."""
    lr: PositiveFloat = 1e-6
    """The peak learning rate."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's β1 and β2."""
    eps: PositiveFloat = 1e-8
    """AdamW's ε."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay. It is not applied to biases or normalisation weights."""
    max_grad_norm: PositiveFloat = 1
    """Clip the global gradient norm to this value."""
    warmup_steps: NonNegativeInt = 0
    """Steps of linear warm-up, during which the learning rate is `lr * step / warmup_steps`."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate's schedule between the end of the warm-up and `max_steps`."""
    min_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0
    """A `linear` or `cosine` schedule decays towards `min_lr_fraction * lr`."""

    @property
    def data_ranks(self) -> int:
        """The size of the data axis: how many shares a packer splits a step into."""
        return self.ranks // self.context_parallel

    @property
    def shards(self) -> int:
        """The ranks that hold one copy of the model between them."""
        return self.ranks // self.replicas

    def data_rank_of(self, process: int) -> int:
        """Which share of a step the trainer's process of this number trains on."""
        return process // self.context_parallel % self.data_ranks

    @model_validator(mode="after")
    def _settings_go_together(self) -> Self:
        for key in ("replicas", "expert_parallel", "context_parallel"):
            if self.ranks % getattr(self, key):
                raise ValueError(f"{key} = {getattr(self, key)} does not divide ranks = {self.ranks}")
        if self.shards % self.expert_parallel:
            raise ValueError(
                f"expert_parallel = {self.expert_parallel} does not divide the {self.shards} ranks of one replica "
                f"(ranks = {self.ranks} over replicas = {self.replicas})"
            )
        if self.lora and self.train_only:
            raise ValueError("with lora only the adapters train; name their layers in lora.targets, not train_only")
        return self


class CheckpointConfig(Section):
    every: PositiveInt = 50
    """Save a checkpoint after every this many steps. The last step is always saved."""
    keep: PositiveInt = 2
    """The number of latest complete checkpoints to keep. Older checkpoints are deleted."""
    keep_every: PositiveInt | None = None
    """Never delete the first checkpoint at or after each multiple of this many steps. A [fork](forking.md) from an early step then has fewer steps to train again."""
    background: bool = True
    """Write checkpoints while training goes on, from a copy in host memory. The copy takes 12 bytes for each trained parameter, divided among the ranks."""
