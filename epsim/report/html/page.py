"""Writes blocks and charts as one HTML file, which needs no network and runs no script."""

import shlex
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, PackageLoader

from epsim._util.write_output import write_text
from epsim.report.blocks import Block
from epsim.report.console import printable
from epsim.report.html.svg_chart import Chart


def write_page(path: Path, title: str, headline: str, blocks: Sequence[Block | Chart]) -> None:
    """Writes the page. Its footer records epsim's version and the command line."""
    environment = Environment(loader=PackageLoader("epsim.report.html"), autoescape=True, trim_blocks=True)
    page = environment.get_template("page.html").render(
        title=printable(title),
        headline=headline,
        blocks=blocks,
        version=version("epsim"),
        command=printable(shlex.join(["epsim", *sys.argv[1:]])),
    )
    write_text(path, page)
