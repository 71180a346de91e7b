"""The terminal, set up so that users' text stays text."""

import re

from rich.console import Console, Group, RenderableType
from rich.table import Table

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def show(*renderables: RenderableType) -> None:
    """Prints each below the last, without the padding that tables leave at the ends of lines."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 100)
    with console.capture() as capture:
        console.print(Group(*renderables))
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n")


def printable(text: str) -> str:
    return _CONTROL.sub(" ", text)


def table(*headers: str, right: tuple[str, ...] = ()) -> Table:
    """Columns with no rules. With no headers, it lines up labels and their text."""
    grid = Table(box=None, pad_edge=False, show_header=bool(headers), header_style="bold")
    for header in headers or ("", ""):
        grid.add_column(header, justify="right" if header in right else "left", overflow="fold")
    return grid
