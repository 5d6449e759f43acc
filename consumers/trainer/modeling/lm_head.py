"""Scoring sampled tokens inside a model's output head, so that the logits of a whole micro-batch never exist.

The work is done in the head's own forward, where FSDP has gathered its weight. What a family then does to its logits is
measured at start-up, and applied to each chunk.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from consumers.trainer.modeling.kept_sets import KeptSets
from consumers.trainer.modeling.logprobs import score_in_chunks, score_tokens
from consumers.trainer.parallel import ParallelDims
from schemas.model.moe_blocks import model_type

log = logging.getLogger("rollbus.trainer")

_SMALL, _LARGE = 2.0**-20, 2.0**20
"""Test logits. What a family makes of the small one shows its scale, and of the large one its cap."""
Scores = Callable[[Tensor], Tensor]
"""Maps the logits that the model returned to `[2, n]`: the tokens' log-probabilities, and the entropy at each."""


class ChunkedLmHead:
    """Scores tokens a chunk at a time, or from the whole logits if chunks would not be exact on this model."""

    def __init__(self, model: Any, dims: ParallelDims, *, temperature: float, entropy_grad: bool) -> None:
        self._model = model
        self._module = model.get_output_embeddings()
        self._settings: dict[str, Any] = {"temperature": temperature, "entropy_grad": entropy_grad}
        self._scale = 1.0
        self._cap: float | None = None
        self._chunked = True
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            exact = self._calibrate()
        self._chunked = not dims.world.any_rank(not exact)
        if not self._chunked:
            log.warning("%s does more to its logits than scale and cap them, so they are made whole", model_type(model))

    def set_entropy_grad(self, wanted: bool) -> None:
        self._settings["entropy_grad"] = wanted

    @contextmanager
    def scoring(
        self, rows: Tensor, tokens: Tensor, kept: KeptSets | None = None, *, raw: bool = False
    ) -> Iterator[Scores]:
        """Score `tokens` during the forward pass in the block. They are predicted at `rows` of its flattened positions.

        Call what it yields with the logits that the model returned, to get the scores. With `kept`, each token is
        scored over its kept set. `raw` adds a third row, as in `score_tokens`.
        """
        settings = self._settings | {"raw": raw}
        if not self._chunked:
            yield lambda logits: torch.stack(score_tokens(logits.flatten(0, 1)[rows], tokens, kept, **settings))
            return
        scores: list[Tensor] = []

        def forward(project: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
            def logits_of(chunk: Tensor) -> Tensor:
                return self._scale_and_cap(project(chunk))

            predicting = hidden.flatten(0, 1)[rows]
            vocab_size = len(self._module.weight)
            scores.append(score_in_chunks(predicting, tokens, logits_of, kept, vocab_size=vocab_size, **settings))
            return scores[-1]

        with self._replace_forward(forward):
            yield lambda _: scores[-1]

    def _scale_and_cap(self, logits: Tensor) -> Tensor:
        if self._scale != 1:
            logits = logits * self._scale
        return logits if self._cap is None else torch.tanh(logits / self._cap) * self._cap

    @contextmanager
    def _replace_forward(self, forward: Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]) -> Iterator[None]:
        own = self._module.forward
        self._module.forward = partial(forward, own)
        try:
            yield
        finally:
            self._module.forward = own

    def _calibrate(self) -> bool:
        """Measure how the family scales and caps its logits, and return whether chunks then give its own scores."""
        tokens = torch.arange(4, device=self._model.device)

        def logits() -> Tensor:
            result: Tensor = self._model(input_ids=tokens[None], use_cache=False).logits
            return result

        expected = torch.stack(score_tokens(logits()[0], tokens, **self._settings))
        try:
            with self._replace_forward(lambda _, hidden: torch.tensor([[[_SMALL, _LARGE]]], device=hidden.device)):
                small, large = logits().flatten().tolist()
            self._scale = small / _SMALL
            self._cap = large if large < self._scale * _LARGE / 2 else None
            with self.scoring(tokens, tokens) as scores:
                found = scores(logits())
        except (RuntimeError, ValueError, IndexError, TypeError, AttributeError):  # The family needs real logits.
            return False
        tolerance = 1e-4 if self._model.dtype == torch.float32 else 0.05
        return torch.allclose(found, expected, rtol=tolerance, atol=tolerance)
