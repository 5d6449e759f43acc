"""A dispatch mode that runs a model at full size without its values, and counts its memory and FLOPs."""

import math
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import torch
import torch.distributed._tools.fake_collectives  # Teaches fake tensors the collectives.
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.full_size.flops import count_flops

_MOST_REAL_INTEGERS = 1 << 24
_MOST_REAL_FLOATS = 1 << 10
_ATEN = torch.ops.aten
_CPU = torch.device("cpu")


class MemoryMeter(TorchDispatchMode):
    """Keeps large tensors fake, and adds up the storages that are alive and the FLOPs of matrix products."""

    def __init__(self, vocab_size):
        super().__init__()
        self.fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self.current_bytes = self.peak_bytes = 0
        self.flops = Counter()
        """By the kinds of `count_flops`."""
        self._vocab_size = vocab_size
        self._sizes, self._layouts = {}, {}

    @contextmanager
    def counting(self, existing=()):
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage, size):  # This is how FSDP frees and restores a layer's gathered weights.
            resize(storage, size)
            self._count(storage)

        for tensor in existing:
            self._count(tensor.untyped_storage())
        with patch.object(torch.UntypedStorage, "resize_", counted_resize), self:
            yield

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # They come back as operations on their local tensors.
        # DTensor works out shapes in a mode of its own.
        if func is torch.ops.prim.device.default or active_fake_mode():
            return func(*args, **kwargs)
        if func is _ATEN.detach.default and not isinstance(args[0], FakeTensor):  # `numpy()` of a micro-batch's routes.
            return func(*args)
        if func is _ATEN._local_scalar_dense.default and isinstance(args[0], FakeTensor):
            return 1.0 if args[0].is_floating_point() else 1
        # The result's shape depends on a mask's values.
        if func is _ATEN.index.Tensor and isinstance(args[0], FakeTensor):
            args = args[0], [axis for index in args[1] for axis in _as_indices(index)]
        if "alltoall" in func.name() or "all_to_all" in func.name():
            _send_evenly(func, args)
        result = self._run_fake(func, args, kwargs) if _is_large(func, args, kwargs) else func(*args, **kwargs)
        if func is _ATEN.topk.default and isinstance(args[0], FakeTensor):  # A router chooses evenly.
            result = result[0], torch.arange(result[1].numel()).view(result[1].shape) % args[0].shape[-1]
        self.flops.update(count_flops(func, args, self._vocab_size))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                self._count(tensor.untyped_storage())
        return result

    def _run_fake(self, func, args, kwargs):
        """Every layer repeats the same operations, so the layout of a result is worked out only once."""
        key = func, _signature(args), _signature(list(kwargs.items()))
        if layout := self._layouts.get(key):
            shape, stride, dtype, offset, is_view = layout
            with in_kernel_invocation_manager(self.fake_mode):
                if is_view:
                    meta = args[0].as_strided(shape, stride, offset)
                else:
                    meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            return FakeTensor(self.fake_mode, meta, _CPU)
        with self.fake_mode:
            result = func(*args, **kwargs)
        if func.namespace == "aten" and not func._schema.is_mutable and isinstance(result, FakeTensor):
            source = args[0] if args and isinstance(args[0], FakeTensor) else None
            is_view = source is not None and result.untyped_storage() is source.untyped_storage()
            is_plain = source.dtype == result.dtype if is_view else not func.is_view
            if is_plain and result.device == _CPU and result is not source:
                self._layouts[key] = result.shape, result.stride(), result.dtype, result.storage_offset(), is_view
        return result

    def _count(self, storage):
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._release, key)
        self.current_bytes += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, self.current_bytes)

    def _release(self, key):
        self.current_bytes -= self._sizes.pop(key)


def _signature(value):
    if isinstance(value, torch.Tensor):
        return type(value), value.shape, value.stride(), value.dtype, value.storage_offset()
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), None if isinstance(value, torch.ScriptObject) else value


def _as_indices(index):
    return index.nonzero().unbind(1) if index is not None and index.dtype == torch.bool else [index]


def _send_evenly(func, args):
    """Answer the exchange of token counts under expert parallelism: this rank receives as many as it sends."""
    if func.namespace == "c10d" and not isinstance(args[1], FakeTensor):
        args[0].copy_(args[1])


def _is_large(func, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    if any(isinstance(each, FakeTensor) for each in tensors):
        return True
    if not tensors:
        size = math.prod(args[0]) if args and isinstance(args[0], list) else 1
        return size > (
            _MOST_REAL_FLOATS if (kwargs.get("dtype") or torch.float32).is_floating_point else _MOST_REAL_INTEGERS
        )
    if torch.Tag.pointwise in func.tags:
        return torch.broadcast_shapes(*(each.shape for each in tensors)).numel() > _MOST_REAL_INTEGERS
    return any(each.numel() > _MOST_REAL_INTEGERS for each in tensors)
