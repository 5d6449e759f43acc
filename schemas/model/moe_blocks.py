"""The MoE blocks of a transformers model: where they are, and which experts they run.

The engine and the trainer share this, so that both count layers in one way. It imports torch.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from schemas.compat.transformers_internals import (
    LLAMA4_ROUTER,
    LONGCAT_ROUTER,
    ZAYA_ROUTER,
    block_chooses_experts,
    zaya_skip_id,
)
from schemas.errors import ModelError
from schemas.model.hf_config import expert_id_count
from schemas.routed_experts import MoeLayout

_LOOKS_LIKE_MOE = re.compile(r"(Experts|Router|Gating|MoE|Moe|MoeBlock)$")

# Most blocks hand their experts the ids that the router chose. These do not, so the ids are read off the router.
_IDS_FROM_ROUTER: dict[str, Callable[[Any, Any], torch.Tensor]] = {
    # Every expert runs, and those not chosen weigh nothing.
    LLAMA4_ROUTER: lambda router, output: output[0].topk(router.top_k).indices,
    # Ids past the real experts mean "pass the token through", and are folded onto real ones with no weight.
    LONGCAT_ROUTER: lambda router, output: output[2],
    # One id past the real experts means "skip", and is turned into expert 0 with no weight.
    ZAYA_ROUTER: lambda router, output: output[2].masked_fill(output[1] == 0, zaya_skip_id(router)),
}


@dataclass(frozen=True)
class MoeBlock:
    router: nn.Module
    """The smallest module whose forward makes the choice. In a few families that is the whole block."""
    experts: nn.Module

    @property
    def hands_ids_to_experts(self) -> bool:
        """Whether the block calls `experts(hidden_states, ids, weights)` with the router's own ids."""
        return type(self.router).__name__ not in _IDS_FROM_ROUTER


@dataclass(frozen=True)
class MoeBlocks:
    layout: MoeLayout
    blocks: tuple[MoeBlock, ...]
    """One for each of `layout.moe_layers`."""


def model_type(model: nn.Module) -> str:
    """The name by which errors call a model."""
    return str(getattr(getattr(model, "config", None), "model_type", type(model).__name__))


def decoder_stack(model: nn.Module) -> nn.Module:
    """The module that loops over the decoder layers, below any head or wrapper and beside any vision tower."""
    get_decoder = next((module.get_decoder for module in model.modules() if hasattr(module, "get_decoder")), None)
    if not callable(get_decoder):
        raise ModelError(f"{model_type(model)} is not a transformers language model")
    decoder: nn.Module = get_decoder()  # For some families this is the whole model.
    return next((module for module in decoder.modules() if _layers_of(module)), decoder)


def find_moe_blocks(model: nn.Module) -> MoeBlocks | None:
    """Find a model's MoE blocks, or return None for a dense model.

    Raises `ModelError` if its routing does not fit `[moe_layers, top_k]`, or if its routers contradict its config.
    """
    stack: Any = decoder_stack(model)
    layers = _layers_of(stack)
    found = {index: block for index, layer in enumerate(layers) if (block := _block_of(layer, model_type(model)))}
    if not found:
        return None
    sizes = {_router_sizes(block) for block in found.values()}
    if len(sizes) > 1:
        raise ModelError(f"{model_type(model)}: its layers differ in (experts, top-k), {sorted(sizes)}")
    router_ids, top_k = sizes.pop()
    # Processes that load no model count experts from the config, so that count is the one used, and it is checked here.
    num_experts = expert_id_count(stack.config.get_text_config().to_dict())
    if router_ids != num_experts:
        raise ModelError(
            f"{model_type(model)}: its routers choose among {router_ids} experts, but its config reads as {num_experts}"
        )
    return MoeBlocks(MoeLayout(len(layers), tuple(found), num_experts, top_k), tuple(found.values()))


