"""Sharing out a published model's tensors among its weight files."""

import math
import re
from dataclasses import dataclass
from itertools import groupby

from consumers.trainer.state.base_weights import BaseWeights
from schemas.model.stored_tensors import SINGLE_FILE

_LAYER = re.compile(r".*?\.\d+\.")
_SMALLEST_SHARE = 1 / 16
"""The smallest share of a full file into which a model is cut only to give more ranks a file to write."""


@dataclass(frozen=True, eq=False)
class WeightFile:
    name: str
    held: list[str]
    """The names of its tensors that come from the model."""
    carried: list[str]
    """The names of those that are carried over from the base."""


@dataclass(frozen=True)
class _Piece:
    """Tensors that must be in one file."""

    held: list[str]
    carried: list[str]
    size: int


def plan_files(
    sizes: dict[str, int], frozen: set[str] | None, base: BaseWeights, file_bytes: int, ranks: int
) -> tuple[list[WeightFile], list[WeightFile]]:
    """Return the files that change from step to step, and those that do not. Rank `r` writes `files[r::ranks]` of each.

    `sizes` has the bytes of each of the model's tensors, and `frozen` names those that never change. If it is None,
    nothing is set apart, not even what is carried over.
    """

    def piece_of(names: list[str]) -> _Piece:
        return _Piece(names, [], sum(sizes[name] for name in names))

    changing: list[_Piece] = []
    unchanging = [_Piece([], [name], size) for name, size in base.carried.items()]
    for _, layer in groupby(sizes, key=_layer_of):
        trained, fixed = _split_layer(list(layer), frozen or set(), base)
        if trained:
            changing.append(piece_of(trained))
        if fixed:
            unchanging.append(piece_of(fixed))
    if frozen is None:
        changing, unchanging = changing + unchanging, []

    first, second = _balance(changing, file_bytes, ranks), _balance(unchanging, file_bytes, ranks)
    files = [
        WeightFile(
            _file_name(number, len(first) + len(second)),
            held=[name for piece in pieces for name in piece.held],
            carried=[name for piece in pieces for name in piece.carried],
        )
        for number, pieces in enumerate(first + second, start=1)
    ]
    return files[: len(first)], files[len(first) :]


def _layer_of(name: str) -> str:
    """Return the prefix that a layer's tensors share, such as `model.layers.3.`, or else the whole name."""
    match = _LAYER.match(name)
    return match[0] if match else name


def _split_layer(names: list[str], frozen: set[str], base: BaseWeights) -> tuple[list[str], list[str]]:
    """Return a layer's changing tensors and its frozen ones. All change if one stored tensor is made of both kinds."""
    trained, fixed = [name for name in names if name not in frozen], [name for name in names if name in frozen]
    if trained and fixed and not base.are_stored_apart(trained, fixed):
        return names, []
    return trained, fixed


def _balance(pieces: list[_Piece], file_bytes: int, ranks: int) -> list[list[_Piece]]:
    """Group the pieces into files of about equal size, with as many files for each rank that writes."""
    total = max(sum(piece.size for piece in pieces), 1)
    writers = min(ranks, math.ceil(total / (file_bytes * _SMALLEST_SHARE)))
    count = min(writers * math.ceil(total / (file_bytes * writers)), len(pieces))
    files: list[list[_Piece]] = [[] for _ in range(count)]
    sizes = [0] * count
    for piece in sorted(pieces, key=lambda piece: -piece.size):
        smallest = sizes.index(min(sizes))
        files[smallest].append(piece)
        sizes[smallest] += piece.size
    return files


def _file_name(number: int, count: int) -> str:
    return SINGLE_FILE if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
