"""The trainer's ranks, and the few collectives that it makes itself. With one rank each of them does nothing."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@contextmanager
def process_group(ranks: int) -> Iterator[None]:
    """Returns once every rank has come. After an error the group is left as it is, since others may never answer."""
    if ranks > 1:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        barrier()
    yield
    if ranks > 1:
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def total(values: Tensor) -> Tensor:
    """The sum over ranks, in place."""
    if dist.is_initialized():
        dist.all_reduce(values)
    return values


def of_each(values: Tensor) -> Tensor:
    """`[ranks, ...]`."""
    rows = values.new_zeros(count(), *values.shape)
    rows[rank()] = values
    return total(rows)


def any_says(condition: bool) -> bool:
    return bool(total(torch.tensor(int(condition))))


def barrier() -> None:
    any_says(False)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def whole(tensor: Tensor) -> Tensor:
    """Every rank must ask for it."""
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def reshard(model: nn.Module) -> None:
    """A forward pass with no backward leaves FSDP's last groups gathered."""
    for module in model.modules():
        if callable(release := getattr(module, "reshard", None)):
            release()
