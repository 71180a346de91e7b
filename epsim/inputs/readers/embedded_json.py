"""Reads JSON that has other text around it, such as a class name or a shell prompt."""

import json
import re
from collections.abc import Iterator
from typing import Any

from epsim._util.errors import InputError
from epsim._util.toml_and_json import reject_duplicate_keys

# Matches {" or {} anywhere, and [[ or [{ or [12, at the start of a line. A log prefix such as [rank 0] does not match.
_JSON_START = re.compile(r'\{\s*["}]|^[ \t]*\[\s*(?:[\[{]|-?[\d.]+\s*,)', re.MULTILINE)
# Matches the white space before a value such as {"a": 1} or [1], or before a bracket or brace that ends the text.
_SPACE_BEFORE_VALUE = re.compile(r"\s*(?=[\[{]\s*(?:[\[{\"\d]|\Z))")


def read_json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yields the first JSON value in `text` and those that directly follow it, each as (line number, value).

    Raises `InputError` if there is no JSON, if it is invalid, or if more JSON follows after other text.
    """
    if not (start := _JSON_START.search(text)):
        raise InputError("the file holds no JSON")
    decoder = json.JSONDecoder(object_pairs_hook=reject_duplicate_keys, parse_float=_parse_float)
    space = _SPACE_BEFORE_VALUE.match(text, start.start())
    position = space.end() if space else start.start()
    line_number = text.count("\n", 0, position) + 1
    while True:
        try:
            value, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            error_line = min(error.lineno, text.rstrip().count("\n") + 1)
            raise InputError(f"line {error_line}: not valid JSON: {_explain_error(text, error)}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"line {line_number}: not valid JSON: {error}") from None
        yield line_number, value
        if space := _SPACE_BEFORE_VALUE.match(text, end):
            line_number += text.count("\n", position, space.end())
            position = space.end()
        elif later_json := _JSON_START.search(text, end):
            later_line = text.count("\n", 0, later_json.start()) + 1
            raise InputError(f"line {later_line}: more JSON follows after other text; keep only one part")
        else:
            return


def _parse_float(text: str) -> float:
    """Returns an int for a whole number, because some exporters write 12 as 12.0."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def _explain_error(text: str, error: json.JSONDecodeError) -> str:
    before, after = text[: error.pos].rstrip(), text[error.pos :].lstrip()
    if not after or error.msg.startswith("Unterminated"):
        return "it is cut short"
    return "remove the comma after the last item" if before.endswith(",") and after[0] in "]}" else error.msg
