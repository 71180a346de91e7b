"""Labels a step's time as calibrated or extrapolated, and lists the sources of its error."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from epsim.backends.sim.unmeasured_effects import UnmeasuredEffect
from epsim.formats.result import Evidence
from epsim.job.compute.number_formats import FP8, NVFP4
from epsim.job.compute.roofline import POOLED
from epsim.job.workload.architecture import LatentAttention
from epsim.studies.run_summary import Estimate
from epsim.studies.step.error_sources import ErrorSources, Reach, with_range
from epsim.studies.step.step_time import SimulatedStep

_COMPUTE_VARIANCE_SHARES = (0.2, 0.2, 0.45, 0.15)
"""The parts of compute's error that two steps share: always, on one GPU family, on one GPU, and at one EP size.

The part of one GPU is shared in full only at equal batches, since small and large ones are limited by other things.
"""
_LARGE_BATCH_TOKENS = 1024
_LIBRARY_VARIANCE_SHARE = 0.7
"""The part of communication's error that two runs of one library and mode share on one GPU family."""


@dataclass(frozen=True, eq=False)
class StepEvidence:
    """How far to trust the fastest time of a step that does not fail."""

    step: SimulatedStep

    @cached_property
    def deployment_reasons(self) -> tuple[str, ...]:
        """The reasons for extrapolation that depend on the cluster or the library, and so differ within a plan."""
        own = (effect.reason for effect in self._deployment_effects())
        return tuple(dict.fromkeys((*own, *self.step.whole.run.reasons)))

    @property
    def reasons(self) -> tuple[str, ...]:
        return (*self.deployment_reasons, *(effect.reason for effect in self._workload_effects()))

    @property
    def notes(self) -> tuple[str, ...]:
        """The reasons, and the remaining notes on the communication."""
        return tuple(dict.fromkeys((*self.reasons, *self.step.whole.run.result.evidence_notes)))

    @property
    def label(self) -> Evidence:
        return "extrapolated" if self.reasons else "calibrated"

    @cached_property
    def step_ms(self) -> Estimate:
        value, low, high = with_range(self.step.fastest.step_ms, self.sources)
        return Estimate(value, min(max(low, self.step.whole.stages.step_bound_ms), value), high)

    @cached_property
    def sources(self) -> ErrorSources:
        return dict(self._communication_sources()) | dict(self._compute_sources())

    def _communication_sources(self) -> Iterator[tuple[Hashable, Reach]]:
        """The layer is run again with each end of the calls' range, since overlap may hide a part of the change."""
        step, fastest, total_us = self.step, self.step.fastest, self.step.whole.run.total_us
        assert total_us
        low_ms, high_ms = (step.time(fastest.schedule, end_us / total_us.value).step_ms for end_us in total_us[1:])
        down, up = max(math.log(fastest.step_ms / low_ms), 0), max(math.log(high_ms / fastest.step_ms), 0)
        shared = math.sqrt(_LIBRARY_VARIANCE_SHARE) * min(down, up)
        yield (step.job.stack.library, step.job.workload.mode, step.job.topology.gpu.family), Reach(shared, shared)
        own = Reach(math.sqrt(down**2 - shared**2), math.sqrt(up**2 - shared**2))
        yield (step.job.stack.library, *total_us), own

    def _compute_sources(self) -> Iterator[tuple[Hashable, Reach]]:
        step, fastest, stages = self.step, self.step.fastest, self.step.whole.stages
        if step.is_floor:
            return
        setup, gpu = stages.setup, step.job.topology.gpu
        share = 1 - fastest.exposed_us * setup.model.moe_layers / (1e3 * fastest.step_ms)
        family = stages.peaks.family if stages.peaks and stages.peaks.family != POOLED else gpu.capability
        same_gpu = gpu.name, setup.shape.weights.name, setup.shape.kv.name, setup.shape.attention_tp
        always, by_family, by_gpu, by_ep = _COMPUTE_VARIANCE_SHARES
        largeness = min(math.log(setup.shape.rows, _LARGE_BATCH_TOKENS), 1)
        variance_shares: dict[Hashable, float] = {
            "software": always,
            family: by_family,
            (*same_gpu, "small batches"): by_gpu * (1 - largeness),
            (*same_gpu, "large batches"): by_gpu * largeness,
            (*same_gpu, setup.shape.phase, step.job.workload.ep): by_ep,
        }
        for key, variance_share in variance_shares.items():
            reach = share * math.sqrt(variance_share) * math.log(stages.calibration.step_range_factor)
            yield key, Reach(reach, reach)
        for effect in (*self._deployment_effects(), *self._workload_effects()):
            yield effect.reason, Reach(share * math.log(effect.faster), share * math.log(effect.slower))

    @property
    def _is_estimated(self) -> bool:
        return not (self.step.is_floor or self.step.whole.stages.has_own_times)

    def _deployment_effects(self) -> Iterator[UnmeasuredEffect]:
        stages, name = self.step.whole.stages, self.step.job.topology.gpu.name
        if any(stages.warnings()):
            yield UnmeasuredEffect("a time that you gave was replaced by the hardware's bound", 1.0, 1.5)
        if not (self._is_estimated and stages.peaks):
            return
        if self.step.job.topology.hosts.has_assumed_gpu:
            yield UnmeasuredEffect("the GPU model is assumed", 2.0, 2.0)
        if stages.setup.shape.weights.precision == "fp4" and "fp4" not in stages.peaks.tflops:
            yield UnmeasuredEffect(f"the {name} has no FP4, so it must widen the weights", 1.15, 1.5)
        if stages.setup.decodes_without_graphs:
            yield UnmeasuredEffect("normal mode waits for the CPU, so its decode step cannot be a CUDA graph", 1.0, 2.0)
        if stages.peaks.family == POOLED:
            yield UnmeasuredEffect(f"no compute kernel was measured on a GPU like the {name}", 1.25, 1.8)
        elif name not in stages.calibration.step_gpus:
            yield UnmeasuredEffect(f"no whole step was measured on the {name}", 1.25, 1.3)

    def _workload_effects(self) -> Iterator[UnmeasuredEffect]:
        setup = self.step.whole.setup
        if not (self._is_estimated and setup.model.architecture):
            return
        attention = setup.model.architecture.attention
        if not isinstance(attention, LatentAttention) or attention.index_topk:
            yield UnmeasuredEffect("every measured step has dense latent attention, and this model does not", 1.2, 1.3)
        if not setup.overlaps_host:
            yield UnmeasuredEffect("the host's work is not overlapped, which is not modelled", 1.0, 1.4)
        if setup.shape.attention_tp > 1:
            yield UnmeasuredEffect("no measured step has attention TP", 1.15, 1.2)
        if setup.shape.weights not in (FP8, NVFP4):
            yield UnmeasuredEffect(f"no measured step has {setup.shape.weights.name} weights", 1.15, 1.25)
        if setup.shape.phase == "training":
            yield UnmeasuredEffect("no measured step is of training", 1.15, 1.5)
