"""Reads the descriptions that Python does not keep: the string that follows an assignment in the source."""

import ast
import inspect
from collections.abc import Iterator
from itertools import zip_longest


def class_definition(cls: type) -> ast.ClassDef:
    (definition,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(definition, ast.ClassDef)
    return definition


def described_assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.Assign | ast.AnnAssign, str]]:
    """Yield each assignment's target, the assignment, and the string that follows it, which may be empty."""
    for statement, following in zip_longest(body, body[1:]):
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            target = statement.targets[0] if isinstance(statement, ast.Assign) else statement.target
            yield ast.unparse(target), statement, _text_of(following)


def _text_of(statement: ast.stmt | None) -> str:
    match statement:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return inspect.cleandoc(text)
    return ""
