"""A candidate is one deployment at one batch. This module derives its latency, throughput and cost."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from epsim import libraries
from epsim.formats.result import Finding
from epsim.job.compute.memory import request_kv_bytes
from epsim.job.compute.step_shape import StepShape
from epsim.job.job import AnyJob
from epsim.studies.plan.deployments import Deployment, read_cluster
from epsim.studies.plan.gpu_memory import RankMemory, count_memory, out_of_memory_finding
from epsim.studies.plan.placement import ClusterDescription, count_groups
from epsim.studies.plan.request import PlanRequest
from epsim.studies.run_summary import Estimate, RunSummary
from epsim.studies.step.error_sources import ErrorSources, scale_sources, with_range
from epsim.studies.step.step_evidence import StepEvidence
from epsim.studies.step.step_time import SimulatedStep

_MS_PER_HOUR = 3.6e6
_KV_TRANSFER_EFFICIENCY = 0.8
_TIME_KEYS = (
    "tpot_ms",
    "tpot_range_ms",
    "tpot_plain_ms",
    "tpot_overlapped_ms",
    "exposed_us",
    "tokens_s_gpu",
    "overlap",
)


@dataclass(frozen=True, eq=False)
class Candidate:
    """One deployment at one batch. Only one without a `failure` has times."""

    request: PlanRequest
    deployment: Deployment
    step: SimulatedStep
    cost_sensitivity: float = 1.0
    """The percent by which the cost rises if the step is 1% slower. It exceeds 1 if the batch must then shrink."""

    @property
    def topology(self) -> str:
        return self.deployment.topology

    @property
    def job(self) -> AnyJob:
        return self.step.job

    @property
    def run(self) -> RunSummary:
        return self.step.whole.run

    @property
    def shape(self) -> StepShape:
        return self.step.whole.setup.shape

    @property
    def tokens(self) -> int:
        """The batch: requests per GPU in decode, and otherwise tokens per GPU."""
        return self.shape.batch

    @cached_property
    def cluster(self) -> ClusterDescription:
        return read_cluster(self.request, self.deployment.topology)

    @property
    def replicas(self) -> int:
        """The number of such EP groups that the budget holds."""
        return count_groups(self.cluster, self.deployment.ep, self.request.gpus)

    @cached_property
    def memory(self) -> RankMemory:
        return count_memory(self.request, self.step.whole.setup)

    @cached_property
    def failure(self) -> Finding | None:
        """The reason why the candidate does not run or does not fit in memory, or None if it works."""
        if self.step.whole.fatal_finding or self.memory.free_bytes >= 0:
            return self.step.whole.fatal_finding
        return out_of_memory_finding(self.step.whole.setup, self.memory)

    @property
    def warnings(self) -> list[Finding]:
        return [*self.step.whole.stages.warnings(), *self.run.warnings]

    @property
    def may_not_run(self) -> bool:
        """Whether epsim cannot tell if the library runs on this hardware."""
        doubts = libraries.find(self.deployment.library).unmodelled_rule_ids
        return any(warning.id in doubts for warning in self.run.warnings)

    @cached_property
    def evidence(self) -> StepEvidence:
        return StepEvidence(self.step)

    @property
    def deployment_reasons(self) -> tuple[str, ...]:
        return self.evidence.deployment_reasons

    @property
    def communication_ms(self) -> Estimate | None:
        """The time of dispatch and combine, summed over all MoE layers."""
        return self.run.total_us and self.run.total_us.scale(self.request.model.moe_layers / 1e3)

    def latency_ms_of(self, step_ms: float, batch: int | None = None) -> float:
        """Returns the time that the target limits, for a step of that length, by default at this candidate's batch."""
        shape = self.shape
        if not self.request.targets_first_token:
            return step_ms * shape.steps_per_token
        # A prompt that has just missed a step waits for it, takes its own steps, and then sends its KV cache.
        own_steps = max(shape.context / ((batch or shape.batch) * shape.attention_tp), 1)
        return (1 + own_steps) * step_ms + self.kv_transfer_ms

    @cached_property
    def kv_transfer_ms(self) -> float:
        """The time to send one request's KV cache, or a GPU's part of it, over that GPU's share of the network."""
        topology = self.job.topology
        gbit = topology.gbit_per_gpu or topology.hosts.ethernet_gbit * topology.num_nodes / topology.num_ranks
        return request_kv_bytes(self.request.model, self.shape) * 8 / (gbit * _KV_TRANSFER_EFFICIENCY * 1e6)

    @property
    def latency_ms(self) -> Estimate:
        """The time per output token in decode. In prefill it is that of a step, or the time to the first token."""
        return Estimate(*map(self.latency_ms_of, self.evidence.step_ms))

    @property
    def meets_target(self) -> bool:
        """Whether the candidate works and, if there is a target, its predicted latency is within it."""
        target_ms = self.request.target_ms
        return not self.failure and (target_ms is None or self.latency_ms_of(self.step.fastest.step_ms) <= target_ms)

    @property
    def tokens_per_s_per_gpu(self) -> float:
        return 1e3 * self.shape.tokens_per_step / self.step.fastest.step_ms

    @property
    def price(self) -> float | None:
        """The price per GPU-hour. A floor has none."""
        return None if self.step.is_floor else self.request.prices.get(self.deployment.topology)

    @property
    def score(self) -> float:
        """The cost per million tokens or, without prices, the GPU-hours per million tokens. The lowest is the best."""
        return (self.price or 1.0) * 1e9 / _MS_PER_HOUR / self.tokens_per_s_per_gpu

    @cached_property
    def score_sources(self) -> ErrorSources:
        return scale_sources(self.evidence.sources, self.cost_sensitivity)

    @property
    def cost_per_million_tokens(self) -> Estimate | None:
        return with_range(self.score, self.score_sources) if self.price and not self.step.whole.fatal_finding else None

    def as_json(self) -> dict[str, Any]:
        """Returns the candidate's keys of `epsim plan --json`, which include those of its run's result."""
        workload, cost, failure, memory = self.job.workload, self.cost_per_million_tokens, self.failure, self.memory
        own = {
            "topology": self.deployment.topology,
            "library": self.deployment.library,
            "mode": workload.mode,
            "ep": workload.ep,
            "tokens": self.tokens,
            "phase": self.shape.phase,
            "context": self.shape.context,
            "weights": self.shape.weights.name,
            "kv_dtype": self.shape.kv.name,
            "attention_tp": self.shape.attention_tp,
            "redundant_experts": workload.redundant_experts,
            "replicas": self.replicas,
            "works": not failure,
            "why_not": failure and f"{failure.id}: {failure.message}",
            "fix": failure and failure.fix,
            "communication_ms": self.communication_ms and self.communication_ms.value,
            "communication_range_ms": self.communication_ms and self.communication_ms[1:],
            "limit": self.run.bottleneck_kind,
            "num_sms": self.run.num_sms,
            "max_over_mean_load": self.run.max_over_mean_load,
            "weight_bytes": memory.expert_bytes,
            "other_weight_bytes": memory.other_weight_bytes,
            "kv_cache_bytes": memory.kv_cache_bytes,
            "free_bytes": memory.free_bytes,
            "fits": memory.free_bytes >= 0,
            "is_floor": self.step.is_floor,
            "why_floor": self.step.whole.stages.why_unknown or None,
            **dict.fromkeys(_TIME_KEYS),
            "cost_per_million_tokens": cost and cost.value,
            "cost_range": cost and cost[1:],
            "meets_target": self.meets_target if self.request.target_ms else None,
        }
        result = self.run.result.model_dump(mode="json")
        result["findings"] += [each.model_dump() for each in self.step.whole.stages.warnings()]
        return own | result | ({} if self.step.whole.fatal_finding else self._times_json())

    def _times_json(self) -> dict[str, Any]:
        step, fastest = self.step, self.step.fastest
        times: dict[str, Any] = {}
        if self.shape.phase == "training":
            times = {
                "forward_communication_us": step.whole.communication_us,
                "backward_communication_us": step.backward_us,
            }
        if step.is_floor:
            return times
        times |= {"overlap": fastest.schedule.name, "layer_us": fastest.layer_us, "exposed_us": fastest.exposed_us}
        times |= {"evidence": self.evidence.label, "evidence_notes": self.evidence.notes}
        if self.shape.phase == "training":
            return times
        overlapped_ms = min((each.step_ms for each in step.overlapped), default=None)
        steps_per_token = self.shape.steps_per_token
        return times | {
            "tpot_ms": fastest.step_ms * steps_per_token,
            "tpot_range_ms": self.evidence.step_ms.scale(steps_per_token)[1:],
            "tpot_plain_ms": step.plain.step_ms * steps_per_token,
            "tpot_overlapped_ms": overlapped_ms and overlapped_ms * steps_per_token,
            "tokens_s_gpu": self.tokens_per_s_per_gpu,
        }
