"""The scenario's calibration."""

from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError, suggestion
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.job.constants import DECLARED
from epsim.job.topology.part_catalogue import FAMILIES


def choose_calibration(path: Path | str | None) -> Calibration:
    """The user's file, or with None the shipped one. A mistyped constant would silently keep its first estimate."""
    if path is None:
        return shipped_calibration()
    calibration, fitted = Calibration.read(Path(path)), shipped_calibration().constants.keys()
    for name in sorted(calibration.constants.keys() - fitted):
        for library in libraries.names():
            libraries.find(library)  # Loading a library declares its constants.
        stem, _, family = name.rpartition(".")
        if (stem if family in FAMILIES else name) not in DECLARED:
            raise InputError(f"{path}: constants: unknown key {name!r}. {suggestion(name, DECLARED | fitted)}")
    return calibration
