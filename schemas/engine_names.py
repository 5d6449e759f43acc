"""How a reply names the engine that sampled it. vLLM's environment imports this module too."""

import re

NAME_HEADER = "x-rollbus-engine"
"""In an admin call, the name that the engine has in the run. In a generated reply, the names of the engines behind it.

Those are separated by commas: the engine that sampled, and under prefill/decode then the one that ran the prompt.
"""
NAME_PATTERN = r"\A[A-Za-z0-9][A-Za-z0-9_.-]{0,39}\Z"
_MOST_NAMES = 2


def is_engine_name(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(NAME_PATTERN, text))


def read_engine_names(header: str) -> tuple[str, ...]:
    """Return the names in a reply's header. A malformed header names no engine, and the reply is as good without it."""
    names = tuple(header.split(",", _MOST_NAMES))
    return names if len(names) <= _MOST_NAMES and all(map(is_engine_name, names)) else ()
