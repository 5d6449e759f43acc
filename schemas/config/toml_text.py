"""Parses TOML within limits on its size and nesting, and explains the mistakes that cannot be seen in an editor."""

import re
import tomllib
import unicodedata
from typing import Any

from schemas.nesting import MAX_DEPTH, nests_too_deeply

MAX_TOML_BYTES = 4 << 20
MAX_DIGITS = 38
MAX_TABLES = 100_000

# A string that is never closed matches too, which keeps the search linear.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]++|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']++|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]++|\\.)*+"?'
    r"|'[^'\n]*+'?|#[^\n]*+",
    re.DOTALL,
)
_LONG_DOTTED_KEY = re.compile(rf"(?:\.[ \t]*+[\w-]++[ \t]*+){{{MAX_DEPTH}}}")
_OPENS_A_TABLE = re.compile(r"[\[{]|\.(?![0-9][\w+-]*+\s*+[,\]])")
"""Each bracket, and each dot but those of an array's floats."""
_TOO_DEEP = f"tables and arrays nest more than {MAX_DEPTH} deep"
_TOO_MANY_DIGITS = f"an integer has more than {MAX_DIGITS} digits"


class NotToml(ValueError):
    """The text breaks TOML's syntax."""


class PastLimit(ValueError):
    """The text or the table is larger or deeper than a config may be."""


def parse_toml(text: str) -> dict[str, Any]:
    """Parse `text`. Raises `NotToml` or `PastLimit`."""
    if len(text) > MAX_TOML_BYTES:
        raise PastLimit(f"it is larger than {MAX_TOML_BYTES >> 20} MiB")
    # tomllib's time and memory grow with the square of a dotted key's length, so that is checked first.
    syntax = _without_strings_and_comments(text)
    if key := _LONG_DOTTED_KEY.search(syntax):
        raise PastLimit(f"{_TOO_DEEP} (at line {_line_of(key)})")
    if len(_OPENS_A_TABLE.findall(syntax)) > MAX_TABLES:
        raise PastLimit(f"it has more than {MAX_TABLES} tables and arrays")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise NotToml(_hidden_cause(syntax) or f"{error!s:.300}") from None
    except RecursionError:
        raise PastLimit(_TOO_DEEP) from None
    except ValueError:  # Python refuses to convert thousands of digits.
        raise PastLimit(_TOO_MANY_DIGITS) from None
    check_table(table)
    return table


def check_table(table: dict[str, Any]) -> None:
    """Raise `PastLimit` if `table` nests too deeply or holds an enormous integer."""
    if nests_too_deeply(table):
        raise PastLimit(_TOO_DEEP)
    for key, value in table.items():
        _check_integers(key, value)


def _check_integers(key: str, value: Any) -> None:
    if isinstance(value, dict):
        for name, inner in value.items():
            _check_integers(f"{key:.200}.{name}", inner)
    elif isinstance(value, list):
        for item in value:
            _check_integers(key, item)
    elif isinstance(value, int) and abs(value) >= 10**MAX_DIGITS:
        raise PastLimit(f"{_TOO_MANY_DIGITS} (at {key:.200})")


def _without_strings_and_comments(text: str) -> str:
    """Replace each string by a letter, and remove each comment. Everything else stays on its line."""
    return _STRING_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "s" + "\n" * found[0].count("\n"), text)


def _hidden_cause(syntax: str) -> str | None:
    """Name what copying from a web page or a document leaves behind, for which tomllib says only "Invalid value"."""
    if fence := re.search(r"^[ \t]*```", syntax, re.MULTILINE):
        return f"line {_line_of(fence)} is a Markdown code fence; remove it"
    # Letters are left to tomllib: they are a string that lacks its quotes.
    if found := re.search(r"[^\x00-\x7f\w]", syntax):
        name = f"U+{ord(found[0]):04X} {unicodedata.name(found[0], '')}".strip()
        return (
            f"line {_line_of(found)} has the character {name} outside a string; retype it with plain spaces and quotes"
        )
    return None


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1
