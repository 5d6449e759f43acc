"""Config of the trainer and its checkpoints."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from schemas.config.section import CodeName, PerCluster, Section

_Beta = Annotated[float, Field(ge=0, lt=1)]


LOSSES = ("grpo", "truncated_is", "masked_is", "gspo", "cispo", "dppo")


class LossConfig(Section):
    type: CodeName = "grpo"
    """`grpo`, `truncated_is`, `masked_is`, `gspo`, `cispo`, `dppo`, or your own `loss(tokens, config)`."""
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    """The ratio to the sampler's probability, or with several updates to the step's first, is clipped at 1 minus this. Unset: 0.2 for `grpo`, 3e-4 for `gspo`, and 1 for `cispo`."""
    clip_high: PositiveFloat | None = None
    """And at 1 plus this. Unset: 0.2 for `grpo`, 4e-4 for `gspo`, and 2 for `cispo`."""
    max_ratio: Annotated[float, Field(gt=1)] | None = None
    """Where `truncated_is` and `dppo` cut the ratio off. Beyond it `grpo`, `gspo` and `masked_is` give no gradient, nor does the last below its inverse. Unset: 20 for `dppo`, else 3."""
    max_divergence: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For `dppo`: a token's probability is not pushed further once it is this far from the sampler's, or with several updates from the step's first."""
    aggregation: Literal["token_mean", "sample_mean", "constant"] = "token_mean"
    """How an update adds up its tokens' losses: their mean; the mean of each sample's mean; or their sum over `sampling.max_tokens` for each rollout."""
    args: dict[str, Any] = Field(default_factory=dict)
    """For your own loss."""
    entropy_bonus: NonNegativeFloat = 0
    """The policy's mean entropy at sampled tokens, in nats, is multiplied by this and taken off the loss."""
    distill_coef: NonNegativeFloat = 0
    """The KL divergence from the policy to the teacher is multiplied by this and added to the loss."""
    kl_coef: NonNegativeFloat = 0
    """The same for the reference, which is the model that the run began with."""
    kl_estimator: Literal["unbiased", "k3"] = "unbiased"
    """For `kl_coef`: `unbiased` has the gradient of that divergence, and `k3` is the GRPO paper's term."""
    score_reference: bool = False
    """Score tokens under the reference even if `kl_coef` is 0, for `ref_kl` or your own loss."""

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0 or self.score_reference

    @model_validator(mode="after")
    def _samples_are_weighted_once(self) -> Self:
        if self.type == "gspo" and self.aggregation != "token_mean":
            raise ValueError("gspo already gives every sample the same weight; leave aggregation unset")
        return self


class LoraConfig(Section):
    rank: Annotated[int, Field(gt=0, le=65536)] = 16
    """Of each adapter. With this section only the adapters train."""
    alpha: PositiveInt = 32
    """An adapter's product is scaled by `alpha / rank`."""
    targets: tuple[str, ...] = Field(default=("*.self_attn.*",), min_length=1)
    """Shell-style patterns of the linear layers to adapt, other than the output head. A pattern that ends in `experts`, such as `*.experts`, names fused experts."""
    serve: Literal["auto", "adapter", "merged"] = "auto"
    """What engines get after each step: the `adapter`, or weights with it `merged` in. `auto` is the adapter [wherever it is known to work](lora.md#what-the-engines-serve)."""

    @property
    def expert_targets(self) -> tuple[str, ...]:
        return tuple(pattern for pattern in self.targets if pattern.endswith("experts"))

    @property
    def linear_targets(self) -> tuple[str, ...]:
        return tuple(pattern for pattern in self.targets if pattern not in self.expert_targets)


class TrainerConfig(Section):
    ranks: PerCluster = 1
    """Trainer processes, over all nodes. Several shard the model with FSDP2."""
    replicas: PerCluster = 1
    """Copies of the model, each sharded over `ranks / replicas` consecutive ranks. With one on each node, only gradients cross the network, once an update."""
    expert_parallel: PerCluster = 1
    """Ranks that share out each layer's experts, and send tokens to them. It must divide `ranks / replicas` and the experts."""
    context_parallel: PerCluster = 1
    """Consecutive ranks that share out the tokens of each micro-batch, for samples too long for one GPU. It must divide `ranks` and the attention heads."""
    loop: CodeName | None = None
    """Your own `train(config, session)`, in the place of rollbus's."""
    replay_routes: bool = True
    """Run each token through the experts that the engine used."""
    share_prefixes: bool = True
    """Compute a prefix that several samples have in common, such as a group's prompt, only once."""
    skip_zero_advantages: bool = True
    """Do not run samples that cannot change the gradient: those with no advantage, if the loss has no other term."""
    max_mismatch_kl: PositiveFloat | None = None
    """Stop the run when a step without lag has a higher `mismatch_kl`. Unset: 0.25, or 0.05 if `model.dtype` is `float32`."""
    max_route_disagreement: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same for `route_disagreement`. Unset: 0.9, or 0.5 if `model.dtype` is `float32`. At 1 it never stops the run."""
    max_skipped_updates: PositiveInt = 5
    """Stop the run when this many updates in a row are skipped because their gradient is not finite."""
    train_only: tuple[str, ...] = ()
    """Shell-style patterns of the parameter names to train, such as `*.self_attn.*`. Empty, every parameter is trained."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass instead of keeping its activations."""
    recompute_attention: bool = False
    """Under `activation_checkpointing`, compute attention by segments again too, instead of keeping its output in each layer."""
    offload_optimizer: bool = False
    """Keep the master weights and AdamW's moments in host memory, which frees 12 bytes of GPU memory for each trained bfloat16 parameter."""
    attention: str | None = None
    """Unset: attention by segments, if the model can take it. Or transformers' `attn_implementation`, such as `sdpa`, `eager` or `flash_attention_2`, which shares no prefixes."""
    experts: str | None = None
    """transformers' `experts_implementation`, such as `grouped_mm`, `batched_mm` or `eager`. Unset, its default."""
    compile: bool = False
    """Put each decoder layer through `torch.compile`."""
    lora: LoraConfig | None = None
    loss: LossConfig = Field(default_factory=LossConfig)
    updates_per_step: PositiveInt = 1
    """Optimiser updates in a step, each on a random share of its groups. Engines get the weights after the last."""
    lr: PositiveFloat = 1e-6
    """AdamW's learning rate, at its peak."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """AdamW's decay rates for the gradient's mean and its square."""
    eps: PositiveFloat = 1e-8
    """What AdamW adds to its denominator."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay. Biases and norms have none."""
    max_grad_norm: PositiveFloat = 1
    """A gradient with a larger norm is scaled down to this one."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises in a line to `lr`."""
    lr_decay: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls between the warm-up and `max_steps`."""
    min_lr_fraction: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of `lr` that the decay heads for."""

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
    """Steps between checkpoints. The last step always has one."""
    keep: PositiveInt = 2
    """Complete checkpoints to keep."""
    keep_every: PositiveInt | None = None
    """Also keep, for good, the first checkpoint at or after each multiple of this many steps, so that a [fork](forking.md) far back trains few steps again."""
    background: bool = True
    """Write checkpoints while training goes on, from a copy in host memory: 12 bytes for each trained parameter, shared among the ranks."""
