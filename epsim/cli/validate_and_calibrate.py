"""The `epsim validate` and `epsim calibrate` commands, which compare the time model with measurements and fit it."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from epsim._util import shipped_paths
from epsim._util.errors import InputError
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
from epsim.cli.study_options import resumable_simulation_pool

if TYPE_CHECKING:
    from epsim.studies.validate_compute.predictions import ComputePrediction

_PUBLISHED_TABLES = shipped_paths.MEASUREMENTS, shipped_paths.MORE_MEASUREMENTS
TableFile = Annotated[Path | None, Argument(help="A CSV file of measured times. The default is the published times.")]


def validate(
    table: TableFile = None,
    calibration: CalibrationFile = None,
    report: ReportFile = None,
    csv: CsvFile = None,
    as_json: Json = False,
) -> None:
    """Predict every row of a table of measured times, and report the errors.

    The table's columns tell whether it holds dispatch and combine, compute kernels or whole serving steps.
    """
    from epsim.formats.validation import error_context
    from epsim.inputs.readers.compute_tables import read_any_measurements
    from epsim.inputs.readers.measurement_table import Measurement
    from epsim.inputs.resolve.calibration_file import resolve_calibration
    from epsim.report.accuracy import print_validation, validation_json
    from epsim.report.exports import write_csv
    from epsim.studies.calibrate.prediction_errors import predict_rows

    check_outputs(report, csv, inputs=(table, calibration))
    chosen = resolve_calibration(calibration)
    paths = [table] if table else _PUBLISHED_TABLES
    rows = [row for path in paths for row in read_any_measurements(path, _warn_of_unused if table else None)]
    if not isinstance(rows[0], Measurement):
        with error_context(table):
            predicted = _predict_compute(rows, calibration)
        _report_compute(predicted, report=report, csv=csv, as_json=as_json)
        return
    predictions = predict_rows(rows, chosen)
    if all(prediction.is_refused for prediction in predictions):
        first = predictions[0]
        raise InputError(f"{table}: no row can be predicted. Row {first.row.id}: {first.reason}")
    if as_json:
        print_json(validation_json(predictions, chosen))
    else:
        print_validation(predictions, chosen, is_published=not (table or calibration))
    if csv:
        write_csv(csv, validation_json(predictions, chosen)["rows"])
    if report:
        from epsim.report.html.command_pages import write_validation_page

        write_validation_page(report, predictions, chosen, is_published=not (table or calibration))
    raise Exit(0 if any(prediction.predicted_us for prediction in predictions) else 1)


def _warn_of_unused(columns: list[str]) -> None:
    print(f"epsim: these columns are not used: {', '.join(map(repr, columns))}.", file=sys.stderr)


def _predict_compute(rows: list[Any], calibration: Path | None) -> "list[ComputePrediction]":
    from epsim.inputs.readers.compute_tables import KernelMeasurement
    from epsim.job.compute.fitted_constants import shipped_compute_calibration
    from epsim.studies.validate_compute.predictions import predict_kernel, predict_step
    from epsim.studies.validate_compute.step_rows import simulate_rows

    if not isinstance(rows[0], KernelMeasurement):
        with resumable_simulation_pool(None) as pool:
            predictions = list(map(predict_step, rows, simulate_rows(rows, pool, calibration)))
    elif calibration:
        raise InputError("--calibration holds the constants of dispatch and combine, which no kernel row uses")
    else:
        predictions = [predict_kernel(row, shipped_compute_calibration()) for row in rows]
    if all(each.reason for each in predictions):
        raise InputError(f"no row can be predicted. Row {rows[0].id}: {predictions[0].reason}")
    return predictions


def _report_compute(
    predictions: "list[ComputePrediction]", *, report: Path | None, csv: Path | None, as_json: bool
) -> None:
    from epsim.report.compute_accuracy import compute_validation_blocks, compute_validation_json
    from epsim.report.console import show_blocks
    from epsim.report.exports import write_csv

    if as_json:
        print_json(compute_validation_json(predictions))
    else:
        show_blocks(list(compute_validation_blocks(predictions)))
    if csv:
        write_csv(csv, compute_validation_json(predictions)["rows"])
    if report:
        from epsim.report.html.command_pages import write_compute_validation_page

        write_compute_validation_page(report, predictions)


def calibrate(
    table: Annotated[
        Path | None,
        Argument(help="A CSV file of measured times, or a benchmark's log. By default, the shipped times."),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The file to write. The default is calibration.json.")
    ] = None,
    calibration: CalibrationFile = None,
    backend: Annotated[str, Option(help="sim to fit a table, or gpu to run micro-benchmarks on this machine.")] = "sim",
    topology: Annotated[str | None, Option(help="The cluster that a benchmark's log comes from.")] = None,
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Fit the model's constants to measured times, and write a file for --calibration.

    The times come from your own table or from a DeepEP benchmark's log. The fit starts from the shipped calibration, or
    from --calibration. With neither a table nor --calibration, it rebuilds the shipped calibration from the shipped
    times.
    """
    from epsim.backends.run import parse_backend
    from epsim.inputs.resolve.calibration_file import resolve_calibration
    from epsim.report.accuracy import print_fit
    from epsim.report.console import printable, show
    from epsim.studies.calibrate import fitting
    from epsim.studies.calibrate.read_rows import read_calibration_rows

    if parse_backend(backend) == "gpu":
        if table or calibration:
            raise InputError("--backend gpu takes its own measurements. Remove the table and --calibration.")
        _calibrate_gpu(output, as_json)
        return
    output = output or Path("calibration.json")
    stated = scenario_from_arguments(None, assignments, topology=topology)
    check_outputs(output, inputs=(table, calibration, stated.model_dump()))
    paths = [table] if table else [*_PUBLISHED_TABLES, shipped_paths.SHARED_GPU_MEASUREMENTS]
    tables = {path.name: read_calibration_rows(path, stated, _warn_of_unused if table else None) for path in paths}
    if table or calibration:
        rows = [row for rows in tables.values() for row in rows]
        fit = fitting.calibrate(rows, resolve_calibration(calibration), ", ".join(tables))
    else:
        fit = fitting.rebuild(tables)
    if as_json:
        print_json(fit.calibration.model_dump() | {"output": str(output)})
    else:
        print_fit(fit)
    fit.calibration.save(output)
    if not as_json:
        show(printable(f"Wrote {output}. Pass it to a command with --calibration."))


def _calibrate_gpu(output: Path | None, as_json: bool) -> None:
    from epsim.backends.gpu import detect, microbenchmarks
    from epsim.report.gpu_calibration import print_gpu_calibration

    check_outputs(output)
    machine = detect()
    calibration = microbenchmarks.calibrate(machine)
    path = microbenchmarks.save_to_cache(calibration, machine)
    if as_json:
        print_json(calibration.model_dump() | {"output": str(output or path)})
    else:
        print_gpu_calibration(calibration, path)
    if output:
        microbenchmarks.save(calibration, output)
