"""Writes the tables and the plot of docs/accuracy.md: `python benchmarks/accuracy.py`. Needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from epsim._util import shipped_paths
from epsim.formats.calibration import Errors, shipped_calibration
from epsim.inputs.readers.measurement_table import read_measurements
from epsim.studies.calibrate.sensitivity import constants_of
from epsim.studies.calibrate.validation import Prediction, errors_by, predict_rows

PAGE = Path(__file__).parents[1] / "docs" / "accuracy.md"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, ["---"] * len(header), *rows])


def errors_table(heading: str, columns: dict[str, dict[str, Errors]]) -> str:
    rows = [
        [name, str(first.rows), *(f"{column[name].median:.1%} / {column[name].p90:.1%}" for column in columns.values())]
        for name, first in next(iter(columns.values())).items()
    ]
    return table([heading, "Rows", *columns], rows)


def h800_table(predictions: list[Prediction]) -> str:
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
    return table(["Mode", "EP", "Dispatch, published", "predicted", "Combine, published", "predicted"], rows)


def plot(predictions: list[Prediction]) -> None:
    figure = Figure(figsize=(6.4, 5.2), layout="constrained")
    axes = figure.subplots(
        subplot_kw={"xscale": "log", "yscale": "log", "xlabel": "published, us", "ylabel": "predicted, us"}
    )
    for kernel in sorted({prediction.row.kernel for prediction in predictions}):
        own = [prediction for prediction in predictions if prediction.row.kernel == kernel]
        axes.scatter([p.row.measured_us for p in own], [p.predicted_us for p in own], s=9, alpha=0.6, label=kernel)
    ends = 8, 60_000
    axes.fill_between(
        ends, [0.8 * end for end in ends], [1.2 * end for end in ends], color="0.9", zorder=0, label="within 20%"
    )
    axes.legend(title=f"{len(predictions)} fitted rows")
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)


def main() -> None:
    calibration, rows = shipped_calibration(), read_measurements(shipped_paths.MEASUREMENTS)
    predictions = predict_rows(rows, calibration)
    fitted, roofline = (
        errors_by(of, lambda row: row.kernel) for of in (predictions, [p.roofline for p in predictions])
    )
    constants = [[f"`{c.name}`", f"{calibration.constants[c.name]:g} {c.unit}", c.meaning] for c in constants_of(rows)]
    blocks = {
        "series": errors_table(
            "Library", {"Series left out": calibration.series_left_out, "Fitted": fitted, "Roofline": roofline}
        ),
        "teams": errors_table("Team left out", {"Error": calibration.teams_left_out}),
        "h800": h800_table(predictions),
        "constants": table(["Constant", "Value", "Meaning"], constants),
    }
    text = PAGE.read_text()
    for name, block in blocks.items():
        text = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", rf"\g<1>{block}", text)
    PAGE.write_text(text)
    plot(predictions)


if __name__ == "__main__":
    main()
