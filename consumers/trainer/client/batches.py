"""A step's micro-batches as tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, NoReturn, Self

import numpy as np
import torch

from consumers.trainer.client.gathering import GatheredBatch
from consumers.trainer.modeling.positions import position_ids
from schemas.columns import LOGPROBS, LOSS_MASK, STANDARD_NAMES, TOKENS, Ragged, Values, dense
from schemas.errors import ConfigError
from schemas.events import UpdateSize


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward pass on one rank, concatenated into a single sequence.

    Every tensor has a row for each token, and no batch axis.
    """

    tokens: torch.Tensor
    """The token ids of prompts and replies, as int64."""
    lengths: list[int]
    """The length of each sample, in order. Any padding counts as one more sample at the end."""
    loss_mask: torch.Tensor
    """True for each token that the model generated and is trained on. The logits one position earlier predict it.

    It is all false in a micro-batch that only serves to give every rank the same number of micro-batches.
    """
    logprobs: torch.Tensor
    """The engine's log-probability of each token. It has a meaning only where `loss_mask` is true."""
    advantages: torch.Tensor
    """The advantage of each token."""
    routes: torch.Tensor | None
    """The experts that the engine used, as `[tokens, moe_layers, top_k]` of uint8 or uint16. None in a run without routes."""
    routed: torch.Tensor
    """True where a row of `routes` came from the engine. The other rows are placeholders that no loss depends on."""
    origins: Sequence[tuple[int, int]] = ()
    """For each sample except padding: the id of its group, and the index of its rollout within that group."""
    columns: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """Any other per-token arrays, such as those from `Chat.set_column`, by name.

    A column with several values for each token is a jagged nested tensor.
    """

    @classmethod
    def from_arrays(cls, batch: GatheredBatch) -> Self:
        """Wrap a micro-batch's numpy arrays as tensors. `TrainerSession.steps` does this for you."""
        return cls(
            tokens=torch.from_numpy(dense(batch.columns, TOKENS).astype(np.int64)),
            lengths=batch.lengths,
            loss_mask=torch.from_numpy(dense(batch.columns, LOSS_MASK)),
            logprobs=torch.from_numpy(dense(batch.columns, LOGPROBS)),
            advantages=torch.from_numpy(batch.advantages),
            routes=None if batch.routes is None else torch.from_numpy(batch.routes),
            routed=torch.from_numpy(batch.routed),
            origins=batch.origins,
            columns={name: _as_tensor(rows) for name, rows in batch.columns.items() if name not in STANDARD_NAMES},
        )

    @property
    def position_ids(self) -> torch.Tensor:
        """Each token's position within its own sample, counted from 0."""
        return position_ids(self.lengths, self.tokens.device)

    @property
    def sample_ids(self) -> torch.Tensor:
        """Each token's sample, as an index into `lengths`."""
        return torch.repeat_interleave(torch.tensor(self.lengths, device=self.tokens.device))

    def to(self, device: torch.device | str) -> Self:
        """Return a copy with every tensor on `device`."""
        moved: dict[str, Any] = {name: value.to(device) for name, value in vars(self).items() if torch.is_tensor(value)}
        return replace(self, **moved, columns={name: rows.to(device) for name, rows in self.columns.items()})

    def sampled_columns(self) -> dict[str, torch.Tensor]:
        """Return `columns`, with only the rows where `loss_mask` is true."""
        return _StepColumns({name: _select_rows(rows, self.loss_mask) for name, rows in self.columns.items()})


@dataclass(frozen=True)
class Step:
    """One rank's share of a training step, as `TrainerSession.steps` yields it."""

    number: int
    """The step's number, counted from 1."""
    loss_tokens: int
    """The number of tokens with a true `loss_mask` in the whole step, over all ranks. Divide a summed loss by it."""
    rollouts: int
    """The number of rollouts in the whole step, over all ranks."""
    micro_batches: list[MicroBatch]
    """This rank's micro-batches. Every rank has the same number of them."""
    update_sizes: Sequence[UpdateSize] = ()
    """The size of each optimiser update, from which `updates` is made. It is empty for a step of one update."""

    @property
    def updates(self) -> "list[Step]":
        """The step split into its `trainer.updates_per_step` optimiser updates, in order.

        Each is a `Step` with its own micro-batches, `loss_tokens` and `rollouts`.
        """
        batches = iter(self.micro_batches)
        parts = [
            Step(self.number, size.loss_tokens, size.rollouts, list(islice(batches, size.micro_batches)))
            for size in self.update_sizes
        ]
        return parts or [self]


class _MissingColumn(ConfigError, KeyError):
    __str__ = ConfigError.__str__


class _StepColumns(dict[str, torch.Tensor]):
    def __missing__(self, name: str) -> NoReturn:
        raise _MissingColumn(
            f"the loss reads the column {name!r}, which no rollout of this step has (they have {sorted(self)}); "
            "set it with chat.set_column, or read it with tokens.columns.get"
        )


def _as_tensor(rows: Values) -> torch.Tensor:
    if isinstance(rows, Ragged):
        return torch.nested.nested_tensor_from_jagged(torch.from_numpy(rows.values), torch.from_numpy(rows.offsets))
    return torch.from_numpy(rows)


def _select_rows(rows: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if not rows.is_nested:
        return rows[mask]
    counts = rows.offsets().diff()  # type: ignore[attr-defined]
    offsets = torch.nn.functional.pad(counts[mask].cumsum(0), (1, 0))
    return torch.nested.nested_tensor_from_jagged(rows.values()[mask.repeat_interleave(counts)], offsets)
