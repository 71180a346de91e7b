"""Shows a dictionary as a two-column table of labels and values, as `epsim inspect` and `epsim probe` do."""

from collections.abc import Mapping
from typing import Any

from epsim.report.blocks import Table
from epsim.report.console import printable, table

_MAX_ITEMS_SHOWN = 24
_MAX_INLINE_CHARS = 24


def build_label_table(facts: Mapping[str, Any]) -> Table:
    """Returns a table with one row per key. Empty values are left out."""
    grid = table()
    for key, value in facts.items():
        if value not in (None, [], {}, (), ""):
            is_multiline = isinstance(value, list | tuple) and all(_needs_own_line(item) for item in value)
            lines = [format_value(item) for item in value] if is_multiline else [format_value(value)]
            grid.add_row(key.replace("_", " "), "\n".join(map(printable, lines)))
    return grid


def _needs_own_line(item: object) -> bool:
    return isinstance(item, dict) or (isinstance(item, str) and len(item) > _MAX_INLINE_CHARS)


def format_value(value: object) -> str:
    """Formats a value on one line, and truncates a long list or dictionary."""
    match value:
        case None:
            return "?"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case dict():
            parts = [f"{key} {format_value(item)}" for key, item in value.items() if item is not None]
        case list() | tuple():
            parts = [
                f"[{format_value(item)}]" if isinstance(item, list | tuple) else format_value(item) for item in value
            ]
        case _:
            return str(value)
    num_omitted = len(parts) - _MAX_ITEMS_SHOWN
    return ", ".join(parts[:_MAX_ITEMS_SHOWN]) + (f", and {num_omitted} more" if num_omitted > 0 else "")
