"""The parts of a command's output. The terminal and the HTML page show the same blocks."""

from dataclasses import dataclass, field
from typing import Literal


class Text:
    """Text with a style, which is `bold`, `red`, `green`, `yellow`, or several of those words."""

    def __init__(self, text: str = "", style: str = "") -> None:
        self.parts = [(text, style)]

    @classmethod
    def assemble(cls, *parts: str | tuple[str, str]) -> "Text":
        """Joins plain strings, and pairs of a string and its style."""
        joined = cls()
        joined.parts = [(part, "") if isinstance(part, str) else part for part in parts]
        return joined

    def __str__(self) -> str:
        return "".join(text for text, _ in self.parts)


@dataclass
class Column:
    header: str = ""
    justify: Literal["left", "right"] = "left"
    cells: list[str | Text] = field(default_factory=list)


@dataclass
class Table:
    """A table without borders."""

    columns: list[Column]
    show_header: bool = False
    gap: int = 2
    """The number of spaces between two columns."""

    @property
    def rows(self) -> list[tuple[str | Text, ...]]:
        return list(zip(*(column.cells for column in self.columns), strict=True))

    def add_row(self, *cells: str | Text | None) -> None:
        """The columns after the last of `cells` get an empty cell."""
        for column, cell in zip(self.columns, (*cells, *[""] * (len(self.columns) - len(cells))), strict=True):
            column.cells.append(cell or "")


Block = str | Text | Table
"""A paragraph (`str`), a heading (`Text`) or a table."""


@dataclass
class Indented:
    """A block that the terminal shows two columns to the right."""

    block: Block
