"""A checksum of each task's prompt, answer and fields, from which a resume tells exactly which tasks have changed."""

import dataclasses
import json
import re
from array import array
from collections.abc import Mapping, Sequence, Set
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from producers.envs.api import Task

PARTS = ("prompts", "answers", "fields")
UNREAD = 0
"""The digest of a task that could not be read. It counts as equal to any other."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_DEPTH = 50

Digests = NDArray[np.uint64]
"""One for each task, in order."""


def digest_tasks(tasks: Sequence[Task]) -> dict[str, Digests]:
    """Checksum every task, by part. The results are the same in every process and on every machine."""
    digests = array("Q")
    for index in range(len(tasks)):
        digests.extend(_digest_task(tasks, index))
    by_task = np.asarray(digests, dtype="<u8").reshape(-1, len(PARTS))
    return {part: by_task[:, column].copy() for column, part in enumerate(PARTS)}


def summary(digests: Digests) -> str:
    return xxh3_64_hexdigest(digests.tobytes())


def _digest_task(tasks: Sequence[Task], index: int) -> list[int]:
    try:
        task = tasks[index]
        # An environment may bring a class of its own, which needs only a prompt.
        return [_digest(part) for part in (task.prompt, getattr(task, "answer", None), getattr(task, "fields", None))]
    except Exception:  # It is loaded only when asked for. A worker drops its group, and names the error.
        return [UNREAD] * len(PARTS)


def _digest(value: Any) -> int:
    if isinstance(value, str):
        return xxh3_64_intdigest(value.encode(errors="surrogatepass"), seed=1)
    try:
        return xxh3_64_intdigest(_ENCODER.encode(value).encode())
    except (TypeError, ValueError, RecursionError):  # Huge integers, cycles, or keys that are neither text nor numbers.
        return xxh3_64_intdigest(_spell(value, ()).encode())


def _contents(value: Any) -> Any:
    """What counts of an object that is not plain data. Of one that does not show its contents, only its kind does."""
    if isinstance(value, Set):
        return sorted(_spell(item, ()) for item in value)
    if isinstance(value, bytes):
        return {"bytes": xxh3_64_hexdigest(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, PurePath):
        return value.name  # Inputs may move.
    if isinstance(value, BaseModel | Mapping):
        return dict(value)
    if callable(value) and hasattr(value, "__name__"):
        return str(value.__name__)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence):
        return list(value)
    shown = repr(value)
    return type(value).__name__ if shown == object.__repr__(value) else _ADDRESS.sub("", shown)


def _spell(value: Any, outer: tuple[int, ...]) -> str:
    """Write any value as ASCII text. `outer` has the ids of the objects that hold it."""
    if value is None or isinstance(value, str | bytes | bool | float):
        return ascii(value)
    if isinstance(value, int):
        return hex(value)
    if id(value) in outer or len(outer) > _MAX_DEPTH:
        return "..."
    outer = (*outer, id(value))
    if isinstance(value, dict):
        items = sorted(f"{_spell(key, outer)}:{_spell(item, outer)}" for key, item in value.items())
        return "{" + ",".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(_spell(item, outer) for item in value) + "]"
    return _spell(_contents(value), outer)


_ENCODER = json.JSONEncoder(sort_keys=True, default=_contents)
