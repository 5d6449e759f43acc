"""Writes docs/api.md from the source of the public names: `python scripts/api_reference.py`.

It reads the source and imports none of it, so that a signature shows its types as they were written, with no module paths.
"""

import ast
import copy
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from scripts.docstrings import described_assignments

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"

GUIDES = {
    "rollbus": "[Environments](environments.md) and [Rewards](rewards.md) show these names in use.",
    "rollbus.trainer": "[Training](training.md#a-trainer-of-your-own) and "
    "[`examples/own_trainer.py`](../examples/own_trainer.py) show these names in use.",
    "rollbus.routes": "[Routed experts](routed-experts.md) shows these names in use.",
}
"""The public modules, and where to learn to use each."""

INTERNAL_TYPES = {
    "Batching": "How the built-in trainer wants its micro-batches planned. Your own loop leaves it unset.",
    "Checksums": "The checksums of a directory's files, by path. Only `Exporter.snapshot` makes them.",
    "DifficultyConfig": "An [`[env.NAME.difficulty]`](config.md#envnamedifficulty) section of the config.",
    "GatheredBatch": "A micro-batch as numpy arrays. Only `TrainerSession` makes it.",
    "ParallelDims": "The built-in trainer's process groups. Your own loop leaves it unset.",
    "RunDir": "The paths of the run directory, such as `path` for the directory itself, and `frozen_weights`.",
    "SamplingConfig": "The [`[sampling]`](config.md#sampling) section of the config, which is `config.sampling`.",
    "UpdateSize": "One update's numbers of `micro_batches`, `loss_tokens` and `rollouts`.",
}
"""Types in public signatures that users never import, as those users need to know them."""

_CONFIG_SECTIONS = {"RunConfig": "config.md", "ModelConfig": "config.md#model", "LossConfig": "config.md#trainerloss"}
_INTRODUCTION = """# Python API

This page lists every public Python name. You need them only to write your own environment, reward, loss or training
loop; a run itself is started with the `rollbus` command and a [config](config.md). These names keep working in later
releases. Import them from the three modules below, since every other module is private.

The [glossary](architecture.md#glossary) defines terms such as group, sample, step and routes. A dataclass's fields are
listed in the order in which its constructor takes them.
"""
_FOOTER = "`python scripts/api_reference.py` writes this page from the docstrings.\n"

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Entry:
    """A public name, or a member of a public class."""

    name: str
    code: str
    """Its declaration, as in a stub file."""
    description: str
    is_property: bool = False
    attributes: list["Entry"] = field(default_factory=list)
    methods: list["Entry"] = field(default_factory=list)


def reference() -> str:
    parts = [_INTRODUCTION, _contents()]
    for module, guide in GUIDES.items():
        parts.append(f"## `{module}`\n\n{ast.get_docstring(_source(module))}\n\n{guide}\n")
        for entry in public_entries(module):
            parts += _entry_text(f"{module}.{entry.name}", entry)
    return _formatted("\n".join([*parts, _other_types_text(), _FOOTER]))


def public_entries(module: str) -> list[Entry]:
    """The names in the module's `__all__`, grouped by the file that defines them, in the order of that file."""
    found = []
    for name, origin in _origins(module).items():
        line, entry = _top_level(origin)[name]
        found.append(((origin, line), entry))
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def other_types() -> dict[str, str]:
    """Describe each of rollbus's own types that a public signature uses and that is not public itself."""
    public = {name: origin for module in GUIDES for name, origin in _origins(module).items()}
    described = {}
    for name, origin in public.items():
        _, entry = _top_level(origin)[name]
        for used in _names_in(entry) - public.keys():
            if used in _top_level(origin) and used not in INTERNAL_TYPES:
                _, alias = _top_level(origin)[used]
                described[used] = alias.description and f"`{alias.code.partition(' = ')[2]}`. {alias.description}"
            elif used in _top_level(origin) or used in _own_imports(origin):
                described[used] = INTERNAL_TYPES.get(used, "")
    return dict(sorted(described.items()))


# Reading the source.


def _path(module: str) -> Path:
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def _source(module: str) -> ast.Module:
    return ast.parse(_path(module).read_text(encoding="utf-8"))


def _own_imports(module: str) -> dict[str, str]:
    """The names that `module` imports from this project, with the module that each comes from."""
    imports = [node for node in ast.walk(_source(module)) if isinstance(node, ast.ImportFrom)]
    return {
        alias.name: node.module
        for node in imports
        if node.module and _path(node.module).exists()
        for alias in node.names
    }


def _origins(module: str) -> dict[str, str]:
    """The public names of `module`, with the module that defines each."""
    (names,) = [node.value for target, node, _ in described_assignments(_source(module).body) if target == "__all__"]
    assert names
    return {name: _own_imports(module)[name] for name in ast.literal_eval(names)}


@cache
def _top_level(module: str) -> dict[str, tuple[int, Entry]]:
    """What `module` defines, by name, with the line of each definition."""
    body = _source(module).body
    found = {
        name: (node.lineno, Entry(name, ast.unparse(node), text)) for name, node, text in described_assignments(body)
    }
    for node in body:
        if isinstance(node, ast.ClassDef):
            found[node.name] = node.lineno, _class_entry(node)
        elif isinstance(node, _Function):
            found[node.name] = node.lineno, _function_entry(node)
    return found


