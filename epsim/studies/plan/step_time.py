"""From one layer's communication and compute to the time of a step, with and without two-batch overlap."""

from dataclasses import dataclass

import numpy as np

from epsim.job.workload.model_presets import Model
from epsim.studies.run_summary import Estimate


@dataclass(frozen=True)
class ComputeProfile:
    """A layer's time on one GPU, as measured at some batches."""

    times_us: dict[int, float]

    def at(self, tokens: int) -> float:
        """Straight lines between the batches and beyond them. One batch alone gives a line through zero."""
        batches = sorted(self.times_us)
        if batches[0] <= tokens <= batches[-1]:
            return float(np.interp(tokens, batches, [self.times_us[batch] for batch in batches]))
        nearest, *others = batches if tokens < batches[0] else batches[::-1]
        per_token_us = slope = self.times_us[nearest] / nearest
        if others:
            slope = max((self.times_us[others[0]] - self.times_us[nearest]) / (others[0] - nearest), 0.0)
        # A smaller batch is never cheaper for each token.
        slope = min(slope, per_token_us) if tokens < nearest else slope
        return self.times_us[nearest] + slope * (tokens - nearest)


@dataclass(frozen=True, kw_only=True)
class LayerTime:
    """What one batch costs in one MoE layer."""

    communication_us: Estimate
    gpu_us: float
    """The part of the communication that takes the GPU from computing."""
    compute_us: float


@dataclass(frozen=True)
class StepTime:
    step_ms: Estimate
    """Through all layers: the time per output token in decode."""
    exposed_us: float
    """In each MoE layer, the communication that no compute hides."""


def without_overlap(model: Model, whole: LayerTime) -> StepTime:
    return _schedule(model, whole, whole.compute_us, whole.communication_us)


def with_two_batch_overlap(model: Model, whole: LayerTime, half: LayerTime) -> StepTime:
    """One half computes while the other communicates, so a layer takes as long as the busier of GPU and fabric.

    This is the best that a schedule can do. Real ones leave gaps where the stages differ in length.
    """
    gpu_share = half.gpu_us / half.communication_us.value
    exposed_us = (2 * max(gpu_share * time_us, time_us - half.compute_us) for time_us in half.communication_us)
    return _schedule(model, whole, 2 * half.compute_us, Estimate(*exposed_us))


def _schedule(model: Model, whole: LayerTime, compute_us: float, exposed_us: Estimate) -> StepTime:
    dense_us = max(model.num_layers - model.moe_layers, 0) * whole.compute_us
    step_ms = ((model.moe_layers * (compute_us + time_us) + dense_us) / 1e3 for time_us in exposed_us)
    return StepTime(Estimate(*step_ms), exposed_us.value)
