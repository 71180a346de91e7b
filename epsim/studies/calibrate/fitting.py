"""Fits the time model's constants to measured rows, and cross-validates the fit."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import least_squares

from epsim._util.arrays import Bools, Floats
from epsim._util.errors import InputError
from epsim.formats.calibration import Calibration, Errors, shipped_calibration
from epsim.inputs.readers.measurement_table import Measurement
from epsim.studies.calibrate.linear_model import LinearModel, SlopeCache
from epsim.studies.calibrate.prediction_errors import (
    RowPrediction,
    by_kernel,
    errors_by,
    group_predictions,
    predict_rows,
    predict_with_calibrations,
    summarise_errors,
)
from epsim.studies.calibrate.ranges import FoldKey, check_ranges, cover, fit_range_model, locate

_TRUST_REGION_FACTORS = (2.0, 1.5, 1.25, 1.1)
"""The factor by which a constant may change in each round, before the slopes are measured again."""
_LOSS_SCALE = 0.06
"""The loss is quadratic below this error and linear above. Two teams that measure the same thing differ by this."""
_PRIOR_WEIGHT = 0.15
"""Moving a constant from its starting value by a factor of e costs as much as this error in one row."""
_FOLD_KEYS: dict[str, FoldKey] = {
    "team": lambda each: each.row.team,
    "GPU": lambda each: each.row.gpu,
    "network": lambda each: each.setup and each.setup.network,
}
"""The groups that are left out to fit the ranges. A user is like a new team, so one series is too little."""


@dataclass(frozen=True)
class Fit:
    """A fitted calibration, with the predictions that show how good it is."""

    calibration: Calibration
    model: LinearModel
    """The linear model of the last round. Its constants are the ones that were fitted."""
    fitted: list[RowPrediction]
    """Each row as predicted by the fit to all rows."""
    series_left_out: list[RowPrediction]
    """Each row as predicted by a fit without that row's series."""
    skipped: list[RowPrediction]
    """The rows that could not be predicted, and so were not fitted."""


def calibrate(table: Sequence[Measurement], start: Calibration, table_name: str) -> Fit:
    """Fits the constants that a user's rows depend on, starting from `start`. The others keep their values.

    Rows of grade C, and rows without a measured time, are ignored. Raises `InputError` if no row can be fitted.
    """
    fit = _fit_table(table, start, start.constants, table_name)
    by_team = _cross_validate(fit, start, _FOLD_KEYS["team"])
    calibration = start.model_copy(
        update={
            "fitted_on": (*start.fitted_on, *fit.calibration.fitted_on),
            "constants": fit.calibration.constants,
            "coverage": (*start.coverage, *fit.calibration.coverage),
            # A user's few series say little about other runs, so the starting calibration's errors take precedence.
            "series_left_out": fit.calibration.series_left_out | start.series_left_out,
            "teams_left_out": _held_out_errors(by_team, lambda each: each.row.team) | start.teams_left_out,
            "misfit": _p90_error_factors(start, fit.fitted, fit.series_left_out) if start.series_left_out else {},
        }
    )
    return replace(fit, calibration=calibration)


def rebuild(tables: Mapping[str, Sequence[Measurement]]) -> Fit:
    """Fits every constant and the ranges to the tables, which are keyed by name. This makes the shipped calibration.

    The shipped values only say where the first slopes are measured. Each fit starts from the initial estimates.
    """
    start, rows = Calibration(constants={}), [row for table in tables.values() for row in table]
    fit = _fit_table(rows, start, shipped_calibration().constants, ", ".join(tables))
    series = cover(fit.fitted, fit.series_left_out)
    predictions = {name: _cross_validate(fit, start, key) for name, key in _FOLD_KEYS.items()}
    # Only one team has measured ranks that share a GPU, so those rows say nothing about how teams differ.
    held_out = {
        name: locate([each for each in predictions[name] if each.row.ranks_per_gpu == 1], key, series)
        for name, key in _FOLD_KEYS.items()
    }
    by_row = {each.row: each for each in fit.series_left_out}
    calibration = fit.calibration.model_copy(
        update={
            "constants": {key: fit.calibration.constants[key] for key in fit.model.constants},
            "teams_left_out": _held_out_errors(predictions["team"], lambda each: each.row.team),
            "tables_series_left_out": {
                name: errors_by([by_row[row] for row in table if row in by_row], lambda each: each.row.library)
                for name, table in tables.items()
            },
            "range_model": fit_range_model([row for rows in held_out.values() for row in rows]),
            "range_checks": {name: check_ranges(held_out, name) for name in held_out},
        }
    )
    return replace(fit, calibration=calibration)


