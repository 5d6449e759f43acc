"""A task's values as JSON, for recording them."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec


def as_json(value: object) -> Any:
    """Return `value` as a JSON value. It can be any object, and one that JSON cannot hold becomes its `repr`."""
    try:
        plain = msgspec.to_builtins(value, enc_hook=lambda each: each.tolist())
        return json.loads(json.dumps(plain, allow_nan=False))
    except Exception:
        return _repr(value)


def fields_as_json(fields: object) -> Any:
    """`as_json` for each of a task's fields, so that one odd value does not turn the whole row into text."""
    if isinstance(fields, Mapping):
        return {str(name): as_json(value) for name, value in fields.items()}
    return as_json(fields)


def _repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)
