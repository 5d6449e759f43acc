"""From a TOML file and `--set` overrides to a checked config, and back."""

from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from schemas.config.run import RunConfig
from schemas.config.toml_text import MAX_TOML_BYTES, NotToml, PastLimit, check_table, parse_toml
from schemas.config.unknown_keys import describe_unknown
from schemas.errors import ConfigError

_PROBLEMS_IN_A_LINE = 3
_PROBLEMS_SHOWN = 100
_LONGEST_PROBLEM = 500


def load_config(path: Path, overrides: Sequence[str] = (), *, evaluating: bool = False) -> RunConfig:
    """Read `path`, apply `KEY=VALUE` overrides, and check the result. Raises `ConfigError`.

    With `evaluating`, the result is what `rollbus eval` makes of it: see `RunConfig.for_evaluation`.
    """
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None
    return parse_config(text, path, overrides, evaluating=evaluating)


def parse_config(text: str, path: Path, overrides: Sequence[str] = (), *, evaluating: bool = False) -> RunConfig:
    """`load_config`, for TOML that has been read from `path` already."""
    try:
        table = parse_toml(text)
    except NotToml as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    except PastLimit as error:
        raise ConfigError(f"{path} cannot be a config: {error}") from None
    for override in overrides:
        try:
            _apply(table, override)
        except PastLimit as error:
            raise ConfigError(f"--set {override.partition('=')[0]:.200}: {error}") from None
    try:
        config = RunConfig.model_validate(table, context={"base": path.resolve().parent, "evaluating": evaluating})
    except ValidationError as error:
        problems = _list_problems(error, table)
        separator = "; " if len(problems) <= _PROBLEMS_IN_A_LINE else "\n  "
        raise ConfigError(f"{path}: " + separator.join(problems)) from None
    return config.for_evaluation() if evaluating else config


def dump_config(config: RunConfig) -> str:
    """TOML that `load_config` reads back to an equal config, from any directory."""
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True))


def dump_shareable_config(config: RunConfig) -> str:
    """`dump_config` without the keys where passwords are usually kept: URLs of brokers, variables and shell commands."""
    variables = {"env": True, "prefill": {"env"}, "decode": {"env"}}
    private: Any = {"bus": {"url"}, "slurm": {"setup"}, "inference": {"vllm": variables}}
    private["teacher"] = {"vllm": {"env"}}
    return tomli_w.dumps(config.model_dump(mode="json", exclude_none=True, exclude=private))


def _apply(table: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set takes KEY=VALUE, such as max_steps=10, not {override!r:.200}")
    if override.encode(errors="replace").decode() != override:
        raise ConfigError(f"--set {override!r:.200} is not UTF-8")
    *parents, last = key.strip().split(".")
    section = table
    for parent in parents:
        section = section.setdefault(parent, {})
        if not isinstance(section, dict):
            raise ConfigError(f"--set {key:.200}: {parent:.200} is a value, not a section")
    section[last] = _read_value(text)
    check_table(table)


def _read_value(text: str) -> Any:
    """Read one TOML value. Anything else is text, since the shell has taken a string's quotes."""
    try:
        table = parse_toml(f"value = {text}")
    except NotToml:
        return text
    return table["value"] if len(table) == 1 else text


def _list_problems(error: ValidationError, table: dict[str, Any]) -> list[str]:
    lines = (line for problem in error.errors() for line in _describe(problem, table))
    first = [line.replace("\n", "\\n") for line in islice(lines, _PROBLEMS_SHOWN)]  # A quoted key may hold one.
    shown = [line if len(line) <= _LONGEST_PROBLEM else f"{line[:200]} ... {line[-200:]}" for line in first]
    return list(dict.fromkeys(shown)) + (["and more"] if next(lines, None) else [])


def _describe(problem: ErrorDetails, table: dict[str, Any]) -> Iterable[str]:
    key = _key_as_written(problem, table)
    if problem["type"] == "extra_forbidden":
        return describe_unknown(key, problem["input"], table)
    if problem["type"] == "missing":
        return [f"{key} is required"]
    if problem["type"] == "value_error":
        return [(f"{key}: " if key else "") + str(problem["ctx"]["error"])]
    return [f"{key} = {problem['input']!r}: {problem['msg']}"]


def _key_as_written(problem: ErrorDetails, table: Any) -> str:
    """Pydantic's location, less the names that it inserts for the members of a union."""
    parts = []
    for depth, part in enumerate(problem["loc"], start=1):
        if isinstance(table, dict) and part in table:
            parts.append(str(part))
            table = table[part]
        elif problem["type"] == "missing" and depth == len(problem["loc"]):
            parts.append(str(part))
    return ".".join(parts)
