"""Fits the few constants of a whole step to a table of step times. The kernels' constants stay as they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import least_squares

from epsim._util.arrays import Floats
from epsim.inputs.readers.compute_tables import StepMeasurement
from epsim.job.compute.fitted_constants import ComputeCalibration, StepConstants
from epsim.studies.step.step_time import SimulatedStep
from epsim.studies.validate_compute.fit_kernels import damp_outliers

_PRIOR_WEIGHT = 0.2


def with_calibration(step: SimulatedStep, calibration: ComputeCalibration) -> SimulatedStep:
    """Returns the step with other constants for its compute, and the same simulations of its communication."""
    return SimulatedStep(
        replace(step.whole, calibration=calibration), step.second and replace(step.second, calibration=calibration)
    )


def fit_step_constants(
    measured: Sequence[tuple[StepMeasurement, SimulatedStep]], calibration: ComputeCalibration
) -> ComputeCalibration:
    """Returns the calibration with its `step` fitted. Rows whose host did not overlap its work are not used."""
    used = [(row, step) for row, step in measured if row.host_overlap]
    rows_per_team = Counter(row.team for row, _ in used)
    weights = np.array([rows_per_team[row.team] ** -0.25 for row, _ in used])
    prefill_series = np.array([f"{row.team} {row.topology}" if row.phase == "prefill" else "" for row, _ in used])
    initial = StepConstants().model_dump()

    def calibration_at(log_factors: Floats) -> ComputeCalibration:
        values = (np.array(list(initial.values())) * np.exp(log_factors)).tolist()
        return calibration.model_copy(update={"step": StepConstants(**dict(zip(initial, values, strict=True)))})

    def residuals(log_factors: Floats) -> Floats:
        trial = calibration_at(log_factors)
        errors = np.log([with_calibration(step, trial).fastest.step_ms / (row.measured_ms or 1) for row, step in used])
        # Only the contrast of real and even routing may decide prefill's spread, or it would hide other errors.
        for series in set(prefill_series) - {""}:
            errors[prefill_series == series] -= errors[prefill_series == series].mean()
        return np.concatenate([weights / weights.mean() * damp_outliers(errors), _PRIOR_WEIGHT * log_factors])

    return calibration_at(least_squares(residuals, np.zeros(len(initial)), ftol=1e-4, diff_step=1e-3).x)
