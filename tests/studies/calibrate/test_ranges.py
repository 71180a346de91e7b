"""Fitting the width of ranges to held-out errors, and checking them on teams that the fit did not see."""

import math

import numpy as np
import pytest

from epsim.backends.sim.nearest_measurements import Nearness
from epsim.inputs.readers.measurement_table import Measurement
from epsim.studies.calibrate.prediction_errors import RowPrediction
from epsim.studies.calibrate.ranges import HeldOutRow, check_ranges, fit_range_model

ROW = Measurement(
    library="any", mode="normal", phase="combine", gpu="H100", ep=8, tokens=1, hidden=1, experts=8, topk=1
)


def held_out(team, distance, spread):
    """Returns 101 rows whose log errors lie evenly within `spread`, so that 95% are within 0.95 of it."""
    rows = (
        ROW.model_copy(update={"team": team, "measured_us": math.exp(error)})
        for error in np.linspace(-spread, spread, 101)
    )
    return [HeldOutRow(RowPrediction(row, 1.0), Nearness(distance, 0.0, ())) for row in rows]


def test_the_fit_finds_how_the_error_grows_with_distance():
    model = fit_range_model(held_out("a", 0, 0.1) + held_out("a", 2, 0.5))
    assert (model.base, model.per_distance) == pytest.approx((0.095, 0.19), abs=0.005)


def test_a_teams_own_errors_do_not_widen_the_ranges_that_it_is_checked_with():
    (check,) = check_ranges({"team": held_out("a", 0, 0.1) + held_out("b", 0, 0.39)}, "team").values()
    # All of a's rows are within b's 0.37. Of b's, the 25 that are within a's 0.096 are held.
    assert check.held == pytest.approx((101 + 25) / 202, abs=0.001)