def moe_layout(model: nn.Module) -> MoeLayout | None:
    """Return the `MoeLayout` of a transformers model, or None if the model is dense.

    It reads no weights, so a model on the meta device will do.
    """
    found = find_moe_blocks(model)
    return found.layout if found else None


class RouteCapture:
    """The experts that ran in a model's latest forward pass."""

    def __init__(self, name: str, layout: MoeLayout) -> None:
        self._name = name
        self._layout = layout
        self._ids: list[torch.Tensor] = []

    def take(self) -> torch.Tensor:
        """Return and clear the routes: `[batch * tokens, moe_layers, top_k]`, int64, on the model's device."""
        ids, self._ids = self._ids, []
        if len(ids) != len(self._layout.moe_layers):
            raise ModelError(
                f"{self._name}: its {len(self._layout.moe_layers)} MoE layers must each run once in a forward pass, "
                f"but {len(ids)} ran"
            )
        return torch.stack([layer.reshape(-1, self._layout.top_k) for layer in ids], dim=1)

    def _on_forward(self, stack: nn.Module, args: Any) -> None:
        self._ids = []

    def _on_experts(self, experts: nn.Module, args: Sequence[torch.Tensor]) -> None:
        self._ids.append(args[1])

    def _on_router(self, router: nn.Module, args: Any, output: Any) -> None:
        self._ids.append(_IDS_FROM_ROUTER[type(router).__name__](router, output))


@contextmanager
def capture_routes(model: nn.Module) -> Iterator[RouteCapture]:
    """Record the experts that run, at the cost of one hook call for each MoE layer."""
    found = find_moe_blocks(model)
    if found is None:
        raise ModelError(f"{model_type(model)} is a dense model: it has no routes to capture")
    capture = RouteCapture(model_type(model), found.layout)
    with ExitStack() as hooks:
        hooks.enter_context(decoder_stack(model).register_forward_pre_hook(capture._on_forward))
        for block in found.blocks:
            if block.hands_ids_to_experts:
                # First in line, before an expert-parallel hook can turn the ids into one rank's own.
                hooks.enter_context(block.experts.register_forward_pre_hook(capture._on_experts, prepend=True))
            else:
                hooks.enter_context(block.router.register_forward_hook(capture._on_router))
        yield capture


def _layers_of(stack: nn.Module) -> nn.ModuleList:
    lists = [child for child in stack.children() if isinstance(child, nn.ModuleList)]
    return max(lists, key=len, default=nn.ModuleList())


def _block_of(layer: nn.Module, name: str) -> MoeBlock | None:
    owners = [module for module in layer.modules() if isinstance(getattr(module, "experts", None), nn.Module)]
    if not owners and not any(_LOOKS_LIKE_MOE.search(type(module).__name__) for module in layer.modules()):
        return None
    if len(owners) == 1 and not isinstance(experts := owners[0].get_submodule("experts"), nn.ModuleList):
        for router in (getattr(owners[0], "gate", None), getattr(owners[0], "router", None)):
            if isinstance(router, nn.Module):
                return MoeBlock(owners[0] if block_chooses_experts(owners[0]) else router, experts)
    raise ModelError(f"{name}: routes need MoE layers with one `gate` or `router` and one fused `experts` module each")


def _router_sizes(block: MoeBlock) -> tuple[int, int]:
    """Return how many ids a block's router chooses from, and how many it chooses."""
    # The router is asked first: it counts experts that have no weights, and expert parallelism does not shard it.
    holders: list[object] = [*block.router.modules(), getattr(block.experts, "config", None), block.experts]
    size = functools.partial(_first_size, block, holders)
    return size("num_router_classes", "n_routed_experts", "num_experts"), size("top_k", "top_k_experts")


def _first_size(block: MoeBlock, holders: list[object], *names: str) -> int:
    for holder in holders:
        for name in names:
            if isinstance(value := getattr(holder, name, None), int):
                return value
    raise ModelError(f"{type(block.router).__name__} states none of {', '.join(names)}")
