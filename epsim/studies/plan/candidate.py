"""A deployment at one batch: whether it works, what a step takes, and what a token costs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from epsim._util.sizes import GIB
from epsim.formats.result import Finding
from epsim.job.job import AnyJob
from epsim.studies.plan.deployments import Deployment
from epsim.studies.plan.request import RESERVED_SHARE, PlanRequest
from epsim.studies.plan.step_time import LayerTime, StepTime, with_two_batch_overlap, without_overlap
from epsim.studies.run_summary import Estimate, RunSummary

DOES_NOT_FIT = "does-not-fit"
_MATRICES = 3
"""An expert's gate, up and down projections."""


@dataclass(frozen=True, eq=False)
class Candidate:
    request: PlanRequest
    deployment: Deployment
    job: AnyJob
    point: RunSummary
    half: RunSummary | None = None
    """The same with half the tokens, for two-batch overlap."""

    @property
    def tokens(self) -> int:
        return self.job.workload.tokens

    @property
    def weight_bytes(self) -> int:
        return weight_bytes(self.request, self.job)

    @property
    def free_bytes(self) -> int:
        return room_bytes(self.request, self.job) - (self.point.result.buffer_bytes or 0)

    @cached_property
    def obstacle(self) -> Finding | None:
        """Why it does not work."""
        if self.point.cause or self.free_bytes >= 0:
            return self.point.cause
        buffers_gib, gpu = (self.point.result.buffer_bytes or 0) / GIB, self.job.topology.gpu
        mend = "Lower the batch or widen ep" if room_bytes(self.request, self.job) > 0 else self._width_that_fits()
        return Finding(
            id=DOES_NOT_FIT,
            message=f"at EP{self.deployment.ep} the experts take {self.weight_bytes / GIB:.1f} GiB, the buffers"
            f" {buffers_gib:.1f} and the reserve {reserve_gib(self.request, self.job):.1f},"
            f" out of {gpu.memory_gib:g} GiB",
            fix=f"{mend}, or lower --weight-bits or --reserve-gib.",
        )

    def _width_that_fits(self) -> str:
        """By the weights alone, since the buffers change with the width."""
        model, shape = self.request.model, self.job.workload
        expert_bytes = self.weight_bytes // (shape.local_experts + model.shared_experts)
        local_experts = expert_bytes and shape.local_experts + room_bytes(self.request, self.job) // expert_bytes
        if local_experts < 1:
            return "No width leaves room; take a larger GPU"
        return f"The experts need {-(-model.experts // local_experts)} GPUs or more. Widen ep"

    @property
    def communication_ms(self) -> Estimate | None:
        """Over all MoE layers."""
        return self.point.time_us and self.point.time_us.times(self.request.model.moe_layers / 1e3)

    @cached_property
    def plain(self) -> StepTime | None:
        whole = self._layer(self.point, self.tokens)
        return without_overlap(self.request.model, whole) if whole else None

    @cached_property
    def two_batch(self) -> StepTime | None:
        whole, half = self._layer(self.point, self.tokens), self.half and self._layer(self.half, halve(self.tokens))
        return with_two_batch_overlap(self.request.model, whole, half) if whole and half else None

    @property
    def schedule(self) -> StepTime | None:
        """The faster of the two."""
        return min(filter(None, (self.plain, self.two_batch)), key=lambda each: each.step_ms.value, default=None)

    @property
    def step_ms(self) -> Estimate:
        """Which schedule is the faster may differ between the ends of the range."""
        assert self.plain, "only a candidate that runs has a time"
        return Estimate(*map(min, self.plain.step_ms, (self.two_batch or self.plain).step_ms))

    @property
    def tokens_s_gpu(self) -> Estimate:
        value, high, low = (1e3 * self.tokens / time_ms for time_ms in self.step_ms)
        return Estimate(value, low, high)

    @property
    def cost(self) -> Estimate | None:
        """Of a million tokens, in the prices' currency."""
        price = self.request.prices.get(self.deployment.topology)
        return self.step_ms.times(price / 3.6e6 / self.tokens * 1e6) if price and self.schedule else None

    @property
    def meets_target(self) -> bool:
        target_ms = self.request.target_ms
        return not self.obstacle and (target_ms is None or self.step_ms.value <= target_ms)

    @property
    def score(self) -> Estimate:
        """What candidates are ranked by, the lowest first: cost, or without prices GPU time, for each token."""
        return self.cost or self.step_ms.times(1 / self.tokens)

    @property
    def overlap_may_pay(self) -> bool:
        """False where two half batches take longer to compute than a whole one takes with its communication."""
        whole_us, half_us = (self._compute_us(self.point, tokens) for tokens in (self.tokens, halve(self.tokens)))
        return self.point.time_us is not None and 2 * half_us < whole_us + self.point.time_us.value

    def _layer(self, point: RunSummary, tokens: int) -> LayerTime | None:
        compute_us = self._compute_us(point, tokens)
        return point.time_us and LayerTime(
            communication_us=point.time_us, gpu_us=point.gpu_us or 0, compute_us=compute_us
        )

    def _compute_us(self, point: RunSummary, tokens: int) -> float:
        request, topology, shape = self.request, self.deployment.topology, self.job.workload
        if request.is_floor:
            return 0.0
        # Every rank waits for the busiest one's experts. A profile holds the unevenness of chance already.
        load = (point.max_over_mean_load or 1.0) if shape.load or shape.skew else 1.0
        return request.attention[topology].at(tokens) + request.experts[topology].at(round(tokens * load))

    def summary(self) -> dict[str, Any]:
        """The figures by their public names."""
        shape, schedule, cost, obstacle = self.job.workload, self.schedule, self.cost, self.obstacle
        served = None if self.request.is_floor else schedule
        return {
            "topology": self.deployment.topology,
            "library": self.deployment.library,
            "mode": shape.mode,
            "ep": shape.ep,
            "tokens": shape.tokens,
            "redundant_experts": shape.redundant_experts,
            "replicas": self.request.gpus // shape.ep,
            "works": not obstacle,
            "why_not": obstacle and f"{obstacle.id}: {obstacle.message}",
            "fix": obstacle and obstacle.fix,
            "communication_ms": self.communication_ms and self.communication_ms.value,
            "communication_range_ms": self.communication_ms and self.communication_ms[1:],
            "limit": self.point.limit,
            "num_sms": self.point.num_sms,
            "max_over_mean_load": self.point.max_over_mean_load,
            "weight_bytes": self.weight_bytes,
            "free_bytes": self.free_bytes,
            "fits": self.free_bytes >= 0,
            "is_floor": self.request.is_floor,
            "tpot_ms": served and served.step_ms.value,
            "tpot_range_ms": served and self.step_ms[1:],
            "tpot_plain_ms": served and self.plain and self.plain.step_ms.value,
            "tpot_overlapped_ms": self.two_batch and self.two_batch.step_ms.value,
            "exposed_us": served and served.exposed_us,
            "tokens_s_gpu": served and self.tokens_s_gpu.value,
            "cost_per_million_tokens": cost and cost.value,
            "cost_range": cost and cost[1:],
            "meets_target": self.meets_target if self.request.target_ms else None,
        }


def halve(tokens: int) -> int:
    return -(-tokens // 2)


def weight_bytes(request: PlanRequest, job: AnyJob) -> int:
    """A rank's routed experts, and its copy of the shared ones."""
    model = request.model
    experts = job.workload.local_experts + model.shared_experts
    return (
        experts * model.moe_layers * _MATRICES * model.hidden * model.moe_intermediate_size * request.weight_bits // 8
    )


def reserve_gib(request: PlanRequest, job: AnyJob) -> float:
    return RESERVED_SHARE * job.topology.gpu.memory_gib if request.reserve_gib is None else request.reserve_gib


def room_bytes(request: PlanRequest, job: AnyJob) -> int:
    """What the experts and the reserve leave a rank for buffers."""
    share_gib = (job.topology.gpu.memory_gib - reserve_gib(request, job)) / job.topology.ranks_per_gpu
    return int(share_gib * GIB) - weight_bytes(request, job)
