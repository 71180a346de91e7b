"""The `epsim sweep` command."""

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
    scenario_from_arguments,
)
from epsim.cli.process import loading_modules
from epsim.cli.study_options import Scheduler, parse_axes, resumable_simulation_pool

_AXIS_METAVAR = "KEY=A,B,..."


def sweep(
    scenario: Annotated[str | None, Argument(help="A scenario file, or the name of a shipped one.")] = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar=_AXIS_METAVAR,
            help="A scenario key and its values. The first is the baseline; `none` unsets the key.",
        ),
    ] = None,
    each: Annotated[
        bool, Option("--each", help="Change one key at a time, instead of trying every combination.")
    ] = False,
    by: Annotated[
        list[str] | None, Option(metavar=_AXIS_METAVAR, help="Make a separate comparison for each of these values.")
    ] = None,
    over: Annotated[
        list[str] | None,
        Option(
            metavar=_AXIS_METAVAR, help="Report the median and the worst run over these values, such as seeds 0..15."
        ),
    ] = None,
    topology: Annotated[str | None, Option(help="A topology preset or file.")] = None,
    library: Annotated[str | None, Option(help="The communication library.")] = None,
    model: Annotated[str | None, Option(help="A model preset, or a Hugging Face config.json.")] = None,
    mode: Annotated[str | None, Option(help="The mode: normal, low_latency or engram.")] = None,
    ep: Annotated[int | None, Option(help="The EP size.")] = None,
    tokens: Annotated[int | None, Option(help="The batch, in tokens per GPU.")] = None,
    assignments: Assignments = None,
    calibration: CalibrationFile = None,
    scheduler: Scheduler = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Vary keys of a scenario, and show how each change affects the time and the bottleneck."""
    with loading_modules():
        from epsim.backends.run import check_arguments
        from epsim.formats.validation import error_context
        from epsim.report.console import show_blocks
        from epsim.report.exports import write_csv
        from epsim.report.sweep import sweep_blocks, sweep_headline
        from epsim.studies.sweep import SweepGrid, run_sweep

    grid = SweepGrid(
        vary=parse_axes("--vary", vary), by=parse_axes("--by", by), over=parse_axes("--over", over), each=each
    )
    flags = {"topology": topology, "library": library, "model": model, "mode": mode, "ep": ep, "tokens": tokens}
    base = scenario_from_arguments(scenario, assignments, calibration=calibration, **flags)
    check_outputs(report, csv, inputs=(scenario, base.model_dump(), grid.vary, grid.by, grid.over))
    with resumable_simulation_pool(scheduler) as pool:
        with error_context(scenario):
            check_arguments(base)
            result = run_sweep(base, grid, pool)
        if as_json:
            print_json(result.as_json())
        else:
            show_blocks([sweep_headline(result), *sweep_blocks(result)])
        if csv:
            write_csv(csv, result.as_json()["rows"])
        if report:
            from epsim.report.html.command_pages import write_sweep_page

            write_sweep_page(report, result)
    raise typer.Exit(0 if any(not variant.median.fatal_finding for variant in result.variants) else 1)
