"""`metrics.jsonl`, which has one line for each trained step."""

import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from schemas.runtime.files import writing

_BLOCK_BYTES = 64 << 10


class _Line(msgspec.Struct):
    step: int


def append_line(path: Path, values: Mapping[str, float | None]) -> dict[str, float | None]:
    """Append a step's line, and return it as written. JSON has no NaN, so such a value becomes None."""
    line = {key: value if value is not None and math.isfinite(value) else None for key, value in values.items()}
    with writing(path), path.open("ab") as file:
        file.write(msgspec.json.encode(line) + b"\n")
    return line


def cut_after(path: Path, step: int) -> None:
    """Cut off the lines after that of `step`, reading only those. They may be torn, as only a checkpoint syncs the file."""
    if not path.exists():
        return
    with writing(path), path.open("r+b") as file:
        ends = (end for end, line in _lines_backwards(file) if 0 < _step_of(line) <= step)
        file.truncate(next(ends, 0))


def last_step(path: Path) -> int:
    """The step of the last whole line, or 0."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return next(filter(None, (_step_of(line) for _, line in _lines_backwards(file))), 0)
    return 0


def _lines_backwards(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield each line that has its newline, last first, with the offset after that newline."""
    position = file.seek(0, os.SEEK_END)
    end: int | None = None
    parts: list[bytes] = []
    while position:
        start = max(position - _BLOCK_BYTES, 0)
        file.seek(start)
        block, position = file.read(position - start), start
        while (newline := block.rfind(b"\n")) >= 0:
            if end is not None:
                yield end, b"".join([block[newline + 1 :], *reversed(parts)])
            end, parts, block = start + newline + 1, [], block[:newline]
        if end is not None:
            parts.append(block)
    if end is not None:
        yield end, b"".join(reversed(parts))


def _step_of(line: bytes) -> int:
    try:
        return msgspec.json.decode(line, type=_Line).step
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return 0
