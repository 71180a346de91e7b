"""`epsim probe`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from epsim.cli.options import Json, print_json


def probe(
    output: Annotated[Path | None, Option("--output", "-o", help="Write this host as a scenario file.")] = None,
    root: Annotated[Path, Option(help="Where the host's proc, sys and dev folders are.")] = Path("/"),
    as_json: Json = False,
) -> None:
    """Read this host without changing it, and say which libraries and modes will work on it."""
    from epsim._util.errors import UnavailableError
    from epsim._util.files import check_writable, write_table
    from epsim.report.probe import print_probe, probe_json
    from epsim.studies import probe as probing

    if output:
        check_writable(output)
    found = probing.probe(root)
    if output and not found.facts.inventory.host:
        raise UnavailableError("No GPU is visible, so there is no cluster to write. Run this where nvidia-smi works.")
    if output:
        write_table(output, found.scenario)
    if as_json:
        print_json(probe_json(found))
    else:
        print_probe(found)
