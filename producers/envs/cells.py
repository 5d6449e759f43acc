"""Finds a value in a task's row, by a column's name or a dotted path such as `reward_model.ground_truth`."""

import ast
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from producers.envs.tables import same_name
from schemas.errors import ConfigError
from schemas.nesting import nests_too_deeply

MAX_PYTHON_LITERAL = 1_000_000
"""In characters. Python's parser can take 300 bytes for each."""
_PYTHON_MESSAGES = re.compile(r"\[\s*\{")


class MissingColumn(LookupError):
    """A row lacks a column. The message lists the columns that it has."""


def read_cell(row: Mapping[str, Any], column: str, _parent: str = "") -> Any:
    """Return the value at `column`, or None if it is empty. Raises `MissingColumn`.

    A column whose own name has a dot is preferred to a path.
    """
    if (name := _find_name(row, column)) is not None:
        value = row[name]
        return None if isinstance(value, float) and math.isnan(value) else value
    first, _, rest = column.partition(".")
    if rest and (name := _find_name(row, first)) is not None:
        if row[name] is None:
            return None
        if (inner := _as_mapping(row[name])) is not None:
            return read_cell(inner, rest, f"{_parent}{name}.")
    raise MissingColumn(", ".join(f"{_parent}{name}" for name in row)[:500] or "nothing")


def cell_or_none(row: Mapping[str, Any], column: str) -> Any:
    try:
        return read_cell(row, column)
    except MissingColumn:
        return None


def parse_list(cell: str, place: str) -> Any:
    """Parse text that holds JSON, or a list of objects as pandas writes one. None if it holds neither."""
    cell = cell.strip()
    if (value := _from_json(cell)) is not None or not _PYTHON_MESSAGES.match(cell):
        return value
    if len(cell) > MAX_PYTHON_LITERAL and "'role'" in cell:
        raise ConfigError(
            f"{place}: messages in Python's syntax have at most {MAX_PYTHON_LITERAL} characters; use JSON"
        )
    if len(cell) <= MAX_PYTHON_LITERAL:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
    return None if nests_too_deeply(value) else value


def _from_json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        if not nests_too_deeply(value := json.loads(text)):
            return value
    return None


def _find_name(row: Mapping[str, Any], column: str) -> str | None:
    return column if column in row else next((name for name in row if same_name(str(name), column)), None)


def _as_mapping(value: Any) -> Mapping[str, Any] | None:
    """Read an object, Arrow's map type, or an object that a table's cell holds as JSON."""
    if isinstance(value, str):
        value = _from_json(value)
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        return dict(value)
    return value if isinstance(value, Mapping) else None
