"""Predicts each row of a table, by the same path as `epsim run`, and sums up the errors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from epsim._util.errors import InputError
from epsim.backends.sim.predict import predict
from epsim.formats.calibration import Calibration, Errors
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.studies.calibrate.row_scenarios import runs, scenario_of, time_of
from epsim.studies.parallel import parallel_map


@dataclass(frozen=True)
class Prediction:
    row: Measurement
    predicted_us: float | None
    evidence: str | None = None
    reason: str = ""
    """Why there is no time."""
    is_refused: bool = False
    """The row is bad input, and not a run that fails."""

    @property
    def error(self) -> float | None:
        return self.predicted_us / self.row.measured_us - 1 if self.predicted_us and self.row.measured_us else None

    @property
    def roofline(self) -> "Prediction":
        return Prediction(self.row, self.row.roofline_us if self.predicted_us else None)


def predict_rows(rows: Sequence[Measurement], calibration: Calibration) -> list[Prediction]:
    return predict_each([(row, calibration) for row in rows])


def predict_each(rows: Sequence[tuple[Measurement, Calibration]]) -> list[Prediction]:
    """Rows that one run answers must come with the same calibration."""
    groups = runs(row for row, _ in rows)
    work = [([rows[index][0] for index in group], rows[group[0]][1]) for group in groups]
    by_index: dict[int, Prediction] = {}
    for group, predictions in zip(groups, parallel_map(_predict_run, work, "Predicting"), strict=True):
        by_index |= dict(zip(group, predictions, strict=True))
    return [by_index[index] for index in range(len(rows))]


def _predict_run(work: tuple[list[Measurement], Calibration]) -> list[Prediction]:
    rows, calibration = work
    try:
        result = predict(replace(resolve(scenario_of(rows[0])), calibration=calibration))
    except InputError as error:
        return [Prediction(row, None, reason=str(error), is_refused=True) for row in rows]
    if result.outcome != "ok":
        return [Prediction(row, None, reason=f"{result.outcome}: {result.findings[0].message}") for row in rows]
    return [Prediction(row, time_of(row, result.phases), result.evidence) for row in rows]


def errors_of(predictions: Iterable[Prediction]) -> Errors | None:
    errors = [abs(error) for prediction in predictions if (error := prediction.error) is not None]
    if not errors:
        return None
    median, p90 = np.quantile(errors, [0.5, 0.9]).round(4).tolist()
    return Errors(rows=len(errors), median=median, p90=p90)


def grouped(predictions: Sequence[Prediction], key: Callable[[Measurement], str]) -> dict[str, list[Prediction]]:
    """For "all", and for each value of `key`."""
    groups = {"all": list(predictions)}
    for prediction in sorted(predictions, key=lambda prediction: key(prediction.row)):
        groups.setdefault(key(prediction.row), []).append(prediction)
    return groups


def errors_by(predictions: Sequence[Prediction], key: Callable[[Measurement], str]) -> dict[str, Errors]:
    return {name: errors for name, group in grouped(predictions, key).items() if (errors := errors_of(group))}
