"""Writes docs/config.md from the config's models: `python scripts/config_reference.py`."""

import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from schemas.config import limits, toml_text
from schemas.config.deployment import MAX_ENGINES
from schemas.config.run import RunConfig
from schemas.config.section import LONGEST_TIME_S, Section
from schemas.nesting import MAX_DEPTH
from scripts.docstrings import class_definition, described_assignments

PAGE = Path(__file__).parents[1] / "docs" / "config.md"
_BOUNDS = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
_INTRODUCTION = """# Config

This page lists every config key, with its default. [Migrating](migrating.md) translates the keys of verl, prime-rl and
TRL, and `examples/` has whole configs to start from.

A config is a TOML file, and only `model.name` and an environment are needed to train:

```toml
model.name = "ibm-granite/granite-3.1-1b-a400m-instruct"

[env.mine]
tasks = "tasks.jsonl"
```

- `--set KEY=VALUE` overrides a key on the command line, as in `--set trainer.lr=2e-6`. The value is read as TOML, or
  else as text.
- A key that is not listed here is an error. If the key is a usual one of verl, prime-rl, slime or TRL, the error names
  rollbus's key or says "not supported".
- A relative path is looked for beside the config file, and then in the working directory.
- Your own function or class is named as `module:name` or `path/to/file.py:name`.
- A key that ends in `_s` is a time in seconds.

The descriptions use these terms, and the [glossary](architecture.md#glossary) has more:

| Term | Meaning |
|---|---|
| task, rollout, group | one prompt with what its reward needs; one attempt at a task; all attempts at a task that are compared with each other |
| sample | one unbroken token sequence of a rollout. A rollout is one sample unless its history was rewritten between turns. |
| step | training on one batch of groups, which gives the engines one new version of the weights |
| lag | staleness: how many steps older the weights that sampled a group are than the weights that train on it |
| engine, rank | one inference server; one process of the trainer |
| routes | the experts that each token went through in a mixture-of-experts (MoE) model |
"""
_LIMITS = f"""## Limits

These limits apply to every key, besides any range in the key's own row. A number is never `true`, `false`, `nan` or `inf`.

| Value | Limit |
|---|---|
| an integer | at most 2^63 - 1, except that `seed` may reach 2^64 - 1 |
| a time in seconds | at least {limits.SHORTEST_TIME_S:g}. A time above {LONGEST_TIME_S:g}, which is 31 years, is lowered to that. |
| any other number | 0, or of a magnitude from {limits.SMALLEST:g} to {limits.LARGEST:g}. The thresholds `max_grad_norm`, `max_mismatch_kl`, `easy_reward`, `hard_reward` and `pass_threshold` may have any magnitude. |
| the number of engines in a deployment | at most {MAX_ENGINES:,} |
| the config file, or the value of one `--set` | at most {toml_text.MAX_TOML_BYTES >> 20} MiB, {toml_text.MAX_TABLES:,} tables and arrays, {MAX_DEPTH} levels of nesting, and {toml_text.MAX_DIGITS} digits in an integer |
| the config with every default written out | at most {limits.MAX_CONFIG_BYTES:,} bytes |

`python scripts/config_reference.py` writes this page from the descriptions in `schemas/config/`.
"""


def reference() -> str:
    return "\n".join([_INTRODUCTION, _contents(), *_section([RunConfig], "", "", {}), _LIMITS])


def _contents() -> str:
    names = [name for _, name, _ in _subsections(RunConfig, "")]
    links = [f"[`{name}`](#{name.replace('.', '').lower()})" for name in names]
    return "Sections: " + ", ".join(links) + ".\n"


def _section(models: list[type[Section]], name: str, about: str, seen: dict[type[Section], str]) -> Iterator[str]:
    """Yield a section and those within it. It has several models if its `type` key chooses between them."""
    yield f"## `[{name}]`\n\n{about}\n" if name else "## Top level\n"
    for model in models:
        if seen.setdefault(model, name) != name:
            yield f"The keys are those of `[{seen[model]}]`.\n"
            continue
        if len(models) > 1:
            (kind,) = get_args(model.model_fields["type"].annotation)
            yield f'With `type = "{kind}"`:\n'
        texts = _descriptions(model)
        rows = [
            _row(key, field, texts[key] + _range(f"{name}.{key}", field))
            for key, field in model.model_fields.items()
            if not any(_sections_in(field.annotation))
        ]
        yield "\n".join(["| Key | Default | Meaning |", "|---|---|---|", *rows, ""])
        for key, inner_name, inner_models in _subsections(model, name):
            yield from _section(inner_models, inner_name, texts[key], seen)


def _subsections(model: type[Section], name: str) -> Iterator[tuple[str, str, list[type[Section]]]]:
    """Yield the key, the full name and the models of each section directly within the section `name`."""
    for key, field in model.model_fields.items():
        if models := list(_sections_in(field.annotation)):
            suffix = ".NAME" if get_origin(field.annotation) is dict else ""
            yield key, f"{name}.{key}{suffix}".lstrip("."), models


def _row(key: str, field: FieldInfo, text: str) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    written = json.dumps(value).replace('": ', '" = ')
    default = "required" if field.is_required() else "unset" if value is None else f"`{written}`"
    choices = [f"`{choice}`" for choice in _choices(field.annotation)]
    if len(choices) > 1 and not all(choice in text for choice in choices):
        text += f" One of: {', '.join(choices)}."
    return f"| `{key}` | {default} | {text} |"


def _choices(annotation: Any) -> list[str]:
    """The values of a key that takes one of a fixed list, whether or not the key may be left unset."""
    members = get_args(annotation) if type(None) in get_args(annotation) else [annotation]
    return [choice for member in members if get_origin(member) is Literal for choice in get_args(member)]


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
    parents = reversed(model.__mro__[: model.__mro__.index(Section)])
    return {key: text for parent in parents for key, _, text in described_assignments(class_definition(parent).body)}


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
