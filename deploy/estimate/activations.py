"""The activations of one decoder layer in training, following what transformers' code makes autograd keep."""

import math
from dataclasses import dataclass

from deploy.estimate.rows import EAGER_FAMILIES, Rows, attention_kernel, keeps_attention
from deploy.estimate.shape import Attention, Layer, ModelShape, Recurrence
from deploy.estimate.trained import Trained
from schemas.config.trainer import TrainerConfig

_FLOAT32 = 4
_DELTA_CHUNK = 64
"""The tokens in a chunk of a gated delta net, which keeps its state once for each chunk."""


@dataclass(frozen=True)
class BlockBytes:
    """A block is a layer's attention, or its MLP with the experts."""

    saved: int
    """Kept from the forward pass for the backward pass."""
    scratch: int
    """What its backward pass needs on top of that, at its peak."""


@dataclass(frozen=True)
class Activations:
    """Sizes for a micro-batch in `rows`, in a precision of `width` bytes."""

    shape: ModelShape
    trainer: TrainerConfig
    trained: Trained
    rows: Rows
    width: int

    @property
    def tokens(self) -> int:
        return self.rows.tokens

    @property
    def hidden_bytes(self) -> int:
        return self.tokens * self.shape.hidden * self.width

    @property
    def mask_bytes(self) -> int:
        """The mask that all layers share."""
        per_pair = {"eager": self.width, "sdpa": 1}.get(attention_kernel(self.shape, self.trainer), 0)
        return per_pair * self.rows.pairs * len({each.window for each in self.shape.attentions})

    def saved(self, layer: Layer) -> int:
        """What the layer's forward pass leaves for its backward pass."""
        if not self.trainer.activation_checkpointing:
            return sum(block.saved for block in self._blocks(layer))
        if isinstance(layer.mixer, Attention) and keeps_attention(self.shape, self.trainer):
            per_head = max(layer.mixer.key_dim, layer.mixer.value_dim) * self.width + _FLOAT32  # With its log-sum-exp.
            return self.hidden_bytes + self.tokens * layer.mixer.heads * per_head
        return self.hidden_bytes

    def peak(self, layer: Layer) -> int:
        """The most that is alive during the layer's backward pass. The MLP's comes first, and frees what it saved."""
        mixer, mlp = self._blocks(layer)
        return mixer.saved + max(mixer.scratch, mlp.saved + mlp.scratch) + 2 * self.hidden_bytes

    def after_mlp(self, layer: Layer) -> int:
        """What is alive as the MLP's backward pass ends, when most of the layer's own gradient exists."""
        mixer, mlp = self._blocks(layer)
        return mixer.saved + max(mixer.scratch, mlp.scratch) + 2 * self.hidden_bytes

    def _blocks(self, layer: Layer) -> tuple[BlockBytes, BlockBytes]:
        trains = {weight.name.split(".", 3)[3] for weight in layer.weights if weight in self.trained.weights}
        mixer_trains = any("attn." in name for name in trains)
        mixer = self._attention(layer.mixer) if isinstance(layer.mixer, Attention) else self._recurrence(layer.mixer)
        mlp_trains = any("attn." not in name and "norm" not in name for name in trains)
        norms_train = "input_layernorm.weight" in trains
        mlp = self._mlp(layer, trains=mlp_trains)
        normed = layer.mixer.normed if isinstance(layer.mixer, Attention) else 0
        mixer_inputs = self._norm(self.shape.hidden, norms_train) + self._norm(normed, mixer_trains)
        mixer_inputs += self.hidden_bytes * mixer_trains + self._adapters(layer)
        mlp_inputs = self._norm(self.shape.hidden, norms_train) + self.hidden_bytes * mlp_trains
        return BlockBytes(mixer.saved + mixer_inputs, mixer.scratch), BlockBytes(mlp.saved + mlp_inputs, mlp.scratch)

    def _norm(self, values: int, trains: bool) -> int:
        """A norm keeps its input in float32, and for its own weight's gradient the normalised values too."""
        return self.tokens * values * (_FLOAT32 + (self.width if trains else 0))

    def _adapters(self, layer: Layer) -> int:
        """An adapter keeps its input, which those side by side share, and its own few values."""
        adapted = [weight for weight in layer.weights if weight in self.trained.adapted and weight.kind == "linear"]
        inputs = {(each.name.rsplit(".", 2)[0], ".o_proj." in each.name, each.shape[1]) for each in adapted}
        rank = self.trainer.lora.rank if self.trainer.lora else 0
        return self.tokens * self.width * (sum(size for *_, size in inputs) + rank * len(adapted))

    def _attention(self, attention: Attention) -> BlockBytes:
        kernel, pairs = attention_kernel(self.shape, self.trainer), self.rows.pairs
        if kernel == "segments":
            return self._segments(attention)
        kv_heads = attention.kv_heads if kernel == "flash" else attention.heads  # With a mask, they are repeated.
        vectors = self.tokens * self.width * (attention.heads + kv_heads) * (attention.key_dim + attention.value_dim)
        if kernel == "eager":
            scores = attention.heads * pairs
            if self.shape.family in EAGER_FAMILIES:
                return BlockBytes(vectors + scores * self.width, 2 * scores * self.width)
            return BlockBytes(vectors + scores * (_FLOAT32 + self.width), 2 * scores * _FLOAT32)
        # Each call of sdpa makes its own copy of the mask, in the model's precision.
        return BlockBytes(vectors + (pairs * self.width if kernel == "sdpa" else 0), vectors)

    def _segments(self, attention: Attention) -> BlockBytes:
        """A context rank has a share of the heads for all tokens, which is as much as all heads for its own tokens."""
        kv_heads = math.lcm(attention.kv_heads, self.trainer.context_parallel)  # They are repeated until they divide.
        size = max(attention.key_dim, attention.value_dim)
        vectors = int(self.tokens * self.width * 2 * size * (attention.heads + kv_heads * self.rows.expansion))
        is_copied = self.trainer.context_parallel > 1 or attention.value_dim < size
        output_copy = self.tokens * self.width * attention.heads * attention.value_dim if is_copied else 0
        return BlockBytes(vectors + output_copy, vectors)

    def _recurrence(self, recurrence: Recurrence) -> BlockBytes:
        """transformers' own torch code for a gated delta net, which works in float32."""
        heads, key_dim, value_dim = recurrence.heads, recurrence.key_dim, recurrence.value_dim
        per_token = 8 * key_dim + 8 * value_dim + 6 * _DELTA_CHUNK + key_dim * value_dim // _DELTA_CHUNK
        saved = self.tokens * heads * per_token * _FLOAT32
        return BlockBytes(saved, saved // 4)

    def _mlp(self, layer: Layer, *, trains: bool) -> BlockBytes:
        """An MLP keeps its gate, its activation and its up projection, and for its own gradient their product."""
        kept = 4 if trains else 3
        saved, scratch = kept * layer.mlp_width, 2 * layer.mlp_width
        if layer.expert_width:
            hidden, top_k = self.shape.hidden, self.shape.top_k
            copies = 2 if trains else 1  # Each expert's output, and for its own gradient its input.
            saved += top_k * (kept * layer.expert_width + copies * hidden)
            scratch = max(scratch, top_k * max(3 * hidden, 3 * layer.expert_width - hidden))
            if self.trainer.experts == "batched_mm":  # It copies an expert's weights for each of its tokens.
                saved += top_k * 3 * hidden * layer.expert_width
        return BlockBytes(self.tokens * self.width * saved, self.tokens * self.width * scratch)
