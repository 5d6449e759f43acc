"""Reading a model's shape from its `config.json`, as transformers would build it."""

from collections.abc import Iterator

from deploy.estimate.shape import Attention, Layer, ModelShape, Recurrence, Weight
from schemas.errors import ModelError
from schemas.model.hf_config import LAYER_COUNTS, Settings, expert_count, experts_per_token
from schemas.model.quantisation import quantisation_of_config

EXACT_FAMILIES = (
    *("llama", "mistral", "granite", "qwen2", "qwen3", "qwen3_5_text"),
    *("qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "mixtral", "olmoe", "granitemoe", "gpt_oss"),
    *("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "minimax_m2"),
)
"""A test compares each one's weights with transformers' own. Any other family is read by the same keys."""
_GATED_ATTENTION = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
_NORM_OF_EACH_HEAD = ("qwen3", "qwen3_moe", *_GATED_ATTENTION)
_NORM_OF_ALL_HEADS = ("olmoe", "minimax_m2")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_MOST_LAYERS = 10_000
_LARGEST_SIZE = 1 << 40


def read_shape(settings: Settings) -> ModelShape:
    """Raises `ModelError` if the config lacks a size, or has one that is no whole number."""
    try:
        return _Reader(settings).shape()
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"model.name: the sizes in its config.json cannot be read: {error}") from None


class _Reader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._family = str(settings.get("model_type"))
        self._hidden = self._size("hidden_size", "d_model", "n_embd")
        self._heads = self._size("num_attention_heads", "n_heads", "n_head")
        self._experts = expert_count(settings)

    def shape(self) -> ModelShape:
        vocab, layers = self._size("vocab_size"), self._size(*LAYER_COUNTS)
        top_k = experts_per_token(self._settings) if self._experts else 0
        if layers > _MOST_LAYERS or self._heads > self._hidden:
            raise ValueError(f"it has {layers} layers, and {self._heads} heads in a width of {self._hidden}")
        if self._experts and not 0 < top_k <= self._experts:
            raise ValueError(f"it has {self._experts} experts, and num_experts_per_tok is {top_k or 'missing'}")
        embedding = Weight("model.embed_tokens.weight", "table", (vocab, self._hidden))
        tied = self._settings.get("tie_word_embeddings", self._family.startswith(("gemma", "cohere")))
        return ModelShape(
            family=self._family,
            is_exact=self._family in EXACT_FAMILIES,
            hidden=self._hidden,
            vocab=vocab,
            positions=self._size("max_position_embeddings", default=0) or None,
            experts=self._experts,
            top_k=top_k,
            layers=tuple(map(self._layer, range(layers))),
            embedding=embedding,
            final_norm=_other("model.norm.weight", self._hidden),
            head=embedding if tied else Weight("lm_head.weight", "table", (vocab, self._hidden)),
            quantisation=quantisation_of_config(self._settings),
        )

    def _size(self, *names: str, default: int | None = None) -> int:
        """Return the first of the keys `names` that is set. A key that lists a size for each layer gives its largest."""
        for name in names:
            if value := self._settings.get(name):
                size = max(value) if isinstance(value, list) else value
                if type(size) is not int or not 0 <= size <= _LARGEST_SIZE:
                    raise ValueError(f"{name} is {value!r:.40}")
                if size:
                    return size
        if default is None:
            raise ValueError(f"it has no {names[0]}")
        return default

    def _layer(self, index: int) -> Layer:
        mixer: Attention | Recurrence
        if self._layer_type(index) in _RECURRENT_LAYERS:
            mixer, weights = self._recurrence()
        elif self._settings.get("kv_lora_rank"):
            mixer, weights = self._latent_attention()
        else:
            mixer, weights = self._attention(index)
        weights += [_other(f"{name}_layernorm.weight", self._hidden) for name in ("input", "post_attention")]
        if self._has_experts(index):
            expert_width = self._size("moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size")
            shared = self._size("n_shared_experts", "num_shared_experts", "moe_num_shared_experts", default=0)
            mlp_width = self._size(
                "shared_expert_intermediate_size", "shared_intermediate_size", default=shared * expert_width
            )
            weights += self._moe(expert_width, mlp_width)
        else:
            expert_width, mlp_width = 0, self._size("intermediate_size", "ffn_hidden_size")
            weights += self._mlp("mlp", mlp_width)
        named = (Weight(f"model.layers.{index}.{each.name}", each.kind, each.shape) for each in weights)
        return Layer(tuple(named), mixer, mlp_width, expert_width)

    def _layer_type(self, index: int) -> str:
        if types := self._settings.get("layer_types"):
            return str(types[index])
        if self._family in _GATED_ATTENTION and (index + 1) % self._size("full_attention_interval", default=4):
            return "linear_attention"
        slides = self._settings.get("sliding_window") and self._family in ("mistral", "mixtral")
        return "sliding_attention" if slides else "full_attention"

    def _has_experts(self, index: int) -> bool:
        if not self._experts:
            return False
        if types := self._settings.get("mlp_layer_types"):
            return bool(types[index] != "dense")
        first = self._size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index", default=0)
        every = self._size("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1)
        return (
            index >= first and (index + 1) % every == 0 and index not in (self._settings.get("mlp_only_layers") or ())
        )

    def _attention(self, index: int) -> tuple[Attention, list[Weight]]:
        settings, family, hidden = self._settings, self._family, self._hidden
        kv_heads = self._size("num_key_value_heads", default=self._heads)
        dim = self._size("head_dim", default=hidden // self._heads)
        queries, keys = self._heads * dim, kv_heads * dim
        qwen2 = family in ("qwen2", "qwen2_moe")
        bias = bool(settings.get("qkv_bias", True) if qwen2 else settings.get("attention_bias"))
        weights = [
            *_linear("self_attn.q_proj", hidden, 2 * queries if family in _GATED_ATTENTION else queries, bias=bias),
            *_linear("self_attn.k_proj", hidden, keys, bias=bias),
            *_linear("self_attn.v_proj", hidden, keys, bias=bias),
            *_linear("self_attn.o_proj", queries, hidden, bias=bias and not qwen2 and family != "glm4_moe"),
        ]
        norms = {}
        if family in _NORM_OF_ALL_HEADS:
            norms = {"q": queries, "k": keys}
        elif family in _NORM_OF_EACH_HEAD or settings.get("use_qk_norm"):
            norms = {"q": dim, "k": dim}
        weights += [_other(f"self_attn.{name}_norm.weight", size) for name, size in norms.items()]
        if family == "gpt_oss":
            weights.append(_other("self_attn.sinks", self._heads))
        window = self._size("sliding_window", default=0) if self._layer_type(index) == "sliding_attention" else 0
        normed = queries + keys if norms else 0
        return Attention(self._heads, kv_heads, dim, dim, normed=normed, window=window or None), weights

    def _latent_attention(self) -> tuple[Attention, list[Weight]]:
        hidden, heads = self._hidden, self._heads
        kv_rank, q_rank = self._size("kv_lora_rank"), self._size("q_lora_rank", default=0)
        plain, rotary = self._size("qk_nope_head_dim"), self._size("qk_rope_head_dim", default=0)
        key_dim, value_dim = plain + rotary, self._size("v_head_dim")
        weights = [
            *_linear("self_attn.kv_a_proj_with_mqa", hidden, kv_rank + rotary),
            _other("self_attn.kv_a_layernorm.weight", kv_rank),
            *_linear("self_attn.kv_b_proj", kv_rank, heads * (plain + value_dim)),
            *_linear("self_attn.o_proj", heads * value_dim, hidden),
        ]
        if q_rank:
            weights += _linear("self_attn.q_a_proj", hidden, q_rank)
            weights.append(_other("self_attn.q_a_layernorm.weight", q_rank))
            weights += _linear("self_attn.q_b_proj", q_rank, heads * key_dim)
        else:
            weights += _linear("self_attn.q_proj", hidden, heads * key_dim)
        return Attention(
            heads, heads, key_dim, value_dim, normed=kv_rank + q_rank, latent_dim=kv_rank + rotary
        ), weights

    def _recurrence(self) -> tuple[Recurrence, list[Weight]]:
        """Read a gated delta net. Another kind of recurrent layer is taken as one of the model's width."""
        hidden = self._hidden
        heads = self._size("linear_num_value_heads", default=self._heads)
        key_dim = self._size("linear_key_head_dim", default=hidden // heads)
        value_dim = self._size("linear_value_head_dim", default=2 * hidden // heads)
        keys, values = self._size("linear_num_key_heads", default=heads // 2) * key_dim, heads * value_dim
        if self._family == "qwen3_next":
            inputs = {"qkvz": 2 * keys + 2 * values, "ba": 2 * heads}
        else:
            inputs = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
        weights = [
            *(each for name, size in inputs.items() for each in _linear(f"linear_attn.in_proj_{name}", hidden, size)),
            *_linear("linear_attn.out_proj", values, hidden),
            _other("linear_attn.conv1d.weight", 2 * keys + values, self._size("linear_conv_kernel_dim", default=4)),
            _other("linear_attn.dt_bias", heads),
            _other("linear_attn.A_log", heads),
            _other("linear_attn.norm.weight", value_dim),
        ]
        return Recurrence(heads, key_dim, value_dim), weights

    def _moe(self, width: int, shared_width: int) -> Iterator[Weight]:
        family, hidden, experts = self._family, self._hidden, self._experts
        block = "block_sparse_moe" if family.startswith("granite") else "mlp"
        router = "router" if family.startswith(("granite", "gpt_oss")) else "gate"
        yield _other(f"{block}.{router}.weight", experts, hidden)
        yield Weight(f"{block}.experts.gate_up_proj", "experts", (experts, 2 * width, hidden))
        yield Weight(f"{block}.experts.down_proj", "experts", (experts, hidden, width))
        if family == "gpt_oss":
            yield _other("mlp.router.bias", experts)
            yield Weight("mlp.experts.gate_up_proj_bias", "experts", (experts, 2 * width))
            yield Weight("mlp.experts.down_proj_bias", "experts", (experts, hidden))
        if shared_width and family.startswith("qwen"):
            yield from self._mlp("mlp.shared_expert", shared_width)
            yield from _linear("mlp.shared_expert_gate", hidden, 1)
        elif shared_width:
            yield from self._mlp("mlp.shared_experts", shared_width)

    def _mlp(self, name: str, width: int) -> Iterator[Weight]:
        yield from _linear(f"{name}.gate_proj", self._hidden, width)
        yield from _linear(f"{name}.up_proj", self._hidden, width)
        yield from _linear(f"{name}.down_proj", width, self._hidden)


def _linear(name: str, inputs: int, outputs: int, *, bias: bool = False) -> list[Weight]:
    matrix = Weight(f"{name}.weight", "linear", (outputs, inputs))
    return [matrix, _other(f"{name}.bias", outputs)] if bias else [matrix]


def _other(name: str, *shape: int) -> Weight:
    return Weight(name, "other", shape)
