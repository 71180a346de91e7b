"""Reads the arguments that a framework prints in its log when it starts."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from epsim._util.errors import InputError
from epsim._util.log_files import read_log_blocks
from epsim.inputs.launch.command import LaunchCommand
from epsim.inputs.launch.unknown_values import remove_marks
from epsim.libraries.frameworks import find_frameworks
from epsim.libraries.frameworks.framework import AnyFramework, LoggedArguments

MAX_SEARCHED_CHARS = 2**23
"""A framework prints its arguments first, so the rest of a long log is not searched."""
_MAX_ARGUMENTS_CHARS, _MAX_DEPTH = 2**17, 8
_MAX_PER_FRAMEWORK = 16
_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*+'?|"(?:[^"\\\n]|\\.)*+"?|\w+=?|\S""")
_TABLE_ROW = re.compile(r"\b([a-z]\w{1,80}) (?:\.+ | )(\S.*)")
_CALL_OR_DICT = re.compile(r"\w+\(|\{")
_ENUM = re.compile(r"<[\w.]+: (.+)>")


def read_log_start(path: Path) -> str:
    """Returns the part of a file in which a framework's arguments are looked for."""
    blocks, num_chars = [], 0
    for _, block in read_log_blocks(path):
        blocks.append(block)
        if (num_chars := num_chars + len(block)) >= MAX_SEARCHED_CHARS:
            break
    return remove_marks("".join(blocks))


def read_logged_arguments(text: str) -> list[LaunchCommand]:
    """Returns a command for each time that a framework printed its arguments. Raises `InputError`."""
    commands = []
    for framework in find_frameworks():
        for logged in framework.logged_arguments:
            for _, start in zip(range(_MAX_PER_FRAMEWORK), re.finditer(logged.start, text), strict=False):
                commands.append(_read_one(framework, logged, text, start))
    return [command for command in commands if command.flags.keys() & command.framework.flags.model_fields.keys()]


def _read_one(framework: AnyFramework, logged: LoggedArguments, text: str, start: re.Match[str]) -> LaunchCommand:
    line = text.count("\n", 0, start.end()) + 1
    command = LaunchCommand(framework=framework, where=f"line {line}", is_logged=True, sees_environment=False)
    printed = text[start.end() : start.end() + _MAX_ARGUMENTS_CHARS]
    if logged.layout == "table":
        rows, end, _ = printed.partition(" end of arguments ")
        arguments = {row[1]: _parse_value(row[2].strip(), 1) for row in _TABLE_ROW.finditer(rows)} if end else None
    elif start[0].endswith(("(", "{")):
        # A terminal or a mail program may have wrapped the one long line.
        arguments = _parse_arguments(printed.replace("\n", ""), 0, is_bracketed=True)
    else:
        arguments = _parse_arguments(printed.partition("\n")[0], 0, is_bracketed=False)
    if arguments is None:
        raise InputError(
            f"line {line}: {framework.title}'s arguments are cut short, and a missing one could change all"
        )
    for name, value in arguments.items():
        if value is not None:
            command.set_flag(name, value)
    for shown, (variable, value) in framework.logged_variables.items():
        if value not in map(str, arguments.values()) and shown in text:
            command.env[variable] = value
    return command


def _parse_arguments(text: str, depth: int, *, is_bracketed: bool) -> dict[str, Any] | None:
    """Reads `a=1, b=2)` or `'a': 1, 'b': 2}`. Returns None if the closing bracket is missing."""
    arguments: dict[str, Any] = {}
    name, value_start = "", 0
    for token, start, end in _outer_tokens(text):
        is_name = token.endswith("=") and len(token) > 1
        is_key = token[0] in "'\"" and text.startswith(":", end)
        if is_name or is_key or token in ")}":
            if name:
                arguments[name] = _parse_value(text[value_start:start].strip(" ,"), depth + 1)
            if token in ")}":
                return arguments
            name, value_start = token.strip("'\"="), end + is_key
    if name:
        arguments[name] = _parse_value(text[value_start:].strip(" ,"), depth + 1)
    return None if is_bracketed else arguments


def _outer_tokens(text: str) -> Iterator[tuple[str, int, int]]:
    """Yields the tokens that are not inside brackets, each with its start and end."""
    depth = 0
    for match in _TOKEN.finditer(text):
        if match[0] in "([{":
            depth += 1
        elif not depth:
            yield match[0], match.start(), match.end()
        elif match[0] in ")]}":
            depth -= 1


def _parse_value(text: str, depth: int) -> object:
    """Returns a literal's value, a dictionary for an object or a dictionary, and otherwise the text itself."""
    if depth < _MAX_DEPTH and (opening := _CALL_OR_DICT.match(text)):
        fields = _parse_arguments(text[opening.end() :], depth, is_bracketed=True) or {}
        return {name: value for name, value in fields.items() if value is not None}
    text = enum[1] if (enum := _ENUM.fullmatch(text)) else text
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
