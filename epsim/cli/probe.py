"""The `epsim probe` command, which checks which libraries will work on this host."""

from pathlib import Path
from typing import Annotated

from typer import Option

from epsim.cli.options import Json, check_outputs, print_json


def probe(
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write a scenario file that describes this host.")
    ] = None,
    root: Annotated[Path, Option(help="The folder that holds the host's proc, sys and dev folders.")] = Path("/"),
    as_json: Json = False,
) -> None:
    """Inspect this host without changing it, and predict which libraries and modes will work on it."""
    from epsim._util.errors import UnavailableError
    from epsim._util.toml_and_json import write_table
    from epsim.report.probe import print_probe, probe_json
    from epsim.studies.probe import probe as probe_host

    check_outputs(output)
    result = probe_host(root)
    if output and not result.facts.inventory.host:
        raise UnavailableError("No GPU is visible, so there is no cluster to write. Run this where nvidia-smi works.")
    if output:
        write_table(output, result.scenario)
    if as_json:
        print_json(probe_json(result))
    else:
        print_probe(result)
