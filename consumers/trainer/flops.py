"""The floating-point operations that a model's forward and backward pass need, for `mfu`."""

from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedModel

from schemas.model.moe_blocks import decoder_stack, find_moe_blocks

_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
"""For each of transformers' layer types with local attention, the setting that has its width."""
_ATTENTION_TYPES = {"full_attention", "attention", *_WINDOWS}


@dataclass(frozen=True)
class ModelFlops:
    """Counts matrix products alone, at two operations for a multiplication and an addition."""

    per_token: float
    """In the decoder's weights, with only the experts that a token goes through."""
    per_scored_token: float
    """In the output head."""
    per_pair: float
    """For a query and a key that it sees, in one layer's attention."""
    windows: list[int | None]
    """For each attention layer, the most keys that a query sees, or None for no limit."""

    def total(self, *, tokens: float, scored_tokens: float, pairs: float) -> float:
        """Add up the operations of some passes. `pairs` counts the query-key pairs of one layer without a window."""
        all_pairs = sum(min(pairs, tokens * window) if window else pairs for window in self.windows)
        return tokens * self.per_token + scored_tokens * self.per_scored_token + all_pairs * self.per_pair


def model_flops(model: PreTrainedModel) -> ModelFlops:
    """Work out the costs from the model's shapes. Raises `ModelError` for a model whose experts cannot be found."""
    stack, text = decoder_stack(model), model.config.get_text_config()
    tables = [module.weight for module in stack.modules() if isinstance(module, nn.Embedding)]
    used_share = dict.fromkeys(map(id, tables), 0.0)
    if moe := find_moe_blocks(model):
        experts = (weight for block in moe.blocks for weight in block.experts.parameters())
        used_share |= dict.fromkeys(map(id, experts), moe.layout.top_k / moe.layout.num_experts)
    heads = getattr(text, "num_attention_heads", 0)
    key_width = (
        getattr(text, "qk_head_dim", None) or getattr(text, "head_dim", None) or text.hidden_size // (heads or 1)
    )
    value_width = getattr(text, "v_head_dim", None) or key_width
    layer_types = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
    return ModelFlops(
        per_token=sum(_weight_flops(weight) * used_share.get(id(weight), 1) for weight in stack.parameters()),
        per_scored_token=sum(map(_weight_flops, model.get_output_embeddings().parameters())),
        per_pair=6 * heads * (key_width + value_width),
        windows=[getattr(text, _WINDOWS.get(kind, ""), None) for kind in layer_types if kind in _ATTENTION_TYPES],
    )


def _weight_flops(weight: nn.Parameter) -> int:
    """A matrix takes one product forward, one for its input's gradient, and if it is trained one for its own."""
    if weight.ndim < 2:
        return 0
    return weight.numel() * (6 if weight.requires_grad else 4)
