"""Finds the `raise` and `assert` statements of a Python file."""

import ast
import re
from collections.abc import Iterator

from .message import UpstreamMessage, one_line, sample_value, traceback_frame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def find_python_messages(code: str, path: str, printed_path: str) -> Iterator[UpstreamMessage]:
    """Yields each statement with the traceback that Python 3.12 prints for it."""
    lines = code.splitlines()
    for statement, scope in _failing_statements(ast.parse(code)):
        if isinstance(statement, ast.Assert):
            name, argument, line = "AssertionError", statement.msg, statement.test.lineno
        elif isinstance(statement.exc, ast.Call):
            name, argument, line = (
                ast.unparse(statement.exc.func),
                next(iter(statement.exc.args), None),
                statement.lineno,
            )
        elif statement.exc and ast.unparse(statement.exc).endswith("Error"):
            name, argument, line = ast.unparse(statement.exc), None, statement.lineno
        else:
            continue  # It raises again an exception that was made elsewhere.
        exception = f"{name}: {_text(argument, scope)}" if argument else name
        has_only_condition = isinstance(statement, ast.Assert) and not argument
        frame = traceback_frame(printed_path, line, getattr(scope, "name", "<module>"), lines[line - 1].strip())
        summary = ast.unparse(statement) if has_only_condition else one_line(exception)
        yield UpstreamMessage(path, line, summary, frame + exception)


def _failing_statements(
    node: ast.AST, scope: ast.AST | None = None
) -> Iterator[tuple[ast.Raise | ast.Assert, ast.AST]]:
    """Yields each statement with the function or module that holds it. An abstract method never runs."""
    if isinstance(node, _FUNCTIONS) and any("abstractmethod" in ast.unparse(each) for each in node.decorator_list):
        return
    if scope is None or isinstance(node, _FUNCTIONS):
        scope = node
    if isinstance(node, ast.Raise | ast.Assert):
        yield node, scope
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _failing_statements(child, scope)


def _text(node: ast.expr, scope: ast.AST) -> str:
    """Returns the string that `node` could evaluate to."""
    match node:
        case ast.Constant(value=value):
            return str(value)
        case ast.JoinedStr(values=parts):
            return "".join(_text(part, scope) for part in parts)
        case ast.FormattedValue(value=value):
            return sample_value(ast.unparse(value))
        case ast.BinOp(op=ast.Add()):
            return _text(node.left, scope) + _text(node.right, scope)
        case ast.BinOp(op=ast.Mod(), left=template) | ast.Call(func=ast.Attribute(attr="format", value=template)):
            return re.sub(r"%[sdr]|\{[^{}]*\}", lambda field: sample_value(field[0]), _text(template, scope))
        case ast.IfExp(body=first):
            return _text(first, scope)
        case ast.Name(id=name):
            values = [
                each.value
                for each in ast.walk(scope)
                if isinstance(each, ast.Assign) and each.lineno < node.lineno and ast.unparse(each.targets[0]) == name
            ]
            if earlier := [value for value in values if node not in ast.walk(value)]:
                return _text(max(earlier, key=lambda value: value.lineno), scope)
    return sample_value(ast.unparse(node))
