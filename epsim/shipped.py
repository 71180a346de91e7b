"""Where the shipped data lives: at the top of a checkout, or inside the package in a wheel."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_ROOT = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent

KERNELS = _ROOT / "kernels"
SCENARIOS = _ROOT / "scenarios"
TOPOLOGIES = _ROOT / "topologies"

CALIBRATION = _PACKAGE / "data" / "calibration.json"
MEASUREMENTS = _PACKAGE / "data" / "published.csv"