def _class_entry(node: ast.ClassDef) -> Entry:
    entry = Entry(node.name, "", ast.get_docstring(node) or "")
    functions = [each for each in node.body if isinstance(each, _Function)]
    constructor = next((each for each in functions if each.name == "__init__"), None)
    stub = copy.copy(node)
    stub.body = [_stub(constructor) if constructor else ast.Expr(ast.Constant(...))]
    if node.name in _CONFIG_SECTIONS:
        stub.bases = []
        entry.description += f"\n\nIts fields are the [config's keys]({_CONFIG_SECTIONS[node.name]})."
    else:
        entry.attributes += _attributes(node, constructor)
    entry.code = ast.unparse(stub)
    for function in functions:
        if function.name.startswith("_"):
            continue
        if "property" in map(ast.unparse, function.decorator_list):
            code = f"{function.name}: {ast.unparse(_stub(function).returns or ast.Name('Any'))}"
            entry.attributes.append(Entry(function.name, code, ast.get_docstring(function) or "", is_property=True))
        else:
            entry.methods.append(_function_entry(function))
    return entry


def _attributes(node: ast.ClassDef, constructor: _Function | None) -> Iterator[Entry]:
    """The public attributes that a class declares, and those that its constructor sets."""
    declared = set()
    for name, assignment, text in described_assignments(node.body):
        declared.add(name)
        if not name.startswith("_"):
            annotation = f": {ast.unparse(assignment.annotation)}" if isinstance(assignment, ast.AnnAssign) else ""
            default = f" = {ast.unparse(_default(assignment.value))}" if assignment.value else ""
            yield Entry(name, name + annotation + default, text)
    if constructor:
        types = {each.arg: each.annotation for each in [*constructor.args.args, *constructor.args.kwonlyargs]}
        for target, assignment, text in described_assignments(constructor.body):
            owner, _, name = target.partition(".")
            if owner == "self" and not name.startswith("_") and name not in declared:
                given = assignment.annotation if isinstance(assignment, ast.AnnAssign) else types.get(name)
                yield Entry(name, f"{name}: {ast.unparse(given)}" if given else name, text)


def _function_entry(node: _Function) -> Entry:
    return Entry(node.name, ast.unparse(_stub(node)), ast.get_docstring(node) or "")


def _stub(node: _Function) -> _Function:
    """The function without its body, with no quotes around its types and no private names as defaults."""
    stub = copy.deepcopy(node)
    stub.body = [ast.Expr(ast.Constant(...))]
    arguments = stub.args
    arguments.defaults = [_default(value) for value in arguments.defaults]
    arguments.kw_defaults = [value and _default(value) for value in arguments.kw_defaults]
    for argument in [*arguments.args, *arguments.kwonlyargs]:
        argument.annotation = _unquoted(argument.annotation)
    stub.returns = _unquoted(stub.returns)
    return stub


def _default(value: ast.expr) -> ast.expr:
    """A default as its user sees it: the value within a dataclass's `field`, and `...` for a private constant."""
    match value:
        case ast.Call(func=ast.Name("field"), keywords=keywords):
            given = {keyword.arg: keyword.value for keyword in keywords}
            return given.get("default") or ast.Call(given["default_factory"], [], [])
        case ast.Name():
            return ast.Constant(...)
    return value


def _unquoted(annotation: ast.expr | None) -> ast.expr | None:
    match annotation:
        case ast.Constant(value=str(text)):
            return ast.parse(text, mode="eval").body
    return annotation


def _names_in(entry: Entry) -> set[str]:
    """Every name that the declarations of an entry and its members refer to."""
    codes = [entry.code, *(member.code for member in entry.attributes + entry.methods)]
    nodes = [node for code in codes for node in ast.walk(ast.parse(code))]
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}


# Writing the page.


def _contents() -> str:
    rows = ["| Module | Names |", "|---|---|"]
    for module in GUIDES:
        links = [f"[`{entry.name}`](#{_anchor(module + entry.name)})" for entry in public_entries(module)]
        rows.append(f"| [`{module}`](#{_anchor(module)}) | {', '.join(links)} |")
    return "\n".join([*rows, ""])


def _anchor(heading: str) -> str:
    return heading.replace(".", "").lower()


def _entry_text(title: str, entry: Entry, level: str = "###") -> Iterator[str]:
    yield f"{level} `{title}`\n\n```python\n{entry.code}\n```\n\n{entry.description}\n"
    if entry.attributes:
        yield "".join(_bullet(each.code, each.description, is_property=each.is_property) for each in entry.attributes)
    for method in entry.methods:
        yield from _entry_text(f"{entry.name}.{method.name}", method, "####")


def _other_types_text() -> str:
    heading = (
        "## Other types in the signatures\n\nThese types are not public names, and your code need not import them.\n\n"
    )
    return heading + "".join(_bullet(name, text) for name, text in other_types().items())


def _bullet(code: str, description: str, *, is_property: bool = False) -> str:
    code = code.replace("'", '"').replace("dict()", "{}")
    kind = " (property)" if is_property else ""
    return f"- `{code}`{kind}: {' '.join(description.split())}\n"


def _formatted(page: str) -> str:
    """Have ruff lay out the page's blocks of Python, as it does those of every other page."""
    command = [sys.executable, "-m", "ruff", "format", f"--stdin-filename={PAGE}"]
    return subprocess.run(command, input=page, stdout=subprocess.PIPE, encoding="utf-8", cwd=ROOT, check=True).stdout


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
