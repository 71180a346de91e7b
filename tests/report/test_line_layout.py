"""Tests the layout of paragraphs and tables, with rich as the reference."""

import random

import pytest
import rich.console
import rich.table

from epsim.report import line_layout
from epsim.report.blocks import Indented, Text
from epsim.report.console import show, table
from epsim.report.line_layout import lay_out


def random_text(generator, num_words):
    words = ("".join(generator.choices("abc漢é", k=generator.choice([1, 2, 4, 7, 7, 40]))) for _ in range(num_words))
    return "".join(word + generator.choice("     \n") for word in words).rstrip()


def lines_from_rich(renderable, width):
    console = rich.console.Console(width=width, markup=False, highlight=False, color_system=None)
    with console.capture() as capture:
        console.print(renderable)
    return [line.rstrip() for line in capture.get().splitlines()]


@pytest.mark.parametrize("seed", range(20))
def test_paragraphs_and_tables_have_the_lines_that_rich_gives(seed):
    generator = random.Random(seed)
    paragraph, width = random_text(generator, 40), generator.randint(105, 160)
    assert lay_out(paragraph, width // 3) == lines_from_rich(paragraph, width // 3)

    headers = [f"{number} {random_text(generator, 2)}" for number in range(3)]
    ours, theirs = table(*headers, right=(headers[1],)), rich.table.Table(box=None, pad_edge=False)
    for _ in range(4):
        ours.add_row(*(random_text(generator, generator.choice([0, 1, 2, 25])) for _ in headers))
    for column, column_width in zip(ours.columns, line_layout._choose_widths(ours, width)[0], strict=True):
        theirs.add_column(column.header, justify=column.justify, width=column_width, overflow="fold")
    for row in ours.rows:
        theirs.add_row(*row)
    assert lay_out(ours, width) == lines_from_rich(theirs, width)


def test_a_table_whose_words_do_not_fit_lists_its_cells():
    grid = table("phase", "time", "link")
    grid.add_row("dispatch", "9us", "nic0")
    grid.add_row("combine")
    assert lay_out(Indented(grid), 22) == ["  phase     time  link", "  dispatch  9us   nic0", "  combine"]
    assert lay_out(grid, 19) == ["phase  dispatch", "time   9us", "link   nic0", "", "phase  combine"]


@pytest.mark.parametrize(
    ("variables", "output"),
    [
        ({}, "a: hang\n"),
        ({"FORCE_COLOR": "1"}, "a: \x1b[1;31mhang\x1b[0m\n"),
        ({"FORCE_COLOR": "1", "NO_COLOR": "1"}, "a: hang\n"),
        ({"FORCE_COLOR": "1", "TERM": "dumb"}, "a: hang\n"),
    ],
)
def test_only_a_terminal_gets_colours(monkeypatch, capsys, variables, output):
    monkeypatch.setattr("os.environ", variables)
    show(Text.assemble("a: ", ("hang", "bold red")))
    assert capsys.readouterr().out == output
