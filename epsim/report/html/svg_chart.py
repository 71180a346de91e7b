"""The colours and style that all charts share, and the conversion of a Matplotlib figure to inline SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, NullLocator

DARK_GREY, MID_GREY, LIGHT_GREY = "#1f2933", "#616e7c", "#e4e7eb"
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b8794")
"""The Okabe-Ito palette, whose colours readers with colour blindness can tell apart."""


@dataclass(frozen=True)
class Chart:
    """An `<svg>` element and its caption."""

    svg: Markup
    caption: str

    @classmethod
    def from_figure(cls, figure: Figure, caption: str) -> "Chart":
        """Renders the figure. Call this inside `styled_figure`, whose settings also apply to the rendering."""
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
        svg = text.getvalue()
        # The SVG is safe to embed, because Matplotlib escapes the text that it is given.
        return cls(Markup(svg[svg.index("<svg") :]), caption)


@contextmanager
def styled_figure(height_inches: float) -> Iterator[Figure]:
    """Yields an empty figure of the page's width. Its text is not turned into outlines, and `$` starts no formula."""
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "epsim",
        "text.parse_math": False,
        "font.size": 9,
        "axes.prop_cycle": f"cycler(color={list(COLOURS)})",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": MID_GREY,
        "grid.color": LIGHT_GREY,
        "legend.frameon": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # A glyph that Matplotlib lacks does not matter, because the browser draws the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield Figure(figsize=(10, height_inches), layout="constrained")


def set_log_axes(axes: Axes, x_label: str, x_ticks: Sequence[int] = ()) -> None:
    axes.set(xscale="log", yscale="log", xlabel=x_label)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
        axis.set_minor_formatter(NullFormatter())
    if x_ticks:
        axes.set_xticks(sorted(set(x_ticks)))
        axes.xaxis.set_minor_locator(NullLocator())
    axes.grid()
    axes.set_axisbelow(True)
