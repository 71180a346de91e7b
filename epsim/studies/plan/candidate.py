"""A candidate is one deployment at one batch. This module derives its step time, throughput and cost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from epsim import libraries
from epsim.formats.result import Finding
from epsim.job.job import AnyJob
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.gpu_memory import buffer_budget_bytes, expert_weight_bytes, out_of_memory_finding
from epsim.studies.plan.request import PlanRequest
from epsim.studies.plan.step_time import LayerTime, StepTime, step_with_overlap, step_without_overlap
from epsim.studies.run_summary import Estimate, RunSummary

_MS_PER_HOUR = 3.6e6


@dataclass(frozen=True, eq=False)
class Candidate:
    """One deployment at one batch, with the simulation of one layer's dispatch and combine."""

    request: PlanRequest
    deployment: Deployment
    job: AnyJob
    run: RunSummary
    half_batch_run: RunSummary | None = None
    """The simulation with half the tokens, which the formula for two-batch overlap needs."""

    @property
    def tokens(self) -> int:
        """The batch, in tokens per GPU."""
        return self.job.workload.tokens

    @property
    def half_batch_tokens(self) -> int:
        return -(-self.tokens // 2)

    @property
    def weight_bytes(self) -> int:
        return expert_weight_bytes(self.request, self.job)

    @property
    def free_bytes(self) -> int:
        """The memory per rank that the weights, the buffers and the reserve leave. It can be negative."""
        return buffer_budget_bytes(self.request, self.job) - (self.run.result.buffer_bytes or 0)

    @cached_property
    def failure(self) -> Finding | None:
        """The reason why the candidate does not run or does not fit in memory, or None if it works."""
        if self.run.fatal_finding or self.free_bytes >= 0:
            return self.run.fatal_finding
        return out_of_memory_finding(self.request, self.job, self.run.result.buffer_bytes or 0)

    @property
    def is_extrapolated(self) -> bool:
        return self.run.result.evidence == "extrapolated"

    @property
    def communication_ms(self) -> Estimate | None:
        """The time of dispatch and combine, summed over all MoE layers."""
        return self.run.total_us and self.run.total_us.scale(self.request.model.moe_layers / 1e3)

    @cached_property
    def serial_step(self) -> StepTime | None:
        """The step without overlap, or None if the candidate does not run."""
        full_batch = self._layer_time(self.run, self.tokens)
        return step_without_overlap(self.request.model, full_batch) if full_batch else None

    @cached_property
    def overlapped_step(self) -> StepTime | None:
        """The step with two-batch overlap, or None if there is no time for half the batch."""
        full_batch = self._layer_time(self.run, self.tokens)
        half_batch = self.half_batch_run and self._layer_time(self.half_batch_run, self.half_batch_tokens)
        return step_with_overlap(self.request.model, full_batch, half_batch) if full_batch and half_batch else None

    @property
    def fastest_step(self) -> StepTime | None:
        steps = filter(None, (self.serial_step, self.overlapped_step))
        return min(steps, key=lambda step: step.step_ms.value, default=None)

    @property
    def uses_overlap(self) -> bool:
        return self.overlapped_step is not None and self.fastest_step is self.overlapped_step

    @property
    def step_ms(self) -> Estimate:
        """The time of the faster step. Overlap may be faster at one end of the range and slower at the other."""
        assert self.serial_step, "only a candidate that runs has a time"
        return Estimate(*map(min, self.serial_step.step_ms, (self.overlapped_step or self.serial_step).step_ms))

    @property
    def tokens_per_s_per_gpu(self) -> Estimate:
        value, high, low = (1e3 * self.tokens / time_ms for time_ms in self.step_ms)
        return Estimate(value, low, high)

    @property
    def cost_per_million_tokens(self) -> Estimate | None:
        """The cost in the currency of the prices, or None if there are no prices or the candidate does not run."""
        price = self.request.prices.get(self.deployment.topology)
        return self.step_ms.scale(price / _MS_PER_HOUR / self.tokens * 1e6) if price and self.fastest_step else None

    @property
    def may_not_run(self) -> bool:
        """Whether epsim cannot tell if the library runs on this hardware."""
        doubts = libraries.find(self.deployment.library).unmodelled_rule_ids
        return any(warning.id in doubts for warning in self.run.warnings)

    @property
    def meets_target(self) -> bool:
        """Whether the candidate works and, if there is a target, its predicted step time is within it."""
        target_ms = self.request.target_ms
        return not self.failure and (target_ms is None or self.step_ms.value <= target_ms)

    @property
    def score(self) -> Estimate:
        """The cost per token or, without prices, the GPU time per token. The lowest score is the best."""
        return self.cost_per_million_tokens or self.step_ms.scale(1 / self.tokens)

    @property
    def overlap_may_be_faster(self) -> bool:
        """False if the compute of two half batches alone takes longer than the full batch with its communication."""
        full_us, half_us = (self._compute_us(self.run, tokens) for tokens in (self.tokens, self.half_batch_tokens))
        return self.run.total_us is not None and 2 * half_us < full_us + self.run.total_us.value

    def _layer_time(self, run: RunSummary, tokens: int) -> LayerTime | None:
        return run.total_us and LayerTime(
            communication_us=run.total_us, gpu_busy_us=run.gpu_busy_us or 0, compute_us=self._compute_us(run, tokens)
        )

    def _compute_us(self, run: RunSummary, tokens: int) -> float:
        request, topology, workload = self.request, self.deployment.topology, self.job.workload
        if not request.has_compute_times:
            return 0.0
        # Every rank waits for the experts of the busiest rank. A measured profile already includes random imbalance.
        imbalance = (run.max_over_mean_load or 1.0) if workload.load or workload.skew else 1.0
        attention_us = request.attention_profiles[topology].interpolate_us(tokens)
        return attention_us + request.expert_profiles[topology].interpolate_us(round(tokens * imbalance))

    def as_json(self) -> dict[str, Any]:
        """Returns the candidate's own keys of `epsim plan --json`."""
        workload, cost, failure = self.job.workload, self.cost_per_million_tokens, self.failure
        step = self.fastest_step if self.request.has_compute_times else None
        return {
            "topology": self.deployment.topology,
            "library": self.deployment.library,
            "mode": workload.mode,
            "ep": workload.ep,
            "tokens": workload.tokens,
            "redundant_experts": workload.redundant_experts,
            "replicas": self.request.gpus // workload.ep,
            "works": not failure,
            "why_not": failure and f"{failure.id}: {failure.message}",
            "fix": failure and failure.fix,
            "communication_ms": self.communication_ms and self.communication_ms.value,
            "communication_range_ms": self.communication_ms and self.communication_ms[1:],
            "limit": self.run.bottleneck_kind,
            "num_sms": self.run.num_sms,
            "max_over_mean_load": self.run.max_over_mean_load,
            "weight_bytes": self.weight_bytes,
            "free_bytes": self.free_bytes,
            "fits": self.free_bytes >= 0,
            "is_floor": not self.request.has_compute_times,
            "tpot_ms": step and step.step_ms.value,
            "tpot_range_ms": step and self.step_ms[1:],
            "tpot_plain_ms": step and self.serial_step and self.serial_step.step_ms.value,
            "tpot_overlapped_ms": self.overlapped_step and self.overlapped_step.step_ms.value,
            "exposed_us": step and step.exposed_us,
            "tokens_s_gpu": step and self.tokens_per_s_per_gpu.value,
            "cost_per_million_tokens": cost and cost.value,
            "cost_range": cost and cost[1:],
            "meets_target": self.meets_target if self.request.target_ms else None,
        }
