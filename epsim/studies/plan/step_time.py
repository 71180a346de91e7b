"""Formulas for the time of a step, from the communication and compute times of one layer.

A step is one forward pass through the model. In decode, its time is the time per output token (TPOT).
The communication times come from simulations. Compute, and its overlap with communication, are not simulated.
"""

from dataclasses import dataclass

import numpy as np

from epsim.job.workload.model_presets import MoeModel
from epsim.studies.run_summary import Estimate


@dataclass(frozen=True)
class ComputeProfile:
    """The user's measurements of one layer's attention time or expert time on one GPU."""

    times_us: dict[int, float]
    """The time for each measured batch, in tokens per GPU."""

    def interpolate_us(self, tokens: int) -> float:
        """Returns the time for a batch, by linear interpolation or extrapolation.

        If only one batch was measured, the time is proportional to the batch.
        """
        batches = sorted(self.times_us)
        if batches[0] <= tokens <= batches[-1]:
            return float(np.interp(tokens, batches, [self.times_us[batch] for batch in batches]))
        nearest, *others = batches if tokens < batches[0] else batches[::-1]
        per_token_us = slope = self.times_us[nearest] / nearest
        if others:
            slope = max((self.times_us[others[0]] - self.times_us[nearest]) / (others[0] - nearest), 0.0)
        # A smaller batch never takes less time per token.
        slope = min(slope, per_token_us) if tokens < nearest else slope
        return self.times_us[nearest] + slope * (tokens - nearest)


@dataclass(frozen=True, kw_only=True)
class LayerTime:
    """The times of one batch in one MoE layer."""

    communication_us: Estimate
    gpu_busy_us: float
    """The part of the communication time during which the GPU cannot compute."""
    compute_us: float


@dataclass(frozen=True)
class StepTime:
    """The time of one step, either with or without two-batch overlap."""

    step_ms: Estimate
    exposed_us: float
    """The communication time per MoE layer that compute does not hide."""


def step_without_overlap(model: MoeModel, full_batch: LayerTime) -> StepTime:
    """Returns the time of a step in which compute and communication take turns."""
    return _sum_layers(model, full_batch, full_batch.compute_us, full_batch.communication_us)


def step_with_overlap(model: MoeModel, full_batch: LayerTime, half_batch: LayerTime) -> StepTime:
    """Returns the time of a step with two-batch overlap, where one half batch computes while the other communicates.

    The formula lets a layer take as long as the busier of the GPU and the fabric. That is the best case, because a
    real engine leaves gaps where its stages differ in length.
    """
    gpu_share = half_batch.gpu_busy_us / half_batch.communication_us.value
    exposed_us = (
        2 * max(gpu_share * time_us, time_us - half_batch.compute_us) for time_us in half_batch.communication_us
    )
    return _sum_layers(model, full_batch, 2 * half_batch.compute_us, Estimate(*exposed_us))


def _sum_layers(model: MoeModel, full_batch: LayerTime, moe_compute_us: float, exposed_us: Estimate) -> StepTime:
    """Adds up all layers. A dense layer counts as the full batch's compute time, with no communication."""
    dense_us = max(model.num_layers - model.moe_layers, 0) * full_batch.compute_us
    step_ms = ((model.moe_layers * (moe_compute_us + time_us) + dense_us) / 1e3 for time_us in exposed_us)
    return StepTime(Estimate(*step_ms), exposed_us.value)
