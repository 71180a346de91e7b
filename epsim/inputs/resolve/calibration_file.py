"""Reads the calibration file that a scenario names, and checks the names of its constants."""

from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError, did_you_mean
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.job.time_model_constants import DECLARED
from epsim.job.topology.part_catalogue import GPU_FAMILIES


def resolve_calibration(path: Path | str | None) -> Calibration:
    """Returns the calibration at `path`, or the shipped one if `path` is None.

    Raises `InputError` for an unknown constant, because a misspelt one would silently keep its initial estimate.
    """
    if path is None:
        return shipped_calibration()
    calibration, shipped_names = Calibration.read(Path(path)), shipped_calibration().constants.keys()
    for name in sorted(calibration.constants.keys() - shipped_names):
        libraries.find_all()  # Loading a library declares its constants.
        base_name, _, gpu_family = name.rpartition(".")
        if (base_name if gpu_family in GPU_FAMILIES else name) not in DECLARED:
            raise InputError(f"{path}: constants: unknown key {name!r}. {did_you_mean(name, DECLARED | shipped_names)}")
    return calibration
