"""`epsim validate` and `epsim calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from epsim import shipped
from epsim.cli.options import CalibrationFile, Json, print_json

TableFile = Annotated[Path | None, Argument(help="A CSV of measured times. By default, the published ones.")]


def validate(table: TableFile = None, calibration: CalibrationFile = None, as_json: Json = False) -> None:
    """Predict every row of a table of measured times, and report the errors beside a roofline's."""
    from epsim.calibrate.validation import predict_rows
    from epsim.calibration import read_calibration
    from epsim.readers.measurements import read_measurements
    from epsim.report.accuracy import print_validation, validation_json

    constants = read_calibration(calibration)
    predictions = predict_rows(read_measurements(table or shipped.MEASUREMENTS), constants)
    if as_json:
        print_json(validation_json(predictions, constants))
    else:
        print_validation(predictions, constants, is_published=table is None)


def calibrate(
    table: TableFile = None,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")] = Path("calibration.json"),
    calibration: CalibrationFile = None,
    as_json: Json = False,
) -> None:
    """Fit the model's constants to measured times, and write a file for --calibration.

    Your own table adjusts the shipped calibration, or the one given. With no table, the shipped one is made afresh.
    """
    from epsim.calibrate import fitting
    from epsim.calibration import Calibration, read_calibration
    from epsim.files import check_writable
    from epsim.readers.measurements import read_measurements
    from epsim.report.accuracy import print_fit

    check_writable(output)
    start = read_calibration(calibration) if table or calibration else Calibration(constants={})
    table = table or shipped.MEASUREMENTS
    fit = fitting.calibrate(read_measurements(table), start, table.name)
    fit.calibration.save(output)
    if as_json:
        print_json(fit.calibration.model_dump() | {"output": str(output)})
    else:
        print_fit(fit, output)
