"""Predicts each row of a measurement table in the same way as `epsim run`, and summarises the errors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import numpy as np

from epsim._util.errors import InputError, UnavailableError
from epsim.backends.sim.nearest_measurements import RunSetup, describe_run
from epsim.backends.sim.predict import predict_in_detail
from epsim.backends.sim.unmeasured_effects import UnmeasuredEffect, find_unmeasured_effects
from epsim.formats.calibration import Calibration, Errors
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.studies.calibrate.row_scenarios import group_by_simulation, row_to_scenario, timer_range_us, timer_reading_us
from epsim.studies.parallel import parallel_map


@dataclass(frozen=True)
class RowPrediction:
    """A row of a measurement table, and the time that epsim predicts for it."""

    row: Measurement
    predicted_us: float | None
    evidence: str | None = None
    reason: str = ""
    """The reason why there is no predicted time."""
    is_refused: bool = False
    """Whether the row is invalid input, as opposed to a valid run that is predicted to fail."""
    range_us: tuple[float, float] | None = None
    setup: RunSetup | None = None
    effects: tuple[UnmeasuredEffect, ...] = ()

    @property
    def error(self) -> float | None:
        """The signed relative error, or None if either time is missing."""
        return self.predicted_us / self.row.measured_us - 1 if self.predicted_us and self.row.measured_us else None

    @property
    def roofline(self) -> "RowPrediction":
        """The roofline model's prediction. It has a time only where epsim has one, so that the errors compare."""
        return RowPrediction(self.row, self.row.roofline_us if self.predicted_us else None, setup=self.setup)


def predict_rows(rows: Sequence[Measurement], calibration: Calibration) -> list[RowPrediction]:
    """Returns one prediction per row, in order."""
    return predict_with_calibrations([(row, calibration) for row in rows])


def predict_with_calibrations(rows: Sequence[tuple[Measurement, Calibration]]) -> list[RowPrediction]:
    """Predicts each row with its own calibration. Rows that share a simulation must have the same one."""
    groups = group_by_simulation(row for row, _ in rows)
    tasks = [([rows[index][0] for index in group], rows[group[0]][1]) for group in groups]
    by_index: dict[int, RowPrediction] = {}
    for group, predictions in zip(groups, parallel_map(_predict_run, tasks, "Predicting"), strict=True):
        by_index |= dict(zip(group, predictions, strict=True))
    return [by_index[index] for index in range(len(rows))]


def _predict_run(task: tuple[list[Measurement], Calibration]) -> list[RowPrediction]:
    rows, calibration = task
    try:
        job = replace(resolve(row_to_scenario(rows[0])), calibration=calibration)
        result, record = predict_in_detail(job)
    except (InputError, UnavailableError) as error:
        return [RowPrediction(row, None, reason=str(error), is_refused=True) for row in rows]
    if result.outcome != "ok":
        return [RowPrediction(row, None, reason=f"{result.outcome}: {result.findings[0].message}") for row in rows]
    setup = describe_run(job, record)
    effects = tuple(find_unmeasured_effects(job, record, setup))
    return [
        RowPrediction(
            row,
            timer_reading_us(row, result.phases),
            result.evidence,
            range_us=timer_range_us(row, result.phases),
            setup=setup,
            effects=effects,
        )
        for row in rows
    ]


def by_kernel(prediction: RowPrediction) -> str:
    return prediction.row.kernel


def by_hardware(prediction: RowPrediction) -> str:
    """Returns the GPU, and the kind of link that the row's traffic crossed."""
    return f"{prediction.row.gpu}, {prediction.setup.link_name}" if prediction.setup else prediction.row.gpu


class Compared(Protocol):
    """A prediction for a row of any table of measurements."""

    @property
    def error(self) -> float | None: ...


ComparedT = TypeVar("ComparedT", bound=Compared)


def summarise_errors(predictions: Iterable[Compared]) -> Errors | None:
    """Returns the median and 90th percentile of |relative error|, or None if no row has both times."""
    errors = [abs(error) for prediction in predictions if (error := prediction.error) is not None]
    if not errors:
        return None
    median, p90 = np.quantile(errors, [0.5, 0.9]).round(4).tolist()
    return Errors(rows=len(errors), median=median, p90=p90)


def group_predictions(predictions: Sequence[ComparedT], key: Callable[[ComparedT], str]) -> dict[str, list[ComparedT]]:
    """Groups the predictions by `key`. The first group, "all", holds all of them."""
    groups = {"all": list(predictions)}
    for prediction in sorted(predictions, key=key):
        groups.setdefault(key(prediction), []).append(prediction)
    return groups


def errors_by(predictions: Sequence[ComparedT], key: Callable[[ComparedT], str]) -> dict[str, Errors]:
    """Returns the errors of all rows under "all", and then the errors for each value of `key`."""
    return {
        name: errors
        for name, group in group_predictions(predictions, key).items()
        if (errors := summarise_errors(group))
    }
