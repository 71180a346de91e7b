"""The compute time of each stage of a layer on the busiest GPU: estimated, or scaled to the user's own times."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from epsim import libraries
from epsim.formats.result import Finding
from epsim.job.compute.fitted_constants import SUSTAINED_SLOWDOWN, ComputeCalibration
from epsim.job.compute.kernel_work import KernelWork, experts_with_rows
from epsim.job.compute.layer import (
    ATTENTION_STAGES,
    EXPERT_STAGES,
    ExpertShare,
    Stage,
    expected_max_over_mean_load,
    layer_kernels,
)
from epsim.job.compute.roofline import GpuPeaks, find_peaks, kernels_us
from epsim.job.job import AnyJob
from epsim.studies.step.step_setup import StepSetup

_USUAL_SHARES: dict[str, float] = {"projections": 1, "attention": 2, "experts up": 2, "experts down": 1}
"""These divide a user's times among the stages of a model that cannot be estimated."""


@dataclass(frozen=True, eq=False)
class StageTimes:
    setup: StepSetup
    job: AnyJob
    """A job of the same deployment, at any batch."""
    simulated_load: float
    """The busiest rank's load over the mean in the simulation, which counts if the scenario makes the load uneven."""
    calibration: ComputeCalibration

    @property
    def peaks(self) -> GpuPeaks | None:
        return find_peaks(self.job.topology.gpu)

    def at_batch(self, batch: int) -> "StageTimes":
        return replace(self, setup=self.setup.with_batch(batch))

    @property
    def has_own_times(self) -> bool:
        """Whether the user's times cover the whole layer, so that nothing is estimated."""
        return bool(self.setup.attention_profile and self.setup.expert_profile)

    @cached_property
    def why_unknown(self) -> str:
        """Why the compute time is not known, as a clause. It is empty if the time is known."""
        if not self.setup.counts_compute:
            return "compute was left out on request"
        if self.has_own_times:
            return ""
        if not self.setup.model.architecture:
            return f"the model's compute cannot be estimated, because {self.setup.model.why_no_architecture}"
        return "" if self.peaks else f"the {self.job.topology.gpu.name} has no bf16_tflops in its GPU file"

    @property
    def _stated_load(self) -> float | None:
        workload = self.job.workload
        is_stated = workload.load or workload.skew or workload.padding_tokens or workload.routing == "balanced"
        return self.simulated_load if is_stated else None

    @cached_property
    def expert_share(self) -> ExpertShare:
        workload, library = self.job.workload, libraries.find(self.job.stack.library)
        fitted = self.calibration.step
        spread = fitted.decode_load_spread if self.setup.shape.phase == "decode" else fitted.prefill_load_spread
        spread = 0.0 if self.setup.has_even_routing else spread
        mean_rows = self.setup.shape.rows * workload.topk
        load = self._stated_load or expected_max_over_mean_load(mean_rows, workload.ep, workload.local_experts, spread)
        # A library that ignores the routing delivers every token. Any other delivers a token once per rank.
        received = workload.ep if library.ignores_routing else load * experts_with_rows(workload.topk, workload.ep)
        return ExpertShare(
            local_experts=max(workload.local_experts, 1),
            max_over_mean_load=load,
            unsorted_per_token=0.0 if workload.mode in library.sorts_by_expert else received,
            casts_tokens=not library.casts_tokens(self.job),
        )

    @cached_property
    def kernels(self) -> dict[Stage, list[KernelWork]]:
        return layer_kernels(self.setup.model, self.setup.shape, self.expert_share)

    @cached_property
    def on_all_sms(self) -> dict[str, float]:
        return self.in_us(1.0)

    def in_us(self, sm_share: float) -> dict[str, float]:
        """Returns the time of each stage on that fraction of the SMs. It is empty if the compute is not known."""
        if self.why_unknown:
            return {}
        times_us = self._estimate_us(sm_share)
        for stages, own_us in self._own_times_us.items():
            full_us = times_us if sm_share == 1 else self._estimate_us(1.0)
            scale = max(own_us, self._bound_us(stages)) / sum(full_us.get(stage, 0.0) for stage in stages)
            times_us |= {stage: times_us.get(stage, 0.0) * scale for stage in stages}
        if self.has_own_times:
            times_us |= {"dense": sum(times_us[stage] for stage in EXPERT_STAGES), "head": 0.0}
        return times_us

    def _estimate_us(self, sm_share: float) -> dict[str, float]:
        if not (self.peaks and self.setup.model.architecture):
            return {stage: share / sm_share for stage, share in _USUAL_SHARES.items()}
        constants = self.calibration.kernel_constants(self.peaks.family)
        speed = sm_share / SUSTAINED_SLOWDOWN
        return {stage: kernels_us(each, self.peaks, constants, speed) for stage, each in self.kernels.items()}

    @cached_property
    def _own_times_us(self) -> dict[tuple[Stage, ...], float]:
        batch, times_us = self.setup.shape.batch, {}
        if profile := self.setup.attention_profile:
            times_us[ATTENTION_STAGES] = profile.interpolate_us(batch)
        if profile := self.setup.expert_profile:
            # A measured profile already includes random imbalance.
            times_us[EXPERT_STAGES] = profile.interpolate_us(round(batch * (self._stated_load or 1.0)))
        return times_us

    def _bound_us(self, stages: tuple[Stage, ...]) -> float:
        """Returns the least time that these stages can take on an evenly loaded GPU, as far as that is known."""
        kernels = (each for stage in stages for each in self._evenly_loaded_kernels.get(stage, ()))
        return self.peaks.bound_us(kernels) if self.peaks else 0.0

    @cached_property
    def _evenly_loaded_kernels(self) -> dict[Stage, list[KernelWork]]:
        return layer_kernels(self.setup.model, self.setup.shape, replace(self.expert_share, max_over_mean_load=1.0))

    @property
    def step_bound_ms(self) -> float:
        """The least time that the compute of all layers can take."""
        model = self.setup.model
        layers = {ATTENTION_STAGES: model.num_layers, EXPERT_STAGES: model.moe_layers, ("dense",): model.dense_layers}
        return (
            0.0 if self.why_unknown else sum(count * self._bound_us(stages) for stages, count in layers.items()) / 1e3
        )

    def warnings(self) -> Iterator[Finding]:
        """Yields a warning for each of the user's times that no GPU of this kind can reach."""
        for stages, own_us in () if self.why_unknown else self._own_times_us.items():
            if own_us < (bound_us := self._bound_us(stages)):
                part, flag = (
                    ("attention", "--attention-us") if stages == ATTENTION_STAGES else ("experts", "--expert-us")
                )
                yield Finding(
                    id=f"{part}-time-below-bound",
                    severity="warning",
                    message=f"at EP{self.job.workload.ep} and a batch of {self.setup.shape.batch:,}, {flag} comes to"
                    f" {own_us:.0f} us, but the bandwidth and the"
                    f" peak FLOPs of the {self.job.topology.gpu.name} need at least {bound_us:.0f} us, which is used",
                    fix=f"Measure at this EP size and context, or leave out {flag} to have the time estimated.",
                )
