"""A calibration file: fitted constants, what was measured to fit them, and how well held-out series were predicted."""

from functools import cache
from pathlib import Path

from epsim._util import shipped_paths
from epsim._util.files import write_text
from epsim.formats.validation import Format, Natural, NonNegative, Positive, StrictModel


class Errors(StrictModel):
    """Of |predicted / measured - 1|."""

    rows: Natural
    median: NonNegative
    p90: NonNegative


class Coverage(StrictModel):
    """The range of each quantity among the measurements of one kind of run."""

    kind: str
    networks: tuple[str, ...] = ()
    spans: dict[str, tuple[Positive, Positive]]


class Calibration(StrictModel):
    format: Format = 1
    fitted_on: tuple[str, ...] = ()
    constants: dict[str, Positive]
    """Any that is missing keeps its first estimate."""
    coverage: tuple[Coverage, ...] = ()
    series_left_out: dict[str, Errors] = {}
    """For "all", and for each library and mode."""
    teams_left_out: dict[str, Errors] = {}
    misfit: dict[str, Positive] = {}
    """The factor that nine in ten of a user's own rows came within, fitted or left out. Keyed as `series_left_out`."""

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1) + "\n")


@cache
def shipped_calibration() -> Calibration:
    return Calibration.read(shipped_paths.CALIBRATION)
