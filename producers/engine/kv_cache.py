"""A transformers cache whose rows can leave, join and travel. Rows of different lengths are padded on the left."""

import copy
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.torch
import torch
from transformers import cache_utils

_RECURRENT_STATES = ("conv_states", "recurrent_states")
_JOINABLE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_TENSOR, _DEVICE, _DTYPE = range(3)


@dataclass(frozen=True)
class KvCache:
    state: Any
    """A transformers `Cache`. A forward pass changes it in place."""
    lengths: np.ndarray
    """Tokens in each row. The longest row has no padding."""

    @property
    def width(self) -> int:
        return int(self.lengths.max())

    @property
    def joinable(self) -> bool:
        """Whether all that it holds is understood well enough to pad it."""
        plain = type(self.state) is cache_utils.DynamicCache and not any(
            map(torch.is_tensor, vars(self.state).values())
        )
        return plain and all(type(layer).__name__ in _JOINABLE_LAYERS for layer in self.state.layers)

    @property
    def recurrent(self) -> bool:
        return any(hasattr(layer, "conv_states") for layer in self.state.layers)

    def select(self, rows: list[int]) -> "KvCache":
        """A copy with these rows, which may repeat."""
        selected = KvCache(_shallow_copy(self.state), self.lengths[rows])
        selected.state.reorder_cache(torch.tensor(rows))
        if selected.width < self.width:
            for layer in selected.state.layers:
                _set_width(layer, selected.width)
        return selected

    def to_bytes(self, logits: torch.Tensor) -> bytes:
        """Safetensors of `logits` and every tensor in the cache, with the cache's other fields as MessagePack."""
        tensors = {"logits": logits.contiguous(), "lengths": torch.from_numpy(self.lengths)}

        def stand_in(value: object) -> msgspec.msgpack.Ext:
            if isinstance(value, torch.Tensor):
                tensors[name := str(len(tensors))] = value.clone(memory_format=torch.contiguous_format)
                return msgspec.msgpack.Ext(_TENSOR, name.encode())
            if isinstance(value, torch.dtype):
                return msgspec.msgpack.Ext(_DTYPE, str(value).removeprefix("torch.").encode())
            if isinstance(value, torch.device):
                return msgspec.msgpack.Ext(_DEVICE, b"")
            raise NotImplementedError(type(value))

        own = {name: value for name, value in vars(self.state).items() if name != "layers" and not callable(value)}
        fields = msgspec.msgpack.encode([own, *map(vars, self.state.layers)], enc_hook=stand_in)
        tensors["fields"] = torch.frombuffer(bytearray(fields), dtype=torch.uint8)
        return safetensors.torch.save(tensors)

    def from_bytes(self, data: bytes, device: torch.device) -> tuple["KvCache", torch.Tensor]:
        """Undo `to_bytes`. The classes are this cache's own, never named by the data."""
        tensors = safetensors.torch.load(data)

        def restore(code: int, text: memoryview) -> object:
            if code == _DEVICE:
                return device
            return tensors[str(text, "ascii")].to(device) if code == _TENSOR else getattr(torch, str(text, "ascii"))

        state = _shallow_copy(self.state)
        fields = msgspec.msgpack.decode(tensors["fields"].numpy().tobytes(), ext_hook=restore)
        for holder, values in zip([state, *state.layers], fields, strict=True):
            vars(holder).update(values)
        return KvCache(state, tensors["lengths"].numpy()), tensors["logits"].to(device)


def join(caches: list[KvCache]) -> KvCache:
    """One cache with the rows of all, in order. They must be `joinable`, and are used up."""
    if len(caches) == 1:
        return caches[0]
    widest = max(caches, key=lambda cache: cache.width)
    for index, layer in enumerate(widest.state.layers):
        parts = [cache.state.layers[index] for cache in caches]
        if getattr(layer, "keys", None) is not None:
            layer.keys = _stack_right_aligned([part.keys for part in parts])
            layer.values = _stack_right_aligned([part.values for part in parts])
        for name in _RECURRENT_STATES:
            for slot, state in getattr(layer, name, {}).items():
                if state is not None:
                    getattr(layer, name)[slot] = torch.cat([getattr(part, name)[slot] for part in parts])
    return KvCache(widest.state, np.concatenate([cache.lengths for cache in caches]))


def _stack_right_aligned(parts: list[torch.Tensor]) -> torch.Tensor:
    """Each is `[rows, heads, tokens, size]`."""
    width = max(part.shape[-2] for part in parts)
    return torch.cat(
        [
            part if part.shape[-2] == width else torch.nn.functional.pad(part, (0, 0, width - part.shape[-2], 0))
            for part in parts
        ]
    )


def _set_width(layer: Any, width: int) -> None:
    """Cut off the columns that are padding in every row."""
    if getattr(layer, "keys", None) is not None:
        layer.keys, layer.values = layer.keys[..., -width:, :], layer.values[..., -width:, :]
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = width
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear = torch.full_like(layer.cumulative_length_linear, width)


def _shallow_copy(state: Any) -> Any:
    """Shares its tensors with `state`, but none of the containers that hold them."""
    duplicate = _copy_with_containers(state)
    duplicate.layers = [_copy_with_containers(layer) for layer in state.layers]
    return duplicate


def _copy_with_containers(holder: Any) -> Any:
    duplicate = copy.copy(holder)
    vars(duplicate).update(
        {name: value.copy() for name, value in vars(holder).items() if isinstance(value, dict | list)}
    )
    return duplicate
