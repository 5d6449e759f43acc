"""Following a user's imports by reading the files, without running any of them."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

_NEVER_TRUE_ON_IMPORT = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}


def files_that_run(directory: Path, name: str) -> Iterator[Path]:
    """Yield the files in `directory` that importing `name` runs."""
    for module in accumulate(name.split("."), lambda package, part: f"{package}/{part}"):
        yield from filter(Path.is_file, [directory / f"{module}.py", directory / module / "__init__.py"])


def imported_names(file: Path, directory: Path) -> Iterator[str]:
    """Yield `a.b` for both `import a.b` and `from a import b`, inside functions too."""
    nodes: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError):  # Importing the file reports these.
        nodes.append(ast.parse(file.read_bytes()))
    while nodes:
        match node := nodes.pop():
            case ast.If() if ast.unparse(node.test) in _NEVER_TRUE_ON_IMPORT:
                nodes += node.orelse
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom():
                package = list(file.relative_to(directory).parts[: -node.level]) if node.level else []
                yield from (".".join(filter(None, [*package, node.module, alias.name])) for alias in node.names)
            case _:
                nodes += ast.iter_child_nodes(node)
