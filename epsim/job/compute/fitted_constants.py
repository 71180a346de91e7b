"""The fitted constants of the compute model, which `calibration/compute.json` holds."""

from functools import cache

from epsim._util import shipped_paths
from epsim.formats.calibration import Errors
from epsim.formats.validation import FormatVersion, NonNegativeFloat, PositiveFloat, StrictModel
from epsim.job.compute.roofline import POOLED, KernelConstants

SUSTAINED_SLOWDOWN = 1.17
"""How much longer arithmetic takes under a steady load, at the power limit, than in a kernel's short benchmark.

It is not fitted. `benchmarks/sustained_speed.py` measures it on an H100, whose memory does not slow down.
"""


class StepConstants(StrictModel):
    """What a whole step has besides its kernels. The defaults are the estimates from which a fit starts."""

    overhead_us: NonNegativeFloat = 500.0
    """The time per step for which the GPU waits for the host to prepare and launch it."""
    request_us: NonNegativeFloat = 5.0
    """What each request of a GPU's batch adds to that time."""
    decode_load_spread: NonNegativeFloat = 0.3
    """The standard deviation of the experts' popularity in one step after rebalancing, as a fraction of the mean."""
    prefill_load_spread: NonNegativeFloat = 0.5
    """The same in prefill, where it is larger, because the tokens of one prompt prefer the same experts."""


class ComputeCalibration(StrictModel):
    format: FormatVersion = 1
    kernels: dict[str, dict[str, PositiveFloat]] = {}
    """The values of `KernelConstants`, by GPU family."""
    step: StepConstants = StepConstants()
    step_range_factor: PositiveFloat = 1.25
    """The factor by which compute may be faster or slower than predicted, on hardware that was measured."""
    step_gpus: tuple[str, ...] = ()
    """The names of the GPUs on which whole steps were measured."""
    kernel_errors: dict[str, Errors] = {}
    """The errors with each model's shapes left out of the fit, keyed by "all" and by model."""
    step_errors: dict[str, Errors] = {}
    """The errors with each team left out of the fit, keyed by phase and by team."""

    def kernel_constants(self, family: str) -> KernelConstants:
        return KernelConstants(**self.kernels.get(family, self.kernels.get(POOLED, {})))


@cache
def shipped_compute_calibration() -> ComputeCalibration:
    return ComputeCalibration.read(shipped_paths.COMPUTE_CALIBRATION)
