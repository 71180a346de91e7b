"""Reads the calibration file that a scenario names, and checks the names of its constants."""

from pathlib import Path

from epsim import libraries
from epsim._util.errors import InputError, did_you_mean
from epsim.formats.calibration import Calibration, shipped_calibration
from epsim.job.time_model_constants import DECLARED
from epsim.job.topology.part_catalogue import GPU_FAMILIES

# A file's values of these constants mean something else if it lacks `_WARP_MODEL_KEY`, because they then also stood for
# the time of the warps. These are the values from which such a file's fit started.
_WARP_MODEL_KEY = "deepep-v1.intranode.chunk_us"
_WITHOUT_WARP_MODEL = {
    "deepep-v1.intranode.combine.copy_us": 0.02922,
    "deepep-v1.intranode.combine.scan_us.blackwell": 0.2264,
    "deepep-v1.intranode.combine.scan_us.hopper": 0.2048,
    "deepep-v1.intranode.combine.sm_gbytes_s.blackwell": 58.7,
    "deepep-v1.intranode.combine.sm_gbytes_s.hopper": 55.83,
    "deepep-v1.intranode.dispatch.copy_us": 0.05142,
    "deepep-v1.intranode.dispatch.scan_us.blackwell": 0.2717,
    "deepep-v1.intranode.dispatch.scan_us.hopper": 0.1157,
    "deepep-v1.intranode.dispatch.sm_gbytes_s.blackwell": 64.86,
    "deepep-v1.intranode.dispatch.sm_gbytes_s.hopper": 58.14,
}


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
    return _with_warp_model(calibration)


def _with_warp_model(calibration: Calibration) -> Calibration:
    """Converts a file that was fitted without the warp model. Each constant keeps its ratio to the shipped value."""
    stored, shipped = calibration.constants, shipped_calibration().constants
    if _WARP_MODEL_KEY in stored or not stored.keys() >= _WITHOUT_WARP_MODEL.keys():
        return calibration
    scaled = {name: shipped[name] * stored[name] / start for name, start in _WITHOUT_WARP_MODEL.items()}
    return calibration.model_copy(update={"constants": shipped | stored | scaled})
