"""Facts as a table of labels, for people."""

from collections.abc import Mapping
from typing import Any

from rich.table import Table

from epsim.report.console import printable, show, table

_MAX_SHOWN = 24


def print_inspection(facts: Mapping[str, Any]) -> None:
    shown = {key: value for key, value in facts.items() if key != "topology"}
    if "results" in shown:
        shown["results"] = [
            f"{result['name']}: " + _brief({key: spread["mean"] for key, spread in result.items() if key != "name"})
            for result in shown["results"]
        ]
    show(labelled(shown))


def labelled(facts: Mapping[str, Any]) -> Table:
    grid = table()
    for key, value in facts.items():
        if value not in (None, [], {}, (), ""):
            is_long = isinstance(value, list | tuple) and all(_needs_a_line(item) for item in value)
            lines = [_brief(item) for item in value] if is_long else [_brief(value)]
            grid.add_row(key.replace("_", " "), "\n".join(map(printable, lines)))
    return grid


def _needs_a_line(item: object) -> bool:
    return isinstance(item, dict) or (isinstance(item, str) and len(item) > 24)


def _brief(value: object) -> str:
    match value:
        case None:
            return "?"
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{value:.6g}"
        case dict():
            parts = [f"{key} {_brief(item)}" for key, item in value.items() if item is not None]
        case list() | tuple():
            parts = [f"[{_brief(item)}]" if isinstance(item, list | tuple) else _brief(item) for item in value]
        case _:
            return str(value)
    more = len(parts) - _MAX_SHOWN
    return ", ".join(parts[:_MAX_SHOWN]) + (f", and {more} more" if more > 0 else "")
