"""Just enough of the syntax of C, C++, CUDA and Rust to read a call's arguments and the text that they print."""

import re
from collections.abc import Sequence

from .message import SAMPLE_NUMBER, sample_value

_STRING = r'"(?:\\.|[^"\\])*"'
_CHARACTER = r"'(?:\\.|[^'\\])'"
_COMMENT_OR_LITERAL = re.compile(rf"{_STRING}|{_CHARACTER}|(?P<comment>//[^\n]*|/\*.*?\*/)", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|{_CHARACTER}|<<|[()\[\]{{}},;+]", re.DOTALL)
_PRINTF_FIELD = re.compile(r"%[-+ #0]*(\*?)\d*(?:\.(\*?)\d*)?(?:hh?|ll?|[zjt])?([a-zA-Z%])")
_ESCAPES = {"n": "\n", "t": "\t", "r": "", "\n": ""}


def blank_comments(code: str) -> str:
    """Replaces comments with spaces, so that positions and line numbers stay."""
    return _COMMENT_OR_LITERAL.sub(
        lambda found: re.sub(r"[^\n]", " ", found[0]) if found["comment"] else found[0], code
    )


def blank_strings(code: str) -> str:
    """Replaces the strings of code that has no comments with spaces."""
    return _COMMENT_OR_LITERAL.sub(lambda found: " " * len(found[0]), code)


def split_expression(code: str, separator: str, start: int = 0) -> tuple[list[str], int]:
    """Splits at `separator` outside brackets. It stops at a semicolon or an unmatched bracket, and returns where."""
    parts, depth, end = [], 0, len(code)
    for token in _TOKEN.finditer(code, start):
        if depth == 0 and token[0] in (")", "]", "}", ";"):
            end = token.start()
            break
        if token[0] in ("(", "[", "{"):
            depth += 1
        elif token[0] in (")", "]", "}"):
            depth -= 1
        elif depth == 0 and token[0] == separator:
            parts.append(code[start : token.start()].strip())
            start = token.end()
    return [*parts, code[start:end].strip()], end


def literal_text(expression: str) -> str | None:
    """Returns the text of the adjacent string literals in `expression`, or of a conditional's first branch."""
    expression = re.sub(r'"\s*PRI([a-zA-Z])(?:\d+|PTR)', r'\1"', expression)
    literals = re.search(rf"{_STRING}(?:[\s\w#]*{_STRING})*", expression, re.DOTALL)
    if not literals:
        return None
    text = "".join(literal[1:-1] for literal in re.findall(_STRING, literals[0], re.DOTALL))
    return re.sub(r"\\(\n\s*|.)", lambda escape: _ESCAPES.get(escape[1][0], escape[1]), text)


def printf_text(arguments: Sequence[str]) -> str:
    """Returns what printf prints for a format and its arguments."""
    values = iter(arguments[1:])

    def fill(field: re.Match[str]) -> str:
        if field[3] == "%":
            return "%"
        for _ in (field[1] or "") + (field[2] or ""):  # A star takes its width from an argument.
            next(values, "")
        value = next(values, "")
        if field[3] == "s":
            return _value_text(value, may_be_number=False)
        return "0x7f0000000000" if field[3] == "p" else SAMPLE_NUMBER

    return _PRINTF_FIELD.sub(fill, _value_text(arguments[0]))


def braces_text(arguments: Sequence[str]) -> str:
    """Returns what Rust's `format!` and C++'s fmt print. Arguments before the format are fields of a log record."""
    start = next((index for index, argument in enumerate(arguments) if argument.startswith('"')), 0)
    values = iter(arguments[start + 1 :])
    template = _value_text(arguments[start])
    return re.sub(r"\{(\w*)(?::[^{}]*)?\}", lambda field: _value_text(field[1] or next(values, "")), template)


def joined_text(expression: str, separator: str = "+") -> str:
    """Returns the string that is built with `separator`, which is "+" or "<<", or with a call that formats."""
    if call := re.match(r"&?(?:\w+::)*(?:format!?|fmtstr)\s*\(", expression):
        arguments, _ = split_expression(expression, ",", call.end())
        return printf_text(arguments) if "fmtstr" in call[0] else braces_text(arguments)
    parts, _ = split_expression(expression, separator)
    if len(parts) > 1:
        return "".join(joined_text(part) for part in parts if part)
    if wrapped := re.match(r"(?:std::string)?\(", expression):
        return joined_text(expression[wrapped.end() :])
    return _value_text(parts[0])


def _value_text(expression: str, *, may_be_number: bool = True) -> str:
    if re.fullmatch(r"std::(endl|hex|dec|flush)", expression):
        return "\n" if expression == "std::endl" else ""
    text = literal_text(expression)
    return sample_value(expression, may_be_number=may_be_number) if text is None else text
