"""`epsim run`."""

from typing import Annotated

import typer
from typer import Argument, Option

from epsim.cli.options import CalibrationFile, Json, parse_settings, print_json


def run(
    scenario: Annotated[str | None, Argument(help="A scenario file, or the name of a shipped one.")] = None,
    topology: Annotated[str | None, Option(help="A preset or a topology file.")] = None,
    library: Annotated[str | None, Option(help="The communication library.")] = None,
    model: Annotated[str | None, Option(help="A preset or a Hugging Face config.json.")] = None,
    mode: Annotated[str | None, Option(help="normal, low_latency or engram.")] = None,
    ep: Annotated[int | None, Option(help="The number of ranks.")] = None,
    tokens: Annotated[int | None, Option(help="Tokens on each rank.")] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Any scenario key, such as stack.nccl=2.32.3."),
    ] = None,
    case: Annotated[str | None, Option(help="Run only this case of the scenario.")] = None,
    backend: Annotated[str, Option(help="sim, or gpu to run on this machine beside the prediction.")] = "sim",
    calibration: CalibrationFile = None,
    verbose: Annotated[bool, Option("--verbose", "-v", help="Also print every value that was filled in.")] = False,
    as_json: Json = False,
) -> None:
    """Run a scenario: whether it works, how long it takes, and if it fails, why."""
    from epsim.report.terminal import print_suite
    from epsim.runner.suite import Suite
    from epsim.scenario import Scenario, find_scenario, load
    from epsim.schema import blamed_on

    flags = {
        "cluster.topology": topology,
        "stack.library": library,
        "workload.model": model,
        "workload.mode": mode,
        "workload.ep": ep,
        "workload.tokens": tokens,
        "calibration": calibration,
    }
    settings = {key: value for key, value in flags.items() if value is not None} | parse_settings(assignments or [])
    stated = Scenario() if scenario is None else load(find_scenario(scenario))
    with blamed_on(scenario):
        suite = Suite(stated.override(settings), backend, only=case)
        misses = {name: suite.unmet(name) for name in suite.chosen}
    if as_json:
        print_json(suite.as_json())
    else:
        print_suite(suite, verbose=verbose)
    raise typer.Exit(1 if any(misses.values()) else 0)
