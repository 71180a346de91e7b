"""Reads the calibration file that a scenario names, and checks the names of its constants."""

from pathlib import Path

from epsim import libraries
from epsim._util import shipped_paths
from epsim._util.errors import InputError, did_you_mean
from epsim.formats.calibration import CONVERTED, Calibration, Coverage, shipped_calibration
from epsim.job.time_model_constants import DECLARED, LATER_TERMS
from epsim.job.topology.part_catalogue import GPU_FAMILIES

_FREE = 1e-9
"""A time that costs nothing. Its inverse is such a rate."""
_WARP_MODEL_SUFFIX = ".intranode.chunk_us"


def resolve_calibration(path: Path | str | None) -> Calibration:
    """Returns the calibration at `path`, or the shipped one if `path` is None.

    Raises `InputError` for an unknown constant, because a misspelt one would silently keep its initial estimate.
    """
    if path is None:
        return shipped_calibration()
    calibration, shipped_names = Calibration.read(Path(path)), shipped_calibration().constants.keys()
    for name in sorted(calibration.constants.keys() - shipped_names):
        libraries.find_all()  # Loading a library declares its constants.
        base_name, _, family = name.rpartition(".")
        if (base_name if family in GPU_FAMILIES or base_name.startswith("nic.") else name) not in DECLARED:
            raise InputError(f"{path}: constants: unknown key {name!r}. {did_you_mean(name, DECLARED | shipped_names)}")
    if calibration.range_model or not calibration.constants:
        return calibration
    return _with_later_libraries(_with_warp_model(_without_later_terms(calibration)))


def _without_later_terms(calibration: Calibration) -> Calibration:
    """Turns off the terms that an older file's other constants include, so that its times stay as they were fitted."""
    libraries.find_all()
    free = {term.on(family).name: _FREE**term.power for term in LATER_TERMS.values() for family in GPU_FAMILIES}
    return calibration.model_copy(update={"constants": free | calibration.constants})


def _with_later_libraries(calibration: Calibration) -> Calibration:
    """Adds the shipped constants and series that a file lacks because it started from an older shipped calibration."""
    shipped = shipped_calibration()
    if not "".join(calibration.fitted_on[:1]).startswith(shipped_paths.MEASUREMENTS.name):
        return calibration
    coverage = (*map(_with_measured_mode, calibration.coverage), *shipped.coverage)
    return calibration.model_copy(update={"constants": shipped.constants | calibration.constants, "coverage": coverage})


def _with_measured_mode(series: Coverage) -> Coverage:
    """An older file names a mode even for a library whose modes run the same kernels."""
    words = series.kind.split(" ")
    if len(words) > 1 and words[0] in libraries.names():
        words[1] = libraries.find(words[0]).measured_mode(words[1])
    return series.model_copy(update={"kind": " ".join(words)})


def _with_warp_model(calibration: Calibration) -> Calibration:
    """Converts a file that was fitted without the constants of the warps, so that others stood for their time too.

    Each of those others keeps its ratio to the value from which the file's fit started. A delay that served all normal
    calls passes its difference from that value on to the delay within a node.
    """
    stored, shipped = calibration.constants, shipped_calibration().constants
    starts = Calibration.read(shipped_paths.WITHOUT_WARP_MODEL).constants
    if any(name.endswith(_WARP_MODEL_SUFFIX) for name in stored) or not stored.keys() >= starts.keys():
        return calibration
    converted = {}
    for name, start in starts.items():
        if (within_node := name.replace(".normal.", ".intranode.")) == name:
            converted[name] = shipped[name] * stored[name] / start
        else:
            converted[within_node] = max(shipped[within_node] + stored[name] - start, shipped[within_node] / 2)
    is_exact = all(stored[name] == start for name, start in starts.items())
    fitted_on = calibration.fitted_on if is_exact else (*calibration.fitted_on, CONVERTED)
    return calibration.model_copy(update={"constants": shipped | stored | converted, "fitted_on": fitted_on})
