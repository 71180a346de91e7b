"""Reads and writes TOML and JSON files. A *table* is a TOML table or a JSON object, held as a dictionary."""

import json
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from epsim._util.errors import InputError
from epsim._util.text_files import read_text
from epsim._util.write_output import write_text


def read_table(path: Path) -> dict[str, Any]:
    """Returns the top-level table of a TOML or JSON file. Raises `InputError` if it is unreadable or invalid."""
    return parse_table(read_text(path), path)


def parse_table(text: str, path: Path) -> dict[str, Any]:
    """Parses TOML or JSON. The content decides which it is, and `path` is used only in the error message."""
    is_json = text.lstrip().startswith(("{", "//"))
    try:
        table: dict[str, Any] = (
            json.loads(text, object_pairs_hook=reject_duplicate_keys) if is_json else tomllib.loads(text)
        )
    except (ValueError, RecursionError) as error:
        from epsim._util.pasted_output import clean_pasted_output

        # Clean the text only after parsing fails, because a string in a valid file may hold a code fence or a prompt.
        if (cleaned := clean_pasted_output(text)) != text:
            return parse_table(cleaned, path)
        reason = "it starts with a comment" if text.lstrip().startswith("//") else error
        raise InputError(f"{path}: not valid {'JSON' if is_json else 'TOML'}: {reason}") from None
    return table


def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` for `json` that raises `ValueError` if an object has the same key twice."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {key!r} is given twice")
        table[key] = value
    return table


def write_table(path: Path, table: dict[str, Any]) -> None:
    """Writes JSON if the file's name ends in `.json`, and TOML otherwise."""
    write_text(path, json.dumps(table, indent=2) + "\n" if path.suffix == ".json" else tomli_w.dumps(table))
