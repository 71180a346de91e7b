"""The output of `epsim validate` for a table of kernel or step times."""

from collections.abc import Iterator, Sequence
from typing import Any

from epsim.formats.calibration import Errors
from epsim.job.compute.fitted_constants import shipped_compute_calibration
from epsim.report.accuracy import ERROR_LEGEND, describe_held_ranges, error_table, skipped_lines
from epsim.report.blocks import Block
from epsim.report.console import format_number, heading, table_from_columns
from epsim.studies.validate_compute.predictions import ComputePrediction, errors_by_group


def compute_validation_json(predictions: Sequence[ComputePrediction]) -> dict[str, Any]:
    return {
        "format": 1,
        "rows": [each.as_json() for each in predictions],
        "errors": {name: errors.model_dump() for name, errors in errors_by_group(predictions).items()},
        "held_out_errors": {name: errors.model_dump() for name, errors in _held_out(predictions)[1].items()},
    }


def compute_validation_blocks(predictions: Sequence[ComputePrediction]) -> Iterator[Block]:
    if errors := errors_by_group(predictions):
        yield ERROR_LEGEND
        yield error_table("this table", epsim=errors)
        yield from describe_held_ranges((each.evidence, each.likely_range, each.measured) for each in predictions)
    if unmeasured := [each for each in predictions if each.predicted and not each.measured]:
        columns = {
            "row": [each.row.id for each in unmeasured],
            f"predicted ({unmeasured[0].unit})": [format_number(each.predicted) for each in unmeasured],
            "likely range": [" to ".join(map(format_number, each.likely_range or ())) for each in unmeasured],
            "evidence": [each.evidence or "" for each in unmeasured],
        }
        yield heading("Rows without a measured time")
        yield table_from_columns(columns, left=("row", "evidence"))
    yield from skipped_lines((each.row.id, each.reason) for each in predictions)
    left_out, held_out = _held_out(predictions)
    yield heading(f"For comparison, the errors on the shipped table with each {left_out} left out of the fit")
    yield error_table("rows of", epsim=held_out)


def _held_out(predictions: Sequence[ComputePrediction]) -> tuple[str, dict[str, Errors]]:
    calibration = shipped_compute_calibration()
    return ("model", calibration.kernel_errors) if predictions[0].unit == "us" else ("team", calibration.step_errors)
