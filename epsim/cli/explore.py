"""The `epsim explore` command, which looks for hangs and races under many schedules."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from epsim.cli.options import Assignments, CalibrationFile, Json, check_outputs, print_json, scenario_from_arguments


def explore(
    scenario: Annotated[str, Argument(help="A scenario file, or the name of a shipped scenario.")],
    schedules: Annotated[
        int | None, Option(help="The number of schedules to try. The default is the scenario's, or else 200.")
    ] = None,
    assignments: Assignments = None,
    case: Annotated[str | None, Option(help="Explore only this case of the scenario.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The replay file to write. The default is NAME.replay.toml.")
    ] = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Run a scenario under many seeded schedules to find hangs and races.

    A failure is shrunk to a smaller scenario, which is written to a file that replays it.
    """
    from epsim.formats.scenario_lookup_and_paths import find_scenario
    from epsim.formats.validation import error_context
    from epsim.report.exploration import print_exploration
    from epsim.studies.explore.case_explorer import CaseExplorer

    path = find_scenario(scenario)
    stated = scenario_from_arguments(scenario, assignments, schedules=schedules, calibration=calibration)
    check_outputs(output, inputs=(path, stated.model_dump()))
    with error_context(scenario):
        explorer = CaseExplorer(stated, output or Path(f"{path.stem}.replay.toml"), only=case)
        unmet_expectations = [explorer.unmet(name) for name in explorer.chosen]
    if as_json:
        print_json(explorer.as_json())
    else:
        print_exploration(explorer)
    raise typer.Exit(1 if any(unmet_expectations) else 0)
