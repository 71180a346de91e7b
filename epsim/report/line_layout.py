"""Lays out blocks as lines that fit a terminal.

rich gives the same lines, and the tests compare the two. Importing it would add a twentieth to the time of a small run.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, zip_longest
from typing import NamedTuple

from epsim.report.blocks import Block, Column, Indented, Table, Text

_INDENT = "  "
_ANSI_CODES = {"bold": "1", "red": "31", "green": "32", "yellow": "33"}
_MAX_WORD_CHARS = 32
"""A longer word, such as a path, may be split to make a table fit."""
_WORD = re.compile(r"(?m)^ {0,8}\S+|\S+")
"""A word, with its indentation if it starts a line."""
_WORD_AND_SPACES = re.compile(r"\s*\S+\s*")


class _Line(NamedTuple):
    text: str = ""
    width: int = 0
    """The number of terminal columns that the text takes, which leaves out its ANSI codes."""


def lay_out(block: Block | Indented, width: int, *, with_styles: bool = False) -> list[str]:
    """Returns the block's lines, without spaces at their ends. `with_styles` adds the ANSI codes of the styles."""
    if isinstance(block, Indented):
        lines = lay_out(block.block, width - len(_INDENT), with_styles=with_styles)
        return [line and _INDENT + line for line in lines]
    if not isinstance(block, Table):
        return [line.text for line in _wrap(block, width, with_styles)]
    if not (block.show_header or block.rows):
        return []
    widths, keeps_words = _choose_widths(block, width)
    if block.show_header and not keeps_words:
        return lay_out(_one_cell_per_line(block), width, with_styles=with_styles)
    return list(_table_lines(block, widths, with_styles))


def _choose_widths(table: Table, width: int) -> tuple[list[int], bool]:
    """Narrows the widest columns until the table fits. Also returns whether that splits no ordinary word."""
    texts = ["\n".join(map(str, (column.header, *column.cells))) for column in table.columns]
    widths = [max(map(_width_of, text.split("\n"))) for text in texts]
    room = max(width - table.gap * (len(texts) - 1), len(texts))
    if sum(widths) <= room:
        return widths, True
    longest_words = [max(map(_width_of, _WORD.findall(text)), default=0) for text in texts]
    least = [min(word, _MAX_WORD_CHARS) for word in longest_words]
    if not (keeps_words := sum(least) <= room):
        least = [1] * len(texts)
    widths = [min(each, room) for each in widths]
    while sum(widths) > room:
        shrinkable = (index for index in range(len(widths)) if widths[index] > least[index])
        widths[max(shrinkable, key=lambda index: (widths[index] > longest_words[index], widths[index]))] -= 1
    return widths, keeps_words


def _one_cell_per_line(table: Table) -> Table:
    """Returns a table that lists each row's cells one below the other, beside their headers."""
    listed = Table([Column(), Column()])
    for number, row in enumerate(table.rows):
        if number:
            listed.add_row()
        for column, cell in zip(table.columns, row, strict=True):
            if str(cell):
                listed.add_row(column.header, cell)
    return listed


def _table_lines(table: Table, widths: Sequence[int], with_styles: bool) -> Iterator[str]:
    def row_lines(cells: Sequence[str | Text], *, aligns_bottom: bool = False) -> Iterator[str]:
        wrapped = [_wrap(cell, width, with_styles) for cell, width in zip(cells, widths, strict=True)]
        if aligns_bottom:
            wrapped = [[_Line()] * (max(map(len, wrapped)) - len(lines)) + lines for lines in wrapped]
        for lines in zip_longest(*wrapped, fillvalue=_Line()):
            yield (" " * table.gap).join(map(_pad, lines, table.columns, widths)).rstrip()

    if table.show_header:
        yield from row_lines([Text(column.header, "bold") for column in table.columns], aligns_bottom=True)
    for row in table.rows:
        yield from row_lines(row)


def _pad(line: _Line, column: Column, width: int) -> str:
    spaces = " " * (width - line.width)
    return spaces + line.text if column.justify == "right" else line.text + spaces


def _wrap(text: str | Text, width: int, with_styles: bool) -> list[_Line]:
    plain, lines = str(text), []
    styles = [style for part, style in text.parts for _ in part] if with_styles and isinstance(text, Text) else None
    for start, end in pairwise([*_line_starts(plain, width), len(plain)]):
        line = plain[start:end].rstrip()
        lines.append(_Line(_styled(line, styles[start : start + len(line)]) if styles else line, _width_of(line)))
    return lines


def _line_starts(text: str, width: int) -> Iterator[int]:
    """Yields the index at which each line starts. Only a word that is wider than a whole line is split."""
    start = 0
    for paragraph in text.split("\n"):
        yield start
        used = 0
        for match in _WORD_AND_SPACES.finditer(paragraph) if _width_of(paragraph) > width else ():
            word = match[0].rstrip()
            if used and used + _width_of(word) > width:
                yield start + match.start()
                used = 0
            for index, character in enumerate(word, start + match.start()):
                if used and used + _width_of(character) > width:
                    yield index
                    used = 0
                used += _width_of(character)
            used += len(match[0]) - len(word)
        start += len(paragraph) + 1


def _styled(line: str, style_per_character: Sequence[str]) -> str:
    parts = []
    for style, run in groupby(zip(line, style_per_character, strict=True), key=lambda pair: pair[1]):
        text = "".join(character for character, _ in run)
        parts.append(f"\x1b[{';'.join(map(_ANSI_CODES.__getitem__, style.split()))}m{text}\x1b[0m" if style else text)
    return "".join(parts)


def _width_of(text: str) -> int:
    """Returns the number of terminal columns. A Chinese character takes two, and a combining accent none."""
    if text.isascii():
        return len(text)
    visible = (character for character in text if unicodedata.category(character) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in visible)
