"""Routing replay: run each token through the experts that the engine used.

Only the choice is replayed. While a router runs, its `topk` over the experts is answered with the given ids and their
scores, so the model's own code makes the gate weights from its own logits, and the router still learns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from consumers.trainer.modeling.pass_binding import PassBinding
from schemas.compat.torch_internals import in_backward
from schemas.compat.transformers_internals import DEEPSEEK_V4_HASH_ROUTER, PHIMOE_ROUTER, hash_router_table
from schemas.errors import ModelError, RoutingError
from schemas.model.moe_blocks import MoeBlocks, decoder_stack, find_moe_blocks, model_type
from schemas.routed_experts import MoeLayout


@dataclass
class Replay:
    """What `replay_routes` yields: the routes in use, and where the model's own gates would have chosen otherwise."""

    routes: torch.Tensor
    """The expert ids, as `[batch, tokens, moe_layers, top_k]`."""
    force: bool
    """Whether tokens are sent to `routes`. If false, the gates choose freely and are only compared with `routes`."""
    disagrees: torch.Tensor | None = None
    """After a forward pass, booleans `[batch, tokens, moe_layers]`: true where the gate's own set of experts differed.

    It stays None if `force` is false and rollbus cannot observe the choice of one of the model's gates.
    """


@contextmanager
def replay_routes(model: nn.Module, routes: torch.Tensor | np.ndarray, *, force: bool = True) -> Iterator[Replay]:
    """Within the `with` block, make a transformers MoE model send each token to the experts that `routes` names.

    `routes` holds integer expert ids, as `[batch, tokens, moe_layers, top_k]`. Only the choice of experts is replaced.
    The gate weights still come from the model's own logits, so the gates are still trained. With `force=False` the
    gates choose freely, and are only compared with `routes`.

    A forward pass remembers its routes, so `backward` may be called after the block, even under activation
    checkpointing. Raises `RoutingError` if the routes do not fit the model or its input, and `ModelError` if the model
    is dense.
    """
    routers = _routers_of(model)
    replay = Replay(_checked_copy(torch.as_tensor(routes), routers.layout), force)
    with routers.binding.bind(replay):
        yield replay


def _checked_copy(routes: torch.Tensor, layout: MoeLayout) -> torch.Tensor:
    """Validate the routes and copy them. Backward reads them again, perhaps after the caller reused its buffer."""
    layers, top_k = len(layout.moe_layers), layout.top_k
    if routes.is_floating_point() or routes.dtype == torch.bool or routes.shape[2:] != (layers, top_k):
        raise RoutingError(
            f"routes must be integers of shape [batch, tokens, {layers} MoE layers, top-{top_k}], "
            f"got {routes.dtype} of shape {list(routes.shape)}"
        )
    ids = routes.to(torch.int32 if routes.itemsize <= 2 else torch.int64, copy=True)  # torch cannot compare uint16.
    ordered = ids.sort().values
    outside = (ordered[..., 0] < 0) | (ordered[..., -1] >= layout.num_experts)
    repeated = (ordered[..., 1:] == ordered[..., :-1]).any(-1)
    bad = outside | repeated
    if bad.any():
        row, token, layer = bad.nonzero()[0].tolist()
        raise RoutingError(
            f"row {row}, token {token}, layer {layout.moe_layers[layer]} has {ids[row, token, layer].tolist()}: "
            f"ids must be 0 to {layout.num_experts - 1}, with none repeated"
        )
    return ids.int()


class _RouterState:
    """The routes that one router is to follow. It has no layer index, so all compiled blocks share one graph."""

    def __init__(self, layout: MoeLayout) -> None:
        self.num_experts = layout.num_experts
        self.top_k = layout.top_k
        self.ids: torch.Tensor | None = None
        self.force = False
        self.for_backward = False
        self.disagrees: torch.Tensor | None = None

    def choose_ids(self, own: torch.Tensor) -> torch.Tensor:
        """Compare the router's choice `own` `[..., top_k]` with the routes, and return the ids to run."""
        assert self.ids is not None
        if own.numel() != self.ids.numel():
            raise RoutingError(f"routes cover {len(self.ids)} tokens, but the model ran {own.numel() // self.top_k}")
        given = self.ids.to(own.device, torch.int64).reshape(own.shape)
        self.disagrees = ~(own.unsqueeze(-1) == given.unsqueeze(-2)).any(-1).all(-1)
        return given if self.force else own


