"""How the ranks' threads agree, such as that a directory is complete."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from itertools import pairwise

from schemas.errors import RollbusError, RunError

_MESSAGE_BYTES = 1024


def has_process_group(ranks: int) -> bool:
    """Whether torch's default process group joins all the `ranks`. It does not import torch."""
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_initialized() and dist.get_world_size() == ranks


class WriterGroup:
    """One thread of each rank. They have a gloo group of their own, which no other thread may use.

    Making one of several ranks is a collective over torch's default group. One rank needs no torch.
    """

    def __init__(self, ranks: int = 1, timeout: timedelta | None = None) -> None:
        self.size, self.rank = ranks, 0
        self._group = None
        if ranks > 1:
            import torch.distributed as dist

            if not dist.is_initialized():
                raise RunError("several ranks can write in the background only after torch's init_process_group")
            self._group = dist.new_group(backend="gloo", timeout=timeout)
            self.rank = dist.get_rank(self._group)

    def any_rank(self, *conditions: bool) -> list[bool]:
        """Return, for each condition, whether it is true on any rank. A collective."""
        if self._group is None:
            return list(conditions)
        import torch
        import torch.distributed as dist

        flags = torch.tensor(conditions, dtype=torch.uint8, device="cpu")
        dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._group)
        return [bool(flag) for flag in flags.tolist()]

    def exchange(self, data: bytes) -> list[bytes]:
        """Return every rank's `data`, in the order of the ranks. A collective."""
        if self._group is None:
            return [data]
        import torch
        import torch.distributed as dist

        sizes = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(data)
        dist.all_reduce(sizes, group=self._group)
        spans = list(pairwise([0, *sizes.cumsum(0).tolist()]))
        joined = bytearray(spans[-1][1] + 1)  # torch takes no empty buffer.
        joined[slice(*spans[self.rank])] = data
        dist.all_reduce(torch.frombuffer(joined, dtype=torch.uint8), group=self._group)
        return [bytes(joined[start:end]) for start, end in spans]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block only when every rank has run it. If it fails on any rank, it raises on all of them."""
        try:
            yield
        except Exception as error:
            self._first_failure(error)
            raise
        if failure := self._first_failure(None):
            raise failure

    def _first_failure(self, own: Exception | None) -> RunError | None:
        """Return the error of the lowest rank that has one, so that whichever rank ends first names the cause."""
        if self._group is None:
            return None
        import torch
        import torch.distributed as dist

        ranks = dist.get_world_size(self._group)
        lowest = torch.tensor(dist.get_rank(self._group) if own else ranks)
        dist.all_reduce(lowest, dist.ReduceOp.MIN, group=self._group)
        if lowest == ranks:
            return None
        retryable = own.retryable if isinstance(own, RollbusError) else True
        text = str(own).encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        message = torch.tensor([retryable, *text], dtype=torch.uint8)
        dist.broadcast(message, int(lowest), group=self._group)
        failure = RunError(f"rank {int(lowest)}: {bytes(message[1:].tolist()).decode(errors='replace').rstrip()}")
        failure.retryable = bool(message[0])
        return failure
