"""A model's layers and weights as plain sizes. `families.py` reads them from a config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

DTYPE_BYTES = {"float32": 4, "bfloat16": 2}


@dataclass(frozen=True)
class Weight:
    name: str
    """As transformers names it, so that `trainer.train_only` and `trainer.lora.targets` can be matched."""
    kind: Literal["table", "linear", "experts", "other"]
    """`table` is the embedding or the output head, and `other` a norm, a bias or a router."""
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    normed: int = 0
    """Values of each token that pass through a norm inside the block."""
    latent_dim: int = 0
    """Under multi-head latent attention, the values that are cached for each token. Otherwise 0."""
    window: int | None = None


@dataclass(frozen=True)
class Recurrence:
    """A layer that keeps a state of fixed size for each sequence, in the place of keys and values."""

    heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True)
class Layer:
    weights: tuple[Weight, ...]
    mixer: Attention | Recurrence
    mlp_width: int
    """Of the MLP that every token passes through: a dense layer's, or the shared experts'. It may be 0."""
    expert_width: int
    """Of each routed expert. 0 in a dense layer."""


@dataclass(frozen=True)
class ModelShape:
    family: str
    is_exact: bool
    """Whether the family is one whose weights are tested to be counted exactly."""
    hidden: int
    vocab: int
    positions: int | None
    experts: int
    top_k: int
    layers: tuple[Layer, ...]
    embedding: Weight
    final_norm: Weight
    head: Weight
    """Equal to `embedding` if they are tied."""
    quantisation: str | None = None
    """The method that the checkpoint is quantised with."""

    def weights(self) -> Iterator[Weight]:
        """Yield each weight once."""
        yield from dict.fromkeys([self.embedding, self.final_norm, self.head])
        for layer in self.layers:
            yield from layer.weights

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights())

    @property
    def active_parameters(self) -> int:
        """The parameters that one token is multiplied by."""
        return self.head.size + sum(self.active_size(weight) for layer in self.layers for weight in layer.weights)

    def active_size(self, weight: Weight) -> int:
        return weight.size * self.top_k // self.experts if weight.kind == "experts" else weight.size

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]
