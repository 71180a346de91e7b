"""`epsim sweep`."""

from typing import Annotated

import typer
from typer import Argument, Option

from epsim.cli.options import (
    Assignments,
    CalibrationFile,
    CsvFile,
    Json,
    ReportFile,
    check_outputs,
    print_json,
    stated_scenario,
)
from epsim.cli.study_options import Scheduler, axes, simulating

_AXIS = "KEY=A,B,..."


def sweep(
    scenario: Annotated[str | None, Argument(help="A scenario file, or the name of a shipped one.")] = None,
    vary: Annotated[
        list[str] | None, Option(metavar=_AXIS, help="A key and its values, the baseline first. `none` unsets it.")
    ] = None,
    each: Annotated[bool, Option("--each", help="Change one key at a time, and not all together.")] = False,
    by: Annotated[list[str] | None, Option(metavar=_AXIS, help="Compare apart for each of these values.")] = None,
    over: Annotated[
        list[str] | None, Option(metavar=_AXIS, help="Give the median and the worst over these, such as seeds 0..15.")
    ] = None,
    topology: Annotated[str | None, Option(help="As for run; so are the next five.")] = None,
    library: str | None = None,
    model: str | None = None,
    mode: str | None = None,
    ep: int | None = None,
    tokens: int | None = None,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    scheduler: Scheduler = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Vary any keys of a scenario: what each change costs, and where the bottleneck moves."""
    from epsim.formats.validation import error_context
    from epsim.report.console import show_blocks
    from epsim.report.exports import write_csv
    from epsim.report.sweep import answer, sweep_blocks
    from epsim.studies.sweep import Grid, run_sweep

    grid = Grid(vary=axes("--vary", vary), by=axes("--by", by), over=axes("--over", over), each=each)
    flags = {"topology": topology, "library": library, "model": model, "mode": mode, "ep": ep, "tokens": tokens}
    stated = stated_scenario(scenario, assignments, calibration=calibration, **flags)
    check_outputs(report, csv, inputs=(scenario, stated.model_dump(), grid.vary, grid.by, grid.over))
    with simulating(scheduler) as simulator:
        with error_context(scenario):
            found = run_sweep(stated, grid, simulator)
        if csv:
            write_csv(csv, found.as_json()["rows"])
        if report:
            from epsim.report.command_pages import write_sweep_page

            write_sweep_page(report, found)
    if as_json:
        print_json(found.as_json())
    else:
        show_blocks([answer(found), *sweep_blocks(found)])
    raise typer.Exit(0 if any(not variant.point.cause for group in found.groups for variant in group) else 1)
