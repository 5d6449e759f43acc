"""Copying host arrays to the model's device without waiting for the work that is queued on it."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(values: Tensor | NDArray[Any], device: torch.device) -> Tensor:
    """Start the copy. CUDA stages pageable memory before this returns, so the caller may then change `values`."""
    return torch.as_tensor(values).to(device, non_blocking=True)
