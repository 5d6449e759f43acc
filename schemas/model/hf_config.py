"""Reading the number of experts and the size of routes from a model's config, without loading the model."""

import json
from pathlib import Path
from typing import Any

from schemas.errors import ModelError

Settings = dict[str, Any]
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
_EXPERT_COUNTS = ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts")
_TOP_KS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k", "top_k")


def read_settings(directory: str) -> Settings:
    """Read a model's `config.json`. For a multimodal model, return the language model's part."""
    try:
        settings: Settings = json.loads((Path(directory) / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model {directory}: {error}") from None
    return settings.get("text_config") or settings


def expert_count(settings: Settings) -> int:
    """Return the number of routed experts with weights in each MoE layer, or 0 for a dense model."""
    return _first_count(settings.get("ffn_config") or settings, _EXPERT_COUNTS)  # DBRX nests its MoE settings.


def expert_id_count(settings: Settings) -> int:
    """Return the number of ids that a router chooses from: the experts, and any ids that run no expert."""
    if settings.get("model_type") == "zaya":
        return expert_count(settings) + 1  # Its last id skips the layer.
    return expert_count(settings) + _first_count(settings, ("zero_expert_num",))  # LongCat's pass the token through.


def experts_per_token(settings: Settings) -> int:
    """Return how many experts a router chooses for each token, or 0 if the config does not give it."""
    return _first_count(settings.get("ffn_config") or settings, _TOP_KS)


def route_bytes(settings: Settings) -> int:
    """Return the size of one token's routes over all decoder layers. It is 0 if the config does not give it."""
    ids = expert_id_count(settings)
    width = 2 if ids > 256 else 1 if ids else 0
    return _first_count(settings, LAYER_COUNTS) * experts_per_token(settings) * width


def _first_count(settings: Settings, names: tuple[str, ...]) -> int:
    value = next((settings[name] for name in names if settings.get(name)), 0)
    return int(max(value) if isinstance(value, list) else value)
