"""Config of the trainer and its checkpoints."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from schemas.config.section import Section

_Beta = Annotated[float, Field(ge=0, lt=1)]


class LossConfig(Section):
    clip_low: Annotated[float, Field(gt=0, le=1)] = 0.2
    """A token with a negative advantage gives no gradient once its probability is this share below the sampler's."""
    clip_high: PositiveFloat = 0.2
    """A token with a positive advantage gives no gradient once its probability is this share above the sampler's."""
    max_ratio: Annotated[float, Field(gt=1)] = 3
    """No token gives a gradient once its probability is this many times the sampler's, whatever its advantage."""
    entropy_bonus: NonNegativeFloat = 0
    """The policy's mean entropy at sampled tokens, in nats, is multiplied by this and taken off the loss."""


class TrainerConfig(Section):
    ranks: PositiveInt = 1
    """Trainer processes, over all nodes."""
    replay_routes: bool = True
    """Run each token through the experts that the engine used."""
    train_only: tuple[str, ...] = ()
    """Shell-style patterns of the parameter names to train, such as `*.self_attn.*`. Empty, every parameter is trained."""
    activation_checkpointing: bool = False
    """Compute each layer again in the backward pass instead of keeping its activations."""
    loss: LossConfig = Field(default_factory=LossConfig)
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


class CheckpointConfig(Section):
    every: PositiveInt = 50
    """Steps between checkpoints. The last step always has one."""
    keep: PositiveInt = 2
    """Complete checkpoints to keep."""
