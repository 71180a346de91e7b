"""The output of `epsim validate` and `epsim calibrate`: errors against measured times, and the fitted constants."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from epsim.formats.calibration import Calibration, Errors
from epsim.inputs.readers.measurement_table import Measurement
from epsim.report.blocks import Table
from epsim.report.console import printable, show, table
from epsim.studies.calibrate.prediction_errors import RowPrediction, by_hardware, by_kernel, errors_by

if TYPE_CHECKING:
    from epsim.studies.calibrate.fitting import Fit

_GROUPINGS: dict[str, Callable[[RowPrediction], str]] = {"library and mode": by_kernel, "hardware": by_hardware}
ERROR_LEGEND = "Errors are the median / 90th percentile of |predicted / measured - 1|."


def validation_json(predictions: Sequence[RowPrediction], calibration: Calibration) -> dict[str, Any]:
    """Returns the object that `epsim validate --json` prints."""
    return {
        "format": 1,
        "rows": [
            prediction.row.model_dump(include={"id", "measured_us", "roofline_us", "source"})
            | {"predicted_us": prediction.predicted_us, "range_us": prediction.range_us}
            | {"evidence": prediction.evidence, "reason": prediction.reason}
            for prediction in predictions
        ],
        "errors": _errors_json(predictions),
        "roofline_errors": _errors_json([prediction.roofline for prediction in predictions]),
    } | calibration.model_dump(include={"series_left_out", "teams_left_out"})


def _errors_json(predictions: Sequence[RowPrediction]) -> dict[str, Any]:
    return {
        name: errors.model_dump() for key in _GROUPINGS.values() for name, errors in errors_by(predictions, key).items()
    }


def print_validation(predictions: Sequence[RowPrediction], calibration: Calibration, *, is_published: bool) -> None:
    """Prints the output of `epsim validate`. `is_published` says that the table and the constants are shipped."""
    if any(prediction.error is not None for prediction in predictions):
        show(ERROR_LEGEND)
        if is_published:
            show("The shipped constants were fitted to these rows.")
        for grid in error_tables(predictions):
            show("", grid)
        ranges = ((each.evidence, each.range_us, each.row.measured_us) for each in predictions)
        show("", *describe_held_ranges(ranges), "")
    unmeasured = table("row", "predicted (us)", "range (us)", "evidence", right=("predicted (us)", "range (us)"))
    for prediction in predictions:
        if prediction.range_us and prediction.row.measured_us is None:
            times = f"{prediction.predicted_us:.1f}", "{:.1f} to {:.1f}".format(*prediction.range_us)
            unmeasured.add_row(printable(prediction.row.id), *times, prediction.evidence)
    if unmeasured.rows:
        show(unmeasured, "")
    _print_skipped(predictions)
    _print_held_out_errors(calibration)
    if is_published:
        _print_sources([prediction.row for prediction in predictions])


def describe_held_ranges(rows: Iterable[tuple[str | None, tuple[float, float] | None, float | None]]) -> list[str]:
    """Says how many measured times lie in their ranges. Each row is a label, a range and a measured time."""
    is_held = defaultdict[str | None, list[bool]](list)
    for label, likely_range, measured in rows:
        if likely_range and measured:
            is_held[label].append(likely_range[0] <= measured <= likely_range[1])
    return [
        f"The ranges labelled {label} hold {sum(held)} of {_format_rows(len(held))}." for label, held in is_held.items()
    ]


def print_fit(fit: "Fit") -> None:
    """Prints the output of `epsim calibrate`."""
    constants = table("constant", "value", "unit", "kind", "meaning", right=("value",))
    for key, constant in fit.model.constants.items():
        kind = "empirical" if constant.empirical else ""
        constants.add_row(key, f"{fit.calibration.constants[key]:g}", constant.unit, kind, constant.meaning)
    show(constants, "")
    if any(constant.empirical for constant in fit.model.constants.values()):
        show("An empirical constant is a fitted delay for something that epsim does not simulate.")
    fitted, left_out = (errors_by(rows, by_kernel) for rows in (fit.fitted, fit.series_left_out))
    show(ERROR_LEGEND, "", error_table("library and mode", fitted=fitted, **{"series left out": left_out}), "")
    _print_skipped(fit.skipped)


def _print_held_out_errors(calibration: Calibration) -> None:
    if calibration.series_left_out:
        show(
            "The errors below are the ones to quote, because each row was predicted by a fit that left it out.",
            f"The calibration was fitted to: {'; '.join(calibration.fitted_on)}.",
            "",
        )
        show(error_table("series left out", epsim=calibration.series_left_out), "")
    if calibration.teams_left_out:
        show(error_table("team left out", epsim=calibration.teams_left_out), "")


def _print_skipped(predictions: Sequence[RowPrediction]) -> None:
    if lines := skipped_lines((prediction.row.id, prediction.reason) for prediction in predictions):
        show(*lines, "")


def skipped_lines(ids_and_reasons: Iterable[tuple[str, str]]) -> list[str]:
    """Returns a line for each reason that is not empty, with the first row that has it."""
    ids = defaultdict[str, list[str]](list)
    for row_id, reason in filter(itemgetter(1), ids_and_reasons):
        ids[reason].append(row_id)
    most_common = sorted(ids, key=lambda reason: -len(ids[reason]))
    lines = [
        printable(f"  {_format_rows(len(ids[reason]))}: {reason} (first: {ids[reason][0]})") for reason in most_common
    ]
    return ["These rows were not predicted:", *lines] if lines else []


def _print_sources(rows: Sequence[Measurement]) -> None:
    # The file and the commit are cut from each source, so that one project gets one line.
    sources = Counter(f"{row.source.split(' systems/')[0].split(' @')[0]} ({row.licence})" for row in rows)
    lines = [f"  {source}: {_format_rows(count)}" for source, count in sources.most_common()]
    show("The times were measured and published by:", *lines)


def _format_rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def error_tables(predictions: Sequence[RowPrediction]) -> list[Table]:
    """Returns tables of epsim's and the roofline model's errors, by library and mode and then by hardware."""
    rooflines = [prediction.roofline for prediction in predictions]
    return [
        error_table(heading, epsim=errors_by(predictions, key), roofline=errors_by(rooflines, key))
        for heading, key in _GROUPINGS.items()
    ]


def error_table(heading: str, **columns: dict[str, Errors]) -> Table:
    """Returns a table with one column of errors per keyword. The first keyword's groups are the rows."""
    grid = table(heading, "rows", *columns, right=("rows", *columns))
    for name, first in next(iter(columns.values())).items():
        cells = [_format_errors(column.get(name)) for column in columns.values()]
        grid.add_row(printable(name), str(first.rows), *cells)
    return grid


def _format_errors(errors: Errors | None) -> str:
    return f"{errors.median:.1%} / {errors.p90:5.1%}" if errors else "-"
