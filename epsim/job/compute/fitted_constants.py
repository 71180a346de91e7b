"""The fitted constants of the compute model, which `calibration/compute.json` holds."""

from functools import cache

from epsim._util import shipped_paths
from epsim.formats.calibration import Errors, RangeCheck
from epsim.formats.validation import FormatVersion, NonNegativeFloat, PositiveFloat, StrictModel
from epsim.job.compute.roofline import POOLED, KernelConstants


class StepConstants(StrictModel):
    """What a whole step has besides its kernels. The defaults are the estimates from which a fit starts."""

    overhead_us: NonNegativeFloat = 500.0
    """The time per step for which the GPU waits for the host to prepare and launch it."""
    request_us: NonNegativeFloat = 5.0
    """What each request of a GPU's batch adds to that time."""
    sustained_slowdown: PositiveFloat = 1.15
    """How much longer arithmetic takes under a steady load, at the power limit, than in a kernel's short benchmark."""
    expert_load_spread: NonNegativeFloat = 0.2
    """The standard deviation of the experts' popularity after rebalancing, as a fraction of the mean."""


class ComputeCalibration(StrictModel):
    format: FormatVersion = 1
    kernels: dict[str, dict[str, PositiveFloat]] = {}
    """The values of `KernelConstants`, by GPU family."""
    step: StepConstants = StepConstants()
    step_range_factor: PositiveFloat = 1.25
    """The factor by which compute may be faster or slower than predicted, on hardware that was measured."""
    kernel_errors: dict[str, Errors] = {}
    """The errors with each model's shapes left out of the fit, keyed by "all" and by model."""
    step_errors: dict[str, Errors] = {}
    """The errors with each team left out of the fit, keyed by phase and by team."""
    step_range_check: RangeCheck | None = None

    def kernel_constants(self, family: str) -> KernelConstants:
        return KernelConstants(**self.kernels.get(family, self.kernels.get(POOLED, {})))


@cache
def shipped_compute_calibration() -> ComputeCalibration:
    return ComputeCalibration.read(shipped_paths.COMPUTE_CALIBRATION)