class _TopkOverride(TorchFunctionMode):
    """Replaces the result of a router's `topk` over the experts. Other calls, such as a `topk` over groups, pass."""

    def __init__(self, state: _RouterState, router: Any) -> None:
        super().__init__()
        self.state = state
        self.router = router
        self.masked: tuple[torch.Tensor, torch.Tensor] | None = None

    def run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replace_result(func, args, func(*args, **(kwargs or {})))

    def replace_result(self, func: Any, args: Any, result: Any) -> Any:
        if func is torch.Tensor.masked_fill:
            self.masked = (args[0], result)
        if func is not torch.topk and func is not torch.Tensor.topk:
            return result
        scores = args[0]
        if scores.shape[-1] != self.state.num_experts or result[1].shape[-1] != self.state.top_k:
            return result
        # Group-limited routers blank the groups that they reject. An expert replayed from one keeps its real score.
        if self.state.force and self.masked is not None and self.masked[1] is scores:
            scores = self.masked[0]
        ids = self.state.choose_ids(result[1])
        return torch.return_types.topk((scores.gather(-1, ids), ids))


class _TableOverride(_TopkOverride):
    """Replaces the table lookup by which DeepSeek-V4's first layers choose experts by token id."""

    def replace_result(self, func: Any, args: Any, result: Any) -> Any:
        is_lookup = func is torch.Tensor.__getitem__ and args[0] is hash_router_table(self.router)
        return self.state.choose_ids(result) if is_lookup else result


class _MaxOverride(_TopkOverride):
    """Replaces each `max` of Phi-MoE, which takes the best expert, masks it and takes the best again."""

    ids: torch.Tensor | None = None

    def run(self, forward: Any, args: Any, kwargs: Any) -> Any:
        training, self.router.training = self.router.training, False  # In training it would sample its experts.
        try:
            return super().run(forward, args, kwargs)
        finally:
            self.router.training = training

    def replace_result(self, func: Any, args: Any, result: Any) -> Any:
        if func is not torch.Tensor.max:
            return result
        scores = args[0]
        if self.ids is None:
            self.ids = self.state.choose_ids(scores.topk(self.state.top_k).indices)
        ids, self.ids = self.ids[:, :1], self.ids[:, 1:]
        return scores.gather(-1, ids), ids


_OVERRIDES = {DEEPSEEK_V4_HASH_ROUTER: _TableOverride, PHIMOE_ROUTER: _MaxOverride}


def _router_forward(router: Any, *args: Any, **kwargs: Any) -> Any:
    state, override, forward = router._rollbus_route
    if state.ids is None:
        return forward(*args, **kwargs)
    if not torch.compiler.is_compiling() and in_backward() and not state.for_backward:
        raise RoutingError("a layer is being recomputed for a forward pass that these routes were not given to")
    return override(state, router).run(forward, args, kwargs)


class _Routers:
    """Wraps the routers of one model. They stay wrapped, since a backward pass may follow the last `with` block."""

    def __init__(self, model: nn.Module, found: MoeBlocks) -> None:
        self.layout = found.layout
        self._name = model_type(model)
        self._states = [_RouterState(found.layout) for _ in found.blocks]
        for state, block in zip(self._states, found.blocks, strict=True):
            override = _OVERRIDES.get(type(block.router).__name__, _TopkOverride)
            vars(block.router)["_rollbus_route"] = (state, override, block.router.forward)
            # A method, because torch.compile tells partials apart by identity and would compile each layer anew.
            block.router.forward = MethodType(_router_forward, block.router)
        stack = decoder_stack(model)
        self.binding: PassBinding[Replay] = PassBinding(stack, self._set_replay)
        stack.register_forward_hook(self._after_forward)

    def _set_replay(self, replay: Replay | None) -> None:
        for index, state in enumerate(self._states):
            state.ids = replay.routes[:, :, index].flatten(0, 1) if replay else None
            state.force = replay is not None and replay.force
            state.for_backward = in_backward()
            state.disagrees = None

    def _after_forward(self, stack: nn.Module, args: Any, output: Any) -> None:
        replay = self.binding.value
        if replay is None:
            return
        shape = replay.routes.shape[:2]
        if output[0].shape[:2] != shape:
            raise RoutingError(f"routes are for {list(shape)} tokens, but the model ran {list(output[0].shape[:2])}")
        layers = []
        for layer, state in zip(self.layout.moe_layers, self._states, strict=True):
            if state.disagrees is None and not replay.force:
                return
            if state.disagrees is None:
                raise ModelError(f"{self._name}: replay cannot reach layer {layer}, whose router calls no plain top-k")
            layers.append(state.disagrees.reshape(shape))
        replay.disagrees = torch.stack(layers, dim=-1)


def _routers_of(model: nn.Module) -> _Routers:
    state = vars(decoder_stack(model))  # Kept on the model, so that a deep copy has routers of its own.
    if "_rollbus_routers" not in state:
        found = find_moe_blocks(model)
        if found is None:
            raise ModelError(f"{model_type(model)} is a dense model: it has no routes to replay")
        state["_rollbus_routers"] = _Routers(model, found)
    routers: _Routers = state["_rollbus_routers"]
    return routers