def _fit_table(table: Sequence[Measurement], start: Calibration, first_values: Mapping[str, float], name: str) -> Fit:
    """Returns the fit to one table, with that table's coverage and the errors of its series."""
    values = dict(first_values)
    usable = [row for row in table if row.measured_us and row.grade != "c"]
    initial = predict_rows(usable, Calibration(constants=values))
    rows = [prediction.row for prediction in initial if prediction.predicted_us]
    if not rows:
        unusable = "none has a measured_us" + (" and a grade above C" if any(row.measured_us for row in table) else "")
        reason = (initial[0].reason or "the predicted time is zero") if initial else unusable
        raise InputError(f"{name}: no row can be fitted: {reason}")
    slopes = SlopeCache(rows)
    for round_number, max_factor in enumerate(_TRUST_REGION_FACTORS, start=1):
        model = slopes.linearise(values, f"Round {round_number} of {len(_TRUST_REGION_FACTORS)}")
        values |= _fit_constants(model, rows, np.ones(len(rows), bool), start, max_factor)
    calibration = Calibration(fitted_on=(f"{name}, {len(rows)} rows",), constants=dict(sorted(values.items())))
    skipped = [prediction for prediction in initial if not prediction.predicted_us]
    fit = Fit(calibration, model, predict_rows(rows, calibration), [], skipped)
    by_series = _cross_validate(fit, start, lambda each: each.row.series)
    summary = {
        "coverage": tuple(coverage for _, coverage in cover(fit.fitted, by_series)),
        "series_left_out": _held_out_errors(by_series, by_kernel),
    }
    return replace(fit, calibration=calibration.model_copy(update=summary), series_left_out=by_series)


def _held_out_errors(predictions: Sequence[RowPrediction], key: Callable[[RowPrediction], str]) -> dict[str, Errors]:
    """Returns the errors by `key`. "all" stands for clusters, so it leaves out ranks that share a GPU if it can."""
    on_clusters = summarise_errors(prediction for prediction in predictions if prediction.row.ranks_per_gpu == 1)
    return errors_by(predictions, key) | ({"all": on_clusters} if on_clusters else {})


def _p90_error_factors(start: Calibration, *prediction_sets: Sequence[RowPrediction]) -> dict[str, float]:
    """Returns the factor that 90% of the rows are within, for each library and mode, in the worst of the sets.

    It is a factor because a percentage hides a time that is ten times too short, which is only 90% off.
    """
    worst = dict(start.misfit)
    for predictions in prediction_sets:
        for name, group in group_predictions(predictions, by_kernel).items():
            if ratios := [1 + error for prediction in group if (error := prediction.error) is not None]:
                factor = float(np.exp(np.quantile(np.abs(np.log(ratios)), 0.9)))
                worst[name] = max(round(factor, 3), worst.get(name, 1.0))
    return worst


def _cross_validate(fit: Fit, start: Calibration, fold_key: FoldKey) -> list[RowPrediction]:
    """Simulates the rows of each fold with constants that were fitted to all the other rows."""
    rows, folds = [each.row for each in fit.fitted], [fold_key(each) for each in fit.fitted]
    calibrations = {}
    for fold in dict.fromkeys(folds):
        is_training_row = np.array([other != fold for other in folds])
        if fold is not None and is_training_row.any():
            constants = start.constants | _fit_constants(fit.model, rows, is_training_row, start, max_factor=np.inf)
            calibrations[fold] = Calibration(constants=constants)
    return predict_with_calibrations(
        [(row, calibrations[fold]) for row, fold in zip(rows, folds, strict=True) if fold in calibrations]
    )


def _fit_constants(
    model: LinearModel, rows: Sequence[Measurement], is_training_row: Bools, start: Calibration, max_factor: float
) -> dict[str, float]:
    """Fits the linear model to the training rows, by least squares on the logarithms of times and constants.

    Each constant stays within its bounds, and within `max_factor` of the value at which its slopes were measured.
    """
    prior = np.log([start.constants.get(key, constant.initial) for key, constant in model.constants.items()])
    low, high = np.log([constant.bounds for constant in model.constants.values()]).T
    current = np.clip(np.log(model.values), low, high)
    low, high = np.maximum(low, current - np.log(max_factor)), np.minimum(high, current + np.log(max_factor))
    measured = np.log(np.array([row.measured_us for row in rows]))[is_training_row]
    weights = _row_weights([row for row, is_training in zip(rows, is_training_row, strict=True) if is_training])

    model = model.select(is_training_row)

    def residuals(log_values: Floats) -> Floats:
        errors = np.log(model.predict_us(np.exp(log_values))) - measured
        # The square of this is the pseudo-Huber loss. scipy's `loss` option would apply it to the prior as well.
        robust = errors * np.sqrt(2 / (1 + np.hypot(1, errors / _LOSS_SCALE)))
        return np.concatenate([np.sqrt(weights) * robust, _PRIOR_WEIGHT * (log_values - prior)])

    def jacobian(log_values: Floats) -> Floats:
        times_us = model.predict_us(np.exp(log_values))
        root = np.hypot(1, (np.log(times_us) - measured) / _LOSS_SCALE)
        per_us = np.sqrt(weights * (1 + root) / 2) / root / times_us
        slopes = per_us[:, np.newaxis] * model.log_slopes_us(np.exp(log_values))
        return np.vstack([slopes, _PRIOR_WEIGHT * np.eye(len(log_values))])

    log_values = least_squares(residuals, np.clip(prior, low, high), jacobian, bounds=(low, high), ftol=1e-6).x
    return {key: float(f"{value:.4g}") for key, value in zip(model.constants, np.exp(log_values), strict=True)}


def _row_weights(rows: Sequence[Measurement]) -> Floats:
    """Gives a series of n rows the total weight sqrt(n), because its rows share one set-up and its biases."""
    sizes = Counter((row.series, row.kernel) for row in rows)
    weights = np.array([sizes[row.series, row.kernel] ** -0.5 for row in rows])
    return weights / weights.mean()
