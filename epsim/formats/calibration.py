"""The calibration file: the fitted constants, the measurements that they cover, and their held-out errors."""

from functools import cache
from pathlib import Path

from epsim._util import shipped_paths
from epsim._util.write_output import write_text
from epsim.formats.validation import FormatVersion, NonNegativeFloat, NonNegativeInt, PositiveFloat, StrictModel

ANY_MODE = "any_mode"
"""The mode in `Coverage.kind` for a library whose two modes run the same kernels."""
SCALED_TO_GPU = "the micro-benchmarks of this GPU"
"""The entry of `fitted_on` that says that the constants were scaled to a GPU. It is never stored."""
CONVERTED = "a conversion for the model of warps"
"""The last entry of `fitted_on` after a file's own constants for a node were converted, which is not exact."""


class Errors(StrictModel):
    """A summary of the relative error |predicted / measured - 1| over a set of measurements."""

    rows: NonNegativeInt
    """The number of measurements."""
    median: NonNegativeFloat
    """The median error, as a fraction, so that 0.05 is 5%."""
    p90: NonNegativeFloat
    """The 90th percentile of the error, as a fraction."""


class Coverage(StrictModel):
    """What one series of measurements covers. A prediction that is far from all of them is labelled `extrapolated`."""

    kind: str
    """The library, mode and GPU architecture of the runs, and the path that their traffic took."""
    networks: tuple[str, ...] = ()
    """The types of network that were measured, such as `infiniband`; empty if the traffic crossed none."""
    spans: dict[str, tuple[PositiveFloat, PositiveFloat]]
    """The lowest and highest value that was measured for each quantity, such as `ep` or `tokens`."""
    error: NonNegativeFloat | None = None
    """The mean of |log(predicted / measured)| when the series is left out of the fit."""


class RangeModel(StrictModel):
    """How far a range reaches to each side of the predicted time, as a natural logarithm."""

    base: NonNegativeFloat
    """The reach inside a series that is predicted exactly."""
    per_distance: NonNegativeFloat
    """What each unit of distance from the nearest series adds."""
    per_nearby_error: NonNegativeFloat
    """The multiple of the nearby series' own error that is added."""


class RangeCheck(StrictModel):
    """How well the ranges of one label held rows that neither the constants nor the ranges were fitted to."""

    rows: NonNegativeInt
    """The number of rows with that label."""
    held: NonNegativeFloat
    """The fraction of them whose measured time was inside the range."""
    median_range: tuple[PositiveFloat, PositiveFloat]
    """The median of each end of the range, as a multiple of the predicted time."""


class Calibration(StrictModel):
    """The fitted constants of the time model and how accurate they are, as `epsim calibrate` writes them."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    fitted_on: tuple[str, ...] = ()
    """The name and row count of each table of measurements that the constants were fitted on, oldest first."""
    constants: dict[str, PositiveFloat]
    """The fitted value of each constant by name; a constant that is missing keeps its initial estimate."""
    coverage: tuple[Coverage, ...] = ()
    """What the measurements cover, for each series."""
    series_left_out: dict[str, Errors] = {}
    """The errors when each series is predicted by a fit without it, keyed by "all" and by library and mode."""
    teams_left_out: dict[str, Errors] = {}
    """The errors when each team is predicted by a fit without it, keyed by "all" and by team."""
    tables_series_left_out: dict[str, dict[str, Errors]] = {}
    """The errors with each series left out, by shipped table, and then keyed by "all" and by library."""
    range_model: RangeModel | None = None
    """How wide the ranges are. It is fitted with the shipped constants, and a file without one uses theirs."""
    range_checks: dict[str, dict[str, RangeCheck]] = {}
    """How well the ranges hold, by what was left out, such as `team`, and then by label."""
    misfit: dict[str, PositiveFloat] = {}
    """The factor within which 90% of a user's own rows were predicted, with the same keys as `series_left_out`.

    It is the larger of the factor for the fitted rows and the factor for the held-out rows.
    """

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")


def error_group(library: str, mode: str, *, shares_gpu: bool) -> str:
    """Returns the key under which a calibration records the errors of such runs."""
    return f"{library} {mode}" + (" on a shared GPU" if shares_gpu else "")


@cache
def shipped_calibration() -> Calibration:
    """Returns the calibration that comes with epsim, which was fitted on published measurements."""
    return Calibration.model_validate_json(shipped_paths.CALIBRATION.read_bytes())
