"""Errors against measured times, and fitted constants."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.table import Table

from epsim.formats.calibration import Calibration, Errors
from epsim.inputs.readers.measurement_table import Measurement
from epsim.report.console import printable, show, table
from epsim.studies.calibrate.validation import Prediction, errors_by

if TYPE_CHECKING:
    from epsim.studies.calibrate.fitting import Fit

_GROUPINGS: dict[str, Callable[[Measurement], str]] = {
    "library and mode": lambda row: row.kernel,
    "hardware": lambda row: f"{row.gpu}, {row.network or 'NVLink'}",
}


def validation_json(predictions: Sequence[Prediction], calibration: Calibration) -> dict[str, Any]:
    def grouped(of: Sequence[Prediction]) -> dict[str, Any]:
        return {name: errors.model_dump() for key in _GROUPINGS.values() for name, errors in errors_by(of, key).items()}

    return {
        "format": 1,
        "rows": [
            prediction.row.model_dump(include={"id", "measured_us", "roofline_us", "source"})
            | {"predicted_us": prediction.predicted_us, "evidence": prediction.evidence, "reason": prediction.reason}
            for prediction in predictions
        ],
        "errors": grouped(predictions),
        "roofline_errors": grouped([prediction.roofline for prediction in predictions]),
    } | calibration.model_dump(include={"series_left_out", "teams_left_out"})


def print_validation(predictions: Sequence[Prediction], calibration: Calibration, *, is_published: bool) -> None:
    if any(prediction.error is not None for prediction in predictions):
        show("Errors are median / 90th percentile." + " These rows were fitted." * is_published, "")
        for grid in error_tables(predictions):
            show(grid, "")
    unmeasured = table("row", "predicted us", "evidence", right=("predicted us",))
    for prediction in predictions:
        if prediction.predicted_us and prediction.row.measured_us is None:
            unmeasured.add_row(printable(prediction.row.id), f"{prediction.predicted_us:.1f}", prediction.evidence)
    if unmeasured.row_count:
        show(unmeasured, "")
    _print_skipped(predictions)
    _print_held_out(calibration)
    if is_published:
        sources = Counter(f"{p.row.source.split(' systems/')[0].split(' @')[0]} ({p.row.licence})" for p in predictions)
        show("Measured and published by:", *(f"  {source}: {count} rows" for source, count in sources.most_common()))


def print_fit(fit: "Fit", output: Path) -> None:
    constants = table("constant", "value", "unit", "meaning", right=("value",))
    for key, constant in fit.model.constants.items():
        constants.add_row(key, f"{fit.calibration.constants[key]:g}", constant.unit, constant.meaning)
    fitted, left_out = (errors_by(rows, lambda row: row.kernel) for rows in (fit.fitted, fit.series_left_out))
    show(constants, "", error_table("median / p90 error", fitted=fitted, **{"series left out": left_out}), "")
    _print_skipped(fit.skipped)
    show(f"Wrote {output}. Give it to any command with --calibration.")


def _print_held_out(calibration: Calibration) -> None:
    if calibration.series_left_out:
        show(f"Accuracy to quote: from fits on {'; '.join(calibration.fitted_on)}, without the rows predicted.", "")
        show(error_table("a series left out", epsim=calibration.series_left_out), "")
    if calibration.teams_left_out:
        show(error_table("a team left out", epsim=calibration.teams_left_out), "")


def _print_skipped(predictions: Sequence[Prediction]) -> None:
    reasons = Counter(prediction.reason for prediction in predictions if prediction.reason)
    if reasons:
        show("Not predicted:", *(f"  {count} rows: {printable(why)}" for why, count in reasons.most_common()), "")


def error_tables(predictions: Sequence[Prediction]) -> list[Table]:
    rooflines = [prediction.roofline for prediction in predictions]
    return [
        error_table(heading, epsim=errors_by(predictions, key), roofline=errors_by(rooflines, key))
        for heading, key in _GROUPINGS.items()
    ]


def error_table(heading: str, **columns: dict[str, Errors]) -> Table:
    grid = table(heading, "rows", *columns, right=("rows", *columns))
    for name, first in next(iter(columns.values())).items():
        cells = [column.get(name) for column in columns.values()]
        grid.add_row(printable(name), str(first.rows), *(f"{c.median:.1%} / {c.p90:5.1%}" if c else "-" for c in cells))
    return grid
