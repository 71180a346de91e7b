"""JSON with other text around it, such as a class name or a shell prompt."""

import json
import re
from collections.abc import Iterator
from typing import Any

from epsim._util.errors import InputError
from epsim._util.files import unique_keys

_START = re.compile(r'\{\s*["}]|^[ \t]*\[\s*(?:[\[{]|-?[\d.]+\s*,)', re.MULTILINE)
_NEXT = re.compile(r"\s*(?=[\[{]\s*(?:[\[{\"\d]|\Z))")


def _number(text: str) -> float:
    """Exporters write 12 as 12.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The first value and those that directly follow it, each with its line. Raises `InputError`."""
    if not (start := _START.search(text)):
        raise InputError("it holds no JSON")
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=unique_keys, parse_float=_number), 1, 0
    found = _NEXT.match(text, start.start())
    position = found.end() if found else start.start()
    while True:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = min(error.lineno, text.rstrip().count("\n") + 1)
            raise InputError(f"line {where}: not valid JSON: {_problem(text, error)}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line}: not valid JSON: {error}") from None
        yield line, value
        if found := _NEXT.match(text, end):
            position = found.end()
        elif stray := _START.search(text, end):
            stray_line = text.count("\n", 0, stray.start()) + 1
            raise InputError(f"line {stray_line}: more JSON follows after other text; keep one part")
        else:
            return


def _problem(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :].lstrip()
    if not after or error.msg.startswith("Unterminated"):
        return "it is cut short"
    return "remove the comma after the last item" if before.endswith(",") and after[0] in "]}" else error.msg
