"""Builds tables and headings, and prints them. Text from users is never interpreted as markup or terminal codes."""

import re
from copy import copy
from dataclasses import replace

from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from epsim._util.write_output import write_stdout

Block = str | Text | Table
"""A paragraph (`str`), a heading (`Text`) or a table. The terminal and the HTML page show the same blocks."""

MIN_PIPED_WIDTH = 100
"""Output that does not go to a terminal has at least this many columns."""

_MAX_WORD_CHARS = 32
"""A longer word, such as a path, may be split to make a table fit."""

_WORD = re.compile(r"(?m)^ {0,8}\S+|\S+")
"""A word, with its indentation if it starts a line."""

# Surrogates stand for the bytes of a file name that could not be decoded.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def show(*renderables: RenderableType) -> None:
    """Prints the renderables one below the other, without the spaces that tables leave at the ends of lines."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, MIN_PIPED_WIDTH)
    with console.capture() as capture:
        console.print(Group(*(_fit(each, console.width) for each in renderables)))
    write_stdout("\n".join(line.rstrip() for line in capture.get().splitlines()))


def _fit(part: RenderableType, width: int) -> RenderableType:
    if isinstance(part, Padding):
        inner = _fit(part.renderable, width - part.left - part.right)
        return Padding(inner, (part.top, part.right, part.bottom, part.left), expand=part.expand)
    return _fit_table(part, width) if isinstance(part, Table) else part


def _fit_table(grid: Table, width: int) -> Table:
    """Narrows a table's columns without splitting a word, or lists each row's cells one below the other."""
    cells = [[str(cell) for cell in (column.header, *column.cells)] for column in grid.columns]
    widths = [max(cell_len(line) for cell in column for line in cell.split("\n")) for column in cells]
    _, right, _, left = grid.padding
    room = width - (left + right) * (len(cells) - 1)
    if sum(widths) <= room:
        return grid
    longest_words = [max(map(cell_len, _WORD.findall("\n".join(column))), default=1) for column in cells]
    least = [min(word, _MAX_WORD_CHARS) for word in longest_words]
    if sum(least) > room:
        return _fit_table(_one_cell_per_line(grid), width) if grid.show_header else grid
    widths = [min(each, room) for each in widths]
    while sum(widths) > room:
        shrinkable = (index for index in range(len(widths)) if widths[index] > least[index])
        widths[max(shrinkable, key=lambda index: (widths[index] > longest_words[index], widths[index]))] -= 1
    fitted = copy(grid)
    fitted.columns = [replace(column, width=each) for column, each in zip(grid.columns, widths, strict=True)]
    return fitted


def _one_cell_per_line(grid: Table) -> Table:
    listed = table()
    for row in zip(*(column.cells for column in grid.columns), strict=True):
        if listed.rows:
            listed.add_row()
        for column, cell in zip(grid.columns, row, strict=True):
            if str(cell):
                listed.add_row(column.header, cell)
    return listed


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
