"""Writes docs/config.md from the config's models: `python scripts/config_reference.py`."""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from schemas.config import limits, toml_text
from schemas.config.deployment import MAX_ENGINES
from schemas.config.run import RunConfig
from schemas.config.section import LONGEST_TIME_S, Section
from schemas.nesting import MAX_DEPTH

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_INTRODUCTION = f"""# Config

A config is a TOML file. `--set KEY=VALUE` overrides any key; the value is read as TOML, or else as text. A key that is
not listed here is an error. A relative path is looked for beside the config file, and then in the working directory.
Your own code is named as `module:name` or `path/to/file.py:name`.

For the usual keys of verl, prime-rl, slime and TRL, the error gives rollbus's key or says "not supported". So
`--set actor_rollout_ref.rollout.n=8` answers `set rollouts.group_size`.

`python scripts/config_reference.py` writes this page from the models in `schemas/config/`.

## Limits

A number is never `true`, `false`, `nan` or `inf`. A key's row gives its range where that is narrower than these.

| What | Limit |
|---|---|
| a whole number | at most 2^63 - 1; `seed` may reach 2^64 - 1 |
| a time, whose key ends in `_s` | at least {limits.SHORTEST_TIME_S:g}; one above {LONGEST_TIME_S:g}, which is 31 years, counts as that |
| any other number | 0, or of a size from {limits.SMALLEST:g} to {limits.LARGEST:g}; the thresholds `max_grad_norm`, `max_mismatch_kl`, `easy_reward`, `hard_reward` and `pass_threshold` take any size |
| engines in a deployment | {MAX_ENGINES:,} |
| the file, or the value of a `--set` | {toml_text.MAX_TOML_BYTES >> 20} MiB, {toml_text.MAX_TABLES:,} tables and arrays, nested {MAX_DEPTH} deep, and integers of {toml_text.MAX_DIGITS} digits |
| the config with every default written out | {limits.MAX_CONFIG_BYTES:,} bytes |
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, *_section(RunConfig, "", "", {})])


def _section(model: type[Section], name: str, about: str, seen: dict[type[Section], str]) -> Iterator[str]:
    yield (f"## `[{name}]`\n" if name else "## Top level\n") + (f"\n{about}\n" if about else "")
    if seen.setdefault(model, name) != name:
        yield f"The keys are those of `[{seen[model]}]`.\n"
        return
    texts = _descriptions(model)
    sections = {key: list(_sections_in(field.annotation)) for key, field in model.model_fields.items()}
    rows = [
        _row(key, field, texts[key] + _range(f"{name}.{key}", field))
        for key, field in model.model_fields.items()
        if not sections[key]
    ]
    if rows:
        yield "\n".join(["| Key | Default | |", "|---|---|---|", *rows, ""])
    for key, members in sections.items():
        suffix = ".NAME" if get_origin(model.model_fields[key].annotation) is dict else ""
        for member in members:
            yield from _section(member, f"{name}.{key}{suffix}".lstrip("."), texts.get(key, ""), seen)


def _row(key: str, field: FieldInfo, text: str) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    written = json.dumps(value).replace('": ', '" = ')
    default = "required" if field.is_required() else "unset" if value is None else f"`{written}`"
    if get_origin(field.annotation) is Literal:
        text += " One of: " + ", ".join(f"`{choice}`" for choice in get_args(field.annotation)) + "."
    return f"| `{key}` | {default} | {text} |"


def _range(key: str, field: FieldInfo) -> str:
    """A sentence with the key's range, if that says more than that it is positive or not negative."""
    rules = field.metadata or [
        rule for member in get_args(field.annotation) for info in get_args(member)[1:] for rule in _rules(info)
    ]
    bounds = {name: getattr(rule, name) for rule in rules for name in _BOUNDS if hasattr(rule, name)}
    if key in limits.LOWEST:
        bounds = {"ge": limits.LOWEST[key]}
    if key in limits.HIGHEST:
        bounds = {"le": limits.HIGHEST[key]}
    words = [f"{_BOUNDS[name]} {bound:,}" for name, bound in bounds.items() if bound]
    return f" {' and '.join(words).capitalize()}." if words else ""


def _rules(annotation: Any) -> list[Any]:
    return annotation.metadata if isinstance(annotation, FieldInfo) else [annotation]


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if inspect.isclass(annotation) and issubclass(annotation, Section):
        yield annotation
    for member in get_args(annotation):
        yield from _sections_in(member)


def _descriptions(model: type[Section]) -> dict[str, str]:
    """The string that follows each field in the source."""
    texts = {}
    for parent in model.__mro__[: model.__mro__.index(Section)]:
        (definition,) = ast.parse(inspect.getsource(parent)).body
        for field, following in pairwise(definition.body):  # type: ignore[attr-defined]
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                texts[ast.unparse(field.target)] = ast.literal_eval(following.value)
    return texts


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
