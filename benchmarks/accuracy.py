"""Writes the tables and the plot of docs/accuracy.md. Run it with `python benchmarks/accuracy.py`.

It fits nothing. The constants' values and the held-out errors come from the shipped calibration.
"""

import re
from pathlib import Path

from matplotlib.figure import Figure

from epsim import libraries
from epsim._util import shipped_paths
from epsim.backends.sim.predict import run_protocol
from epsim.formats.calibration import Calibration, Errors, shipped_calibration
from epsim.inputs.readers.measurement_table import Measurement, read_measurements
from epsim.inputs.resolve import resolve
from epsim.job.time_model_constants import Constant
from epsim.studies.calibrate.prediction_errors import (
    RowPrediction,
    errors_by,
    predict_rows,
    summarise_errors,
)
from epsim.studies.calibrate.row_scenarios import group_by_simulation, row_to_scenario
from epsim.studies.parallel import parallel_map

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def format_errors(errors: Errors | None) -> str:
    return f"{errors.median:.1%} / {errors.p90:.1%}" if errors else "-"


def errors_table(heading: str, columns: dict[str, dict[str, Errors]]) -> str:
    rows = [
        [name, str(first.rows), *(format_errors(column.get(name)) for column in columns.values())]
        for name, first in next(iter(columns.values())).items()
    ]
    return markdown_table([heading, "Rows", *columns], rows)


def series_table(rows: list[Measurement], left_out: dict[str, Errors], fitted: list[RowPrediction]) -> str:
    def by_library(predictions: list[RowPrediction]) -> dict[str, Errors]:
        return errors_by(predictions, lambda each: each.row.library)

    columns = {
        "Series left out": left_out,
        "Fitted": by_library(fitted),
        "No fit": by_library(predict_rows(rows, Calibration(constants={}))),
        "Roofline": by_library([prediction.roofline for prediction in fitted]),
    }
    return errors_table("Library", columns)


def ranges_table(calibration: Calibration) -> str:
    rows = [
        [left_out, f"`{label}`", str(check.rows), f"{check.held:.1%}", "{:.2f} to {:.2f}".format(*check.median_range)]
        for left_out, checks in calibration.range_checks.items()
        for label, check in checks.items()
    ]
    return markdown_table(["Left out", "Label", "Rows", "Inside the range", "Median range (x the prediction)"], rows)


def h800_table(predictions: list[RowPrediction]) -> str:
    """Returns DeepEP's own published H800 times beside the predictions."""
    cells: dict[tuple[str, int], dict[str, str]] = {}
    for prediction in predictions:
        row = prediction.row
        if (row.team, row.gpu) == ("deepseek", "H800"):
            mode = (
                "normal" if row.mode == "normal" else f"low latency, {'NVLink' if row.ll_uses_nvlink else 'RDMA only'}"
            )
            cell = f"{row.measured_us:.0f} | {prediction.predicted_us:.0f} ({prediction.error:+.0%})"
            cells.setdefault((mode, row.ep), {})[row.phase] = cell
    rows = [[mode, str(ep), phases["dispatch"], phases["combine"]] for (mode, ep), phases in sorted(cells.items())]
    times = [f"{phase}, {source} (us)" for phase in ("Dispatch", "Combine") for source in ("published", "predicted")]
    return markdown_table(["Mode", "EP size", *times], rows)


def shared_gpu_table(fitted: list[RowPrediction], held_out: list[RowPrediction]) -> str:
    """Returns the errors against the real DeepEP with all ranks on one GPU."""

    def errors(predictions: list[RowPrediction], mode: str, phases: tuple[str, ...]) -> list[str]:
        found = summarise_errors(each for each in predictions if each.row.mode == mode and each.row.phase in phases)
        return [str(found.rows), format_errors(found)] if found else ["0", "-"]

    both = ("dispatch", "combine")
    groups = [("normal", both), ("normal", both[:1]), ("normal", both[1:]), ("low_latency", both)]
    rows = [[group[0], " and ".join(group[1]), *errors(held_out, *group), *errors(fitted, *group)] for group in groups]
    return markdown_table(["Mode", "Call", "Rows set aside", "Error", "Rows fitted", "Error"], rows)


def find_constants(row: Measurement) -> dict[str, Constant]:
    """Returns the constants that the row's simulation reads, by key."""
    job = resolve(row_to_scenario(row))
    run_protocol(job, libraries.find(job.stack.library), audit=False)
    return job.constants_used


def constants_table(rows: list[Measurement], calibration: Calibration) -> str:
    """Returns a table of the constants that the rows depend on."""
    constants: dict[str, Constant] = {}
    for used in parallel_map(
        find_constants, [rows[group[0]] for group in group_by_simulation(rows)], "Finding the constants"
    ):
        constants |= used
    lines = []
    for key, constant in sorted(constants.items()):
        value = calibration.constants[key]
        notes = ["empirical"] if constant.empirical else []
        if value in constant.bounds:
            notes.append("at its lower bound" if value == constant.bounds[0] else "at its upper bound")
        lines.append([f"`{key}`", f"{value:g} {constant.unit}", ", ".join(notes), constant.meaning])
    return markdown_table(["Constant", "Value", "Notes", "Meaning"], lines)


def write_plot(predictions: list[RowPrediction]) -> None:
    figure = Figure(figsize=(6.4, 5.2), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xscale": "log", "yscale": "log", "xlabel": "published time (us)", "ylabel": "predicted time (us)"}
    )
    for library in sorted({prediction.row.library for prediction in predictions}):
        group = [prediction for prediction in predictions if prediction.row.library == library]
        measured_us, predicted_us = [each.row.measured_us for each in group], [each.predicted_us for each in group]
        axes.scatter(measured_us, predicted_us, s=9, alpha=0.6, label=library)
    limits_us = 8, 150_000
    lower_us, upper_us = ([factor * limit_us for limit_us in limits_us] for factor in (0.8, 1.2))
    axes.fill_between(limits_us, lower_us, upper_us, color="0.9", zorder=0, label="within 20%")
    axes.legend(title=f"{len(predictions)} fitted rows")
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def main() -> None:
    calibration, paths = shipped_calibration(), (shipped_paths.MEASUREMENTS, shipped_paths.MORE_MEASUREMENTS)
    tables, rows, predictions = {}, [], []
    for path in paths:
        table = read_measurements(path)
        fitted = predict_rows(table, calibration)
        tables[path.stem] = series_table(table, calibration.tables_series_left_out[path.name], fitted)
        rows, predictions = rows + table, predictions + fitted
    shared_rows, held_out_rows = map(
        read_measurements, (shipped_paths.SHARED_GPU_MEASUREMENTS, shipped_paths.SHARED_GPU_HELD_OUT)
    )
    teams = {"all", *(row.team for row in rows)}
    team_errors = {team: errors for team, errors in calibration.teams_left_out.items() if team in teams}
    tables |= {
        "teams": errors_table("Team left out", {"Error": team_errors}),
        "ranges": ranges_table(calibration),
        "h800": h800_table(predictions),
        "constants": constants_table(rows + shared_rows, calibration),
        "shared": shared_gpu_table(predict_rows(shared_rows, calibration), predict_rows(held_out_rows, calibration)),
    }
    text = PAGE.read_text()
    for name, table in tables.items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{table}", text)
    PAGE.write_text(text)
    write_plot(predictions)


if __name__ == "__main__":
    main()
