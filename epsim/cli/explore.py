"""`epsim explore`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from epsim.cli.options import Assignments, CalibrationFile, Json, check_outputs, print_json, stated_scenario


def explore(
    scenario: Annotated[str, Argument(help="A scenario file, or the name of a shipped one.")],
    schedules: Annotated[int | None, Option(help="How many to try. By default the scenario's, or 200.")] = None,
    assignments: Assignments = None,
    case: Annotated[str | None, Option(help="Explore only this case of the scenario.")] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write the failure. By default NAME.replay.toml.")
    ] = None,
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Run a scenario under many seeded schedules. A failure is shrunk, and written as a scenario that replays it."""
    from epsim.formats.scenario import find_scenario
    from epsim.formats.validation import error_context
    from epsim.report.exploration import print_exploration
    from epsim.studies.explore.cases import Exploration

    path = find_scenario(scenario)
    stated = stated_scenario(scenario, assignments, schedules=schedules, calibration=calibration)
    check_outputs(output, inputs=(path, stated.model_dump()))
    with error_context(scenario):
        exploration = Exploration(stated, output or Path(f"{path.stem}.replay.toml"), only=case)
        misses = [exploration.unmet(name) for name in exploration.chosen]
    if as_json:
        print_json(exploration.as_json())
    else:
        print_exploration(exploration)
    raise typer.Exit(1 if any(misses) else 0)
