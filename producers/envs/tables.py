"""Reads rows from JSON, CSV and Parquet files. Each row comes with its place in the file, for error messages."""

import csv
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from schemas.errors import ConfigError
from schemas.nesting import MAX_DEPTH, nests_too_deeply

Rows = Iterator[tuple[str, Any]]
MAX_COLUMNS = 16_384
"""As many as a spreadsheet has."""
MAX_PARQUET_ROWS = 100_000_000
"""Parquet can hold billions of equal rows in a few kilobytes."""
_DELIMITERS = ",;\t|"
_ROWS_ABOVE_A_HEADER = 20
_NOT_JSON_WHITESPACE = re.compile(r"[^ \t\n\r]")
_LINE = re.compile(r".*\n|.+")
_FENCE = "```"
_OPENING_FENCE = re.compile(r"\s*+(```[\w ]*+)\n")
_REMOVE_FENCE = "a Markdown code fence with text around it; keep only what is inside the fence"


def read_rows(path: Path, *, column: str) -> Rows:
    """Read a file by its suffix. The header of a CSV or TSV file is its first row that has `column`."""
    kind = path.suffix.lower()
    try:
        if kind == ".parquet":
            return _parquet(path)
        if kind in (".csv", ".tsv"):
            return _delimited(path, _read_text(path), column)
        if kind in (".json", ".jsonl", ".ndjson"):
            return _json(path, _read_text(path))
    except OSError as error:
        raise ConfigError(f"cannot read the tasks in {path}: {error.strerror or error}") from None
    except MemoryError:
        raise ConfigError(f"{path}: its tasks do not fit in memory") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None
    raise ConfigError(f"{path}: tasks come from a .jsonl, .json, .csv, .tsv or .parquet file")


def same_name(found: str, wanted: str) -> bool:
    return found.strip().casefold() == wanted.strip().casefold()


def _read_text(path: Path) -> str:
    """Read a text file, less a Markdown code fence around all of it. Every line keeps its number."""
    text = path.read_text(encoding="utf-8-sig")
    if opening := _OPENING_FENCE.match(text):
        inside, _, last_line = text[opening.end(1) :].rstrip().rpartition("\n")
        if last_line.strip() == _FENCE:
            return text[: opening.start(1)] + inside
    return text


def _checked(rows: Iterable[tuple[str, Any]]) -> Rows:
    for place, row in rows:
        if isinstance(row, dict) and len(row) > MAX_COLUMNS:
            raise ConfigError(f"{place}: more than {MAX_COLUMNS} columns")
        if nests_too_deeply(row):
            raise ConfigError(f"{place}: lists and objects nest more than {MAX_DEPTH} deep")
        yield place, row


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _json(path: Path, text: str) -> Rows:
    """Read JSON Lines, a JSON list, or a list under a single key, by parsing the text as a series of values."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values = []
    line, start, end = 1, 0, 0
    while next_value := _NOT_JSON_WHITESPACE.search(text, end):
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {error.lineno}: {_not_json(error)}") from None
        except RecursionError:
            raise ConfigError(f"{path}, line {line}: lists and objects nest more than {MAX_DEPTH} deep") from None
        except ValueError as error:
            raise ConfigError(f"{path}, line {line}: {error}") from None
        values.append((f"{path}, line {line}", value))
    only = values[0][1] if len(values) == 1 else None
    if isinstance(only, dict) and len(only) == 1 and path.suffix.lower() == ".json":
        (only,) = only.values()
    if isinstance(only, list):
        return _checked((f"{path}, item {number}", item) for number, item in enumerate(only, start=1))
    return _checked(values)


def _not_json(error: json.JSONDecodeError) -> str:
    """Describe a syntax error. For the usual ones, Python says only what it expected."""
    rest = error.doc[error.pos : error.pos + len(_FENCE)]
    if rest == _FENCE:
        return _REMOVE_FENCE
    if rest.startswith(("//", "/*", "#")):
        cause = "JSON has no comments"
    elif rest.startswith(("]", "}")) and error.doc[: error.pos].rstrip().endswith(","):
        cause = "a comma must not come last"
    elif rest and not rest[0].isascii():
        cause = f"U+{ord(rest[0]):04X} {unicodedata.name(rest[0], 'character')} outside a string"
    else:
        cause = error.msg
    return f"not JSON ({cause}, column {error.colno})"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise ValueError(f"the key {_repeated(name for name, _ in pairs)!r:.80} appears twice")
    return table


def _delimited(path: Path, text: str, column: str) -> Rows:
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}: a NUL character, as in a file that is not UTF-8; save it as UTF-8")
    csv.field_size_limit(1 << 30)
    skipped, delimiter, header = _find_header(path, text, column)
    names = [name.strip() for name in header]
    if repeated := _repeated(filter(None, names)):
        raise ConfigError(f"{path}, line {skipped}: the column {repeated!r:.80} appears twice")
    # A spreadsheet pads its header.
    width = max((place for place, name in enumerate(names, start=1) if name), default=0)
    reader = csv.reader(islice(_lines(text), skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ConfigError(f"{place}: {error}; check its quotes") from None
        if any(cells[width:]):
            raise ConfigError(f"{place}: {len(cells)} cells under {width} columns; quote text that holds {delimiter!r}")
        if any(cells) and cells != names:  # Joined files repeat their header.
            yield place, {name: cell or None for name, cell in zip(names, cells, strict=False) if name}


def _lines(text: str) -> Iterator[str]:
    """Each line with its newline. `io.StringIO` would copy the text at four bytes a character."""
    return (line[0] for line in _LINE.finditer(text))


def _find_header(path: Path, text: str, column: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter and its cells."""
    lines = text.split("\n", _ROWS_ABOVE_A_HEADER)[:_ROWS_ABOVE_A_HEADER]
    wanted = (column, column.partition(".")[0] or column)
    for number, line in enumerate(lines, start=1):
        if line.lstrip().startswith(_FENCE):  # Its closing line would be read as a task.
            raise ConfigError(f"{path}, line {number}: {_REMOVE_FENCE}")
        for delimiter in "\t" + _DELIMITERS if path.suffix.lower() == ".tsv" else _DELIMITERS:
            if line.count(delimiter) >= MAX_COLUMNS:
                if wanted[1].casefold() in line.casefold():
                    raise ConfigError(f"{path}, line {number}: more than {MAX_COLUMNS} columns")
                continue
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if any(same_name(cell, name) for cell in cells for name in wanted):
                return number, delimiter, cells
    raise ConfigError(f"{path}, line 1: no column {column!r} (prompt_column) in the header {lines[0]!r:.200}")


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet  # Other formats need not pay for this import.

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            if (count := table.metadata.num_rows) > MAX_PARQUET_ROWS:
                raise ConfigError(f"{path} has {count} rows, and the limit is {MAX_PARQUET_ROWS}")
            if repeated := _repeated(table.schema_arrow.names):
                raise ConfigError(f"{path}: the column {repeated!r:.80} appears twice")
            rows = table.read().to_pylist()
    except MemoryError:
        raise
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:  # The last two are for text and dates.
        cause = " ".join(str(error).split())
        raise ConfigError(f"{path} is not a Parquet file that can be read: {cause:.300}") from None
    return _checked((f"{path}, row {number}", row) for number, row in enumerate(rows, start=1))
