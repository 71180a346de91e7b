"""Fits the constants to measured rows, and finds out how well that predicts rows that it has not seen."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from epsim._util.arrays import Bools, Floats
from epsim._util.errors import InputError
from epsim.backends.sim.evidence import widen_coverage
from epsim.formats.calibration import Calibration
from epsim.inputs.readers.measurement_table import Measurement
from epsim.inputs.resolve import resolve
from epsim.studies.calibrate.row_scenarios import scenario_of
from epsim.studies.calibrate.sensitivity import Linearised, linearise
from epsim.studies.calibrate.validation import Prediction, errors_by, grouped, predict_each, predict_rows

REACH = (2.0, 1.5, 1.25, 1.1)
"""For each round, the factor by which a constant may move before the slopes are measured again."""
NOISE = 0.06
"""Two teams that measure the same thing differ by this. Larger errors count in proportion, not squared."""
PRIOR_WEIGHT = 0.05
"""What moving a constant by a factor of e from its start costs, as an error in one row."""


@dataclass(frozen=True)
class Fit:
    calibration: Calibration
    model: Linearised
    fitted: list[Prediction]
    series_left_out: list[Prediction]
    skipped: list[Prediction]


def calibrate(table: Sequence[Measurement], start: Calibration, name: str) -> Fit:
    """Moves the constants that the rows bear on away from `start`, and keeps the others."""
    first = predict_rows([row for row in table if row.measured_us and row.grade != "c"], start)
    rows = [prediction.row for prediction in first if prediction.predicted_us]
    if not rows:
        reason = (first[0].reason or "the timer reads nothing") if first else "none has a measured_us"
        raise InputError(f"{name}: no row can be fitted: {reason}")
    values = dict(start.constants)
    for number, reach in enumerate(REACH, start=1):
        model = linearise(rows, values, f"Round {number} of {len(REACH)}")
        values |= _solve(model, rows, np.ones(len(rows), bool), start, reach)

    by_series = _left_out(model, rows, start, lambda row: row.series)
    largest = Counter(row.team for row in rows).most_common(1)[0][0]
    by_team = _left_out(model, rows, start, lambda row: None if row.team == largest else row.team)
    fitted = predict_rows(rows, Calibration(constants=values))
    calibration = Calibration(
        fitted_on=(*start.fitted_on, f"{name}, {len(rows)} rows"),
        constants=dict(sorted(values.items())),
        coverage=widen_coverage(start.coverage, (resolve(scenario_of(row)) for row in rows)),
        # A user's few series say little about the rest, so the larger test stands for each library.
        series_left_out=errors_by(by_series, lambda row: row.kernel) | start.series_left_out,
        teams_left_out=errors_by(by_team, lambda row: row.team) | start.teams_left_out,
        misfit=_misfit(start, fitted, by_series) if start.series_left_out else {},
    )
    skipped = [prediction for prediction in first if not prediction.predicted_us]
    return Fit(calibration, model, fitted, by_series, skipped)


def _misfit(start: Calibration, *trials: Sequence[Prediction]) -> dict[str, float]:
    """A factor and no percentage, since a time that is ten times too short is only 90% off."""
    worst = dict(start.misfit)
    for predictions in trials:
        for name, group in grouped(predictions, lambda row: row.kernel).items():
            if ratios := [1 + error for prediction in group if (error := prediction.error) is not None]:
                factor = float(np.exp(np.quantile(np.abs(np.log(ratios)), 0.9)))
                worst[name] = max(round(factor, 3), worst.get(name, 1.0))
    return worst


def _left_out(
    model: Linearised, rows: Sequence[Measurement], start: Calibration, group_of: Callable[[Measurement], Hashable]
) -> list[Prediction]:
    """Each group's rows, simulated with constants that were fitted to all the other rows. None is no group."""
    groups = [group_of(row) for row in rows]
    calibrations = {}
    for group in dict.fromkeys(groups):
        others = np.array([other != group for other in groups])
        if group is not None and others.any():
            constants = start.constants | _solve(model, rows, others, start, reach=np.inf)
            calibrations[group] = Calibration(constants=constants)
    return predict_each(
        [(row, calibrations[group]) for row, group in zip(rows, groups, strict=True) if group in calibrations]
    )


def _solve(
    model: Linearised, rows: Sequence[Measurement], chosen: Bools, start: Calibration, reach: float
) -> dict[str, float]:
    """Least squares on the logarithms of both times and constants."""
    prior = np.log([start.constants.get(key, constant.initial) for key, constant in model.constants.items()])
    low, high = np.log([constant.bounds for constant in model.constants.values()]).T
    here = np.clip(np.log(model.values), low, high)
    low, high = np.maximum(low, here - np.log(reach)), np.minimum(high, here + np.log(reach))
    measured = np.log(np.array([row.measured_us for row in rows]))[chosen]
    weights = _weights([row for row, taken in zip(rows, chosen, strict=True) if taken])

    def residuals(logs: Floats) -> Floats:
        errors = np.log(model.times_at(np.exp(logs))[chosen]) - measured
        robust = errors * np.sqrt(2 / (1 + np.hypot(1, errors / NOISE)))
        return np.concatenate([np.sqrt(weights) * robust, PRIOR_WEIGHT * (logs - prior)])

    logs = least_squares(residuals, np.clip(prior, low, high), bounds=(low, high)).x
    return {key: float(f"{value:.4g}") for key, value in zip(model.constants, np.exp(logs), strict=True)}


def _weights(rows: Sequence[Measurement]) -> Floats:
    """Rows of one series share its set-up and its faults, so n of them count as the root of n."""
    sizes = Counter((row.series, row.kernel) for row in rows)
    weights = np.array([sizes[row.series, row.kernel] ** -0.5 for row in rows])
    return weights / weights.mean()
