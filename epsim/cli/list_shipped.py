"""The `epsim list` command, which lists the presets, libraries and scenarios that come with epsim."""

from typing import Annotated

import typer

from epsim.cli.options import Json, print_json
from epsim.cli.process import loading_modules

Markdown = Annotated[bool, typer.Option("--markdown", help="Print every library's options and rules as Markdown.")]


def list_shipped(as_json: Json = False, markdown: Markdown = False) -> None:
    """List the topologies, models, libraries and scenarios that come with epsim, and what runs where."""
    with loading_modules(runs_only_epsim=True):
        from epsim import libraries
        from epsim._util.write_output import write_stdout
        from epsim.report.list_shipped import catalogue_json, print_catalogue, print_support_matrix

        libraries.find_all()

    if as_json:
        print_json(catalogue_json())
    elif markdown:
        from epsim.report.library_reference import library_reference

        write_stdout(library_reference().removesuffix("\n"))
    else:
        print_catalogue()
        print_support_matrix()  # This takes seconds, so it comes last.
