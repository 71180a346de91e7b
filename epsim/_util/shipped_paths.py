"""The paths of the data that ships with epsim. It is at the top of a checkout, and inside the package in a wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = PACKAGE / "_shipped" if (PACKAGE / "_shipped").is_dir() else PACKAGE.parent

KERNELS = _ROOT / "kernels"
SCENARIOS = _ROOT / "scenarios"
TOPOLOGIES = _ROOT / "topologies"
CALIBRATION = _ROOT / "calibration" / "calibration.json"
MEASUREMENTS = _ROOT / "calibration" / "published.csv"
MORE_MEASUREMENTS = _ROOT / "calibration" / "more.csv"
SHARED_GPU_MEASUREMENTS = _ROOT / "calibration" / "shared_gpu.csv"
SHARED_GPU_HELD_OUT = _ROOT / "calibration" / "shared_gpu_held_out.csv"
COMPUTE_CALIBRATION = _ROOT / "calibration" / "compute.json"
KERNEL_MEASUREMENTS = _ROOT / "calibration" / "kernels.csv"
STEP_MEASUREMENTS = _ROOT / "calibration" / "serving.csv"
MICROBENCHMARKS = _ROOT / "calibration" / "h100_microbenchmarks.json"
WITHOUT_WARP_MODEL = _ROOT / "calibration" / "without_warp_model.json"
