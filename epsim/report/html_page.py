"""One HTML file that needs no network and runs no script."""

import io
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import matplotlib
from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from matplotlib.figure import Figure

from epsim._util.files import write_text
from epsim.report.console import Block, printable

INK, MUTED, FAINT = "#1f2933", "#616e7c", "#e4e7eb"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b8794")
"""Okabe and Ito's, which colour-blind readers can tell apart."""


@dataclass(frozen=True)
class Chart:
    svg: Markup
    caption: str

    @classmethod
    def of(cls, figure: Figure, caption: str) -> "Chart":
        """Call it inside `drawing`."""
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg = text.getvalue()
        # Matplotlib escapes the text that it is given.
        return cls(Markup(svg[svg.index("<svg") :]), caption)


@contextmanager
def drawing(height_inches: float) -> Iterator[Figure]:
    """Text stays text: it is not turned into outlines, and a `$` starts no formula."""
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "epsim",
        "text.parse_math": False,
        "font.size": 9,
        "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": MUTED,
        "grid.color": FAINT,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser draws the letters, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure(figsize=(10, height_inches), layout="constrained")


def write_page(path: Path, title: str, answer: str, blocks: Sequence[Block | Chart]) -> None:
    environment = Environment(loader=PackageLoader("epsim.report"), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=printable(title),
        answer=answer,
        blocks=blocks,
        rows_of=lambda grid: zip(*(column.cells for column in grid.columns), strict=True),
        version=version("epsim"),
        command=printable(shlex.join(["epsim", *sys.argv[1:]])),
    )
    write_text(path, page)
