"""Says in words what the condition of a failed C++ or Python assertion requires."""

import ast
import re
import warnings
from collections.abc import Mapping

_MAX_CONDITION_CHARS = 600
_STRING = r'"(?:[^"\\]|\\.)*"'
_CPP_TO_PYTHON = (
    (r"\b(?:static|reinterpret)_cast<[\w: *]+>", ""),
    (r"(?<=\w)<[\w:, *]+>(?=\(|::)", ""),
    (r"\((?:u?int\d*(?:_t)?|size_t)\) ?(?=[\w(])", ""),
    (r"\b(?:std|torch|at|c10)::", ""),
    (r"->|::", "."),
    (r"&&", " and "),
    (r"\|\|", " or "),
    (r"!(?!=)", " not "),
    (r"\b(\d+)[uUlL]+\b", r"\1"),
    (r"\b(?:nullptr|NULL)\b", "None"),
    (r"\basync\b", "async_"),
)
_COMPARISONS: dict[type[ast.cmpop], str] = {
    ast.Eq: "equals",
    ast.Is: "is",
    ast.NotEq: "differs from",
    ast.IsNot: "is not",
    ast.Lt: "is less than",
    ast.LtE: "is at most",
    ast.Gt: "is more than",
    ast.GtE: "is at least",
    ast.In: "is in",
    ast.NotIn: "is not in",
}
_PROPERTIES = {"is_contiguous": "contiguous in memory", "has_value": "given", "is_cuda": "on a GPU", "empty": "empty"}
_QUANTITIES = {
    **dict.fromkeys(("dim", "ndim"), "the number of dimensions of"),
    **dict.fromkeys(("scalar_type", "dtype"), "the data type of"),
    **dict.fromkeys(("size", "sizes", "shape"), "the size of"),
    "numel": "the number of elements of",
    "element_size": "the bytes per element of",
    "data_ptr": "the address of",
    "device": "the device of",
}


def describe_condition(condition: str, terms: Mapping[str, str]) -> str:
    """Returns sentences that say what `condition` requires. `terms` gives the meanings of its names."""
    condition, writer = condition[:_MAX_CONDITION_CHARS], _ConditionWriter(terms)
    try:
        requirement = writer.write_clause(_parse(condition))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        requirement = f"`{condition}` holds"
    sentences = [
        f"It requires that {requirement}." if requirement else "The code reached a case that it does not support."
    ]
    sentences += [f'Its own words are "{note}".' for note in writer.notes]
    names = dict.fromkeys(re.findall(r"[A-Za-z_]\w*", re.sub(_STRING, "", condition)))
    if meanings := [f"`{name}` is {terms[name]}" for name in names if name in terms and name not in writer.explained]:
        sentences.append(f"Here {'; '.join(meanings)}.")
    return " ".join(sentences)


def _parse(condition: str) -> ast.expr:
    """Parses the condition as Python, after rewriting the C++ outside its strings. A message becomes a last term."""
    parts = re.split(f"({_STRING})", condition)
    for pattern, replacement in _CPP_TO_PYTHON:
        parts[::2] = [re.sub(pattern, replacement, part) for part in parts[::2]]
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse("".join(parts).strip(), mode="eval").body
    return tree.elts[0] if isinstance(tree, ast.Tuple) and tree.elts else tree


class _ConditionWriter:
    """Writes an expression as a clause, and records the terms that it explained and the strings that it met."""

    def __init__(self, terms: Mapping[str, str]) -> None:
        self._terms = terms
        self.explained: set[str] = set()
        self.notes: list[str] = []

    def write_clause(self, node: ast.expr, *, holds: bool = True) -> str:
        verb = "is" if holds else "is not"
        match node:
            case ast.Constant(value=str(note)):
                self.notes.append(note)
                return ""
            case ast.Name(id="false") | ast.Constant(value=0):
                return ""
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                return self.write_clause(operand, holds=not holds)
            case ast.BoolOp() | ast.Compare() if not holds:
                return f"it is not so that {self.write_clause(node)}"
            case ast.BoolOp(op=operator, values=values):
                clauses = [(self.write_clause(each), isinstance(each, ast.BoolOp)) for each in values]
                texts = [f"({text})" if is_nested else text for text, is_nested in clauses if text]
                return (", and " if isinstance(operator, ast.And) else ", or ").join(texts)
            case ast.Compare(ast.BinOp(left, ast.Mod(), right), [ast.Eq()], [ast.Constant(value=0)]):
                return f"{self._write_value(left)} is a multiple of {self._write_value(right)}"
            case ast.Compare(left, operators, rights):
                sides = [self._write_value(each) for each in (left, *rights)]
                steps = enumerate(_COMPARISONS[type(each)] for each in operators)
                return ", and ".join(f"{sides[index]} {words} {sides[index + 1]}" for index, words in steps)
            case ast.Call(ast.Attribute(owner, name), []) | ast.Attribute(owner, name) if name in _PROPERTIES:
                return f"{self._write_value(owner)} {verb} {_PROPERTIES[name]}"
        return f"{self._write_value(node)} is {'true' if holds else 'false'}"

    def _write_value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(value=None):
                return "null"
            case ast.Constant():
                return ast.unparse(node)
            case ast.Call(ast.Attribute(owner, "size"), [index]) | ast.Subscript(ast.Attribute(owner, "shape"), index):
                return f"dimension {ast.unparse(index)} of {self._write_value(owner)}"
            case ast.Call(ast.Attribute(owner, name), []) | ast.Attribute(owner, name) if name in _QUANTITIES:
                return f"{_QUANTITIES[name]} {self._write_value(owner)}"
            case ast.Call(ast.Attribute(owner, "value"), []):
                return self._write_value(owner)
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in self._terms and name not in self.explained:
                self.explained.add(name)
                return f"{self._terms[name]} (`{name}`)"
        return f"`{ast.unparse(node)}`"
