"""JSON with other text around it, such as a class name or a shell prompt."""

import json
import re
from collections.abc import Iterator
from typing import Any

from epsim.errors import InputError
from epsim.files import unique_keys

_START = re.compile(r'\{\s*["}]|^[ \t]*\[\s*(?:[\[{]|-?[\d.]+\s*,)', re.MULTILINE)
_NEXT = re.compile(r"\s*(?=[\[{]\s*(?:[\[{\"\d]|\Z))")


def holds_json(text: str) -> bool:
    return _START.search(text) is not None


def json_values(text: str) -> Iterator[tuple[int, Any]]:
    """The first value and those that directly follow it, each with its line. Raises `InputError`."""
    if not (start := _START.search(text)):
        raise InputError("it holds no JSON")
    decoder, line, counted = json.JSONDecoder(object_pairs_hook=unique_keys), 1, 0
    found = _NEXT.match(text, start.start())
    position = found.end() if found else start.start()
    while True:
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            is_cut = not text[error.pos :].strip() or error.msg.startswith("Unterminated")
            where = min(error.lineno, text.rstrip().count("\n") + 1)
            raise InputError(f"line {where}: not valid JSON: {'it is cut short' if is_cut else error.msg}") from None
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
