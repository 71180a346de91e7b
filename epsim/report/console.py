"""Builds tables and headings, and prints them. Text from users is never interpreted as markup or terminal codes."""

import re

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from epsim._util.write_output import write_stdout

Block = str | Text | Table
"""A paragraph (`str`), a heading (`Text`) or a table. The terminal and the HTML page show the same blocks."""

MIN_PIPED_WIDTH = 100
"""Output that does not go to a terminal has at least this many columns."""

# Surrogates stand for the bytes of a file name that could not be decoded.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def show(*renderables: RenderableType) -> None:
    """Prints the renderables one below the other, without the spaces that tables leave at the ends of lines."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, MIN_PIPED_WIDTH)
    with console.capture() as capture:
        console.print(Group(*renderables))
    write_stdout("\n".join(line.rstrip() for line in capture.get().splitlines()))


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
    grid = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="bold")
    for header in headers or ("",) * columns:
        grid.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return grid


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
