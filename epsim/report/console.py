"""The terminal, set up so that users' text stays text."""

import re

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from epsim._util.files import write_stdout

Block = str | Text | Table
"""A paragraph, a heading or a table. A terminal and a page show the same ones."""

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")  # Surrogates are undecodable bytes of a file name.


def show(*renderables: RenderableType) -> None:
    """Prints each below the last, without the padding that tables leave at the ends of lines."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 100)
    with console.capture() as capture:
        console.print(Group(*renderables))
    write_stdout("\n".join(line.rstrip() for line in capture.get().splitlines()))


def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def table(*headers: str, right: tuple[str, ...] = (), columns: int = 2) -> Table:
    """Columns with no rules. With no headers, it lines up labels and their text."""
    grid = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="bold")
    for header in headers or ("",) * columns:
        grid.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return grid


def show_blocks(blocks: list[Block]) -> None:
    """With an empty line above each heading."""
    show(*(part for block in blocks for part in (("", block) if isinstance(block, Text) else (block,))))


def heading(text: str) -> Text:
    return Text(printable(text), "bold")


def filled(columns: dict[str, list[str]], *, left: tuple[str, ...]) -> Table:
    """A table from its columns, less those with nothing to say. All but those named are numbers."""
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    grid = table(*columns, right=tuple(header for header in columns if header not in left))
    for row in zip(*columns.values(), strict=True):
        grid.add_row(*map(printable, row))
    return grid


def figure(value: float | None) -> str:
    """Three digits or so, which is more than any prediction deserves."""
    if value is None:
        return "-"
    return f"{value:.2g}" if 0 < value < 0.1 else f"{value:,.{0 if value >= 99.95 else 1 if value >= 0.995 else 2}f}"
