"""Builds tables and headings, and prints them. Text from users is never interpreted as markup or terminal codes."""

import os
import re
import sys
from contextlib import suppress

from epsim._util.write_output import write_stdout
from epsim.report.blocks import Block, Column, Indented, Table, Text
from epsim.report.line_layout import lay_out

MIN_PIPED_WIDTH = 100
"""Output that does not go to a terminal has at least this many columns."""

_USUAL_WIDTH = 80

# Surrogates stand for the bytes of a file name that could not be decoded.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def show(*blocks: Block | Indented) -> None:
    """Prints the blocks one below the other. A terminal gets colours unless `NO_COLOR` is set."""
    is_terminal = bool(os.environ.get("FORCE_COLOR") or (sys.stdout and sys.stdout.isatty()))
    width = max(_terminal_width(), 1 if is_terminal else MIN_PIPED_WIDTH)
    with_styles = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    write_stdout("\n".join(line for block in blocks for line in lay_out(block, width, with_styles=with_styles)))


def _terminal_width() -> int:
    """Output that is piped to a pager still ends on the terminal, which standard input or standard error then shows."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    for descriptor in (0, 1, 2):
        with suppress(OSError):
            return os.get_terminal_size(descriptor).columns or _USUAL_WIDTH
    return _USUAL_WIDTH


def show_blocks(blocks: list[Block]) -> None:
    """Prints the blocks, with an empty line above each heading."""
    show(*(part for block in blocks for part in (("", block) if isinstance(block, Text) else (block,))))


def printable(text: str) -> str:
    """Returns the text with a space in place of each control character. Newlines are kept."""
    return _UNPRINTABLE.sub(" ", text)


def heading(text: str) -> Text:
    return Text(printable(text), "bold")


def table(*headers: str, right: tuple[str, ...] = (), columns: int = 2) -> Table:
    """Returns an empty table without borders, in which the columns named in `right` are right-aligned.

    Without headers it has `columns` unnamed columns, which line up labels with their text.
    """
    names = headers or ("",) * columns
    return Table([Column(name, "right" if name in right else "left") for name in names], show_header=bool(headers))


def table_from_columns(columns: dict[str, list[str]], *, left: tuple[str, ...]) -> Table:
    """Returns a table of the columns that are not empty. Those named in `left` are left-aligned, and the rest right."""
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    grid = table(*columns, right=tuple(header for header in columns if header not in left))
    for row in zip(*columns.values(), strict=True):
        grid.add_row(*map(printable, row))
    return grid


def format_number(value: float | None) -> str:
    """Formats a number to two or three digits, since no prediction is more precise than that. None becomes "-"."""
    if value is None:
        return "-"
    if 0 < value < 0.1:
        return f"{value:.2g}"
    decimals = 0 if value >= 99.95 else 1 if value >= 0.995 else 2
    return f"{value:,.{decimals}f}"
