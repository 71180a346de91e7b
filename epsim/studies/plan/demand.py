"""Sizes a pool of prefill groups and a pool of decode groups for a demand, on each topology."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from epsim._util.errors import InputError
from epsim.formats.validation import error_context
from epsim.job.compute.step_shape import MAX_CONTEXT
from epsim.studies.plan import placement
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.planner import Plan, make_plan
from epsim.studies.plan.request import PlanRequest, parse_positive
from epsim.studies.plan.selection import best_per, comparison_json, group_by, rank, topology_and_ep
from epsim.studies.run_summary import Estimate
from epsim.studies.simulation_pool import SimulationPool
from epsim.studies.step.error_sources import ErrorSources, Reach, add_sources, scale_sources, with_range

DEFAULT_MAX_EP = 72
_USUAL_MAX_PREFILL_EP = 32
"""A prefill keeps its experts busy at any EP size, so a wider group only adds traffic."""
_FIRST_PREFILL_TOKENS, _MAX_PREFILL_TOKENS = 1024, 4096
"""The batches of a prefill, in tokens per GPU. A longer prompt is split, and a larger batch gains little."""


@dataclass(frozen=True, kw_only=True)
class Demand:
    """The load to serve. Raises `InputError`, which names the flag, if a value is invalid."""

    requests_per_s: float
    input_tokens: int
    output_tokens: int
    ttft_ms: float
    """The longest acceptable time to the first token."""
    max_gpus: int | None = None

    def __post_init__(self) -> None:
        for flag, value in ("--requests-per-s", self.requests_per_s), ("--ttft-ms", self.ttft_ms):
            with error_context(flag):
                parse_positive(str(value))
        for flag, tokens in ("--input-tokens", self.input_tokens), ("--output-tokens", self.output_tokens):
            if not 1 <= tokens <= MAX_CONTEXT // 2:
                raise InputError(f"{flag} {tokens}: expected 1 to {MAX_CONTEXT // 2}")

    @property
    def mean_context(self) -> int:
        """The mean number of cached tokens of a request that is being decoded."""
        return self.input_tokens + self.output_tokens // 2


@dataclass(frozen=True)
class Pool:
    """As many EP groups of one candidate as serve `tokens_per_s`."""

    candidate: Candidate
    tokens_per_s: float
    gpus_for_kv_transfer: float
    """The GPUs whose share of the network the transfers of the KV cache would keep busy."""

    @property
    def busy_gpus(self) -> float:
        return max(self.tokens_per_s / self.candidate.tokens_per_s_per_gpu, self.gpus_for_kv_transfer)

    def slowed(self, factor: float) -> "Pool":
        """Returns the pool that is needed if its steps take `factor` times as long."""
        return replace(self, tokens_per_s=self.tokens_per_s * factor)

    @property
    def groups(self) -> int:
        return math.ceil(self.busy_gpus / self.candidate.deployment.ep)

    @property
    def gpus(self) -> int:
        return self.groups * self.candidate.deployment.ep

    def as_json(self, latency_key: str) -> dict[str, Any]:
        row, latency_ms = self.candidate.as_json(), self.candidate.latency_ms
        keys = ("library", "mode", "ep", "tokens", "overlap", "tokens_s_gpu", "evidence")
        latency = {f"{latency_key}_ms": latency_ms.value, f"{latency_key}_range_ms": latency_ms[1:]}
        return {"groups": self.groups, "gpus": self.gpus} | {key: row[key] for key in keys} | latency


@dataclass(frozen=True, eq=False)
class SizedCluster:
    """The two pools on one topology, and the whole racks or nodes that must be bought for them."""

    prefill: Pool
    decode: Pool

    @property
    def topology(self) -> str:
        return self.decode.candidate.topology

    @cached_property
    def units(self) -> int:
        pools = ((pool.candidate.deployment.ep, pool.groups) for pool in (self.prefill, self.decode))
        return placement.count_units(self.decode.candidate.cluster, *pools)

    @property
    def gpus(self) -> int:
        return self.units * placement.gpus_per_unit(self.decode.candidate.cluster)

    @property
    def racks(self) -> int | None:
        return placement.count_racks(self.decode.candidate.cluster, self.units)

    @property
    def busy_gpus(self) -> Estimate:
        """The GPUs that the demand would keep busy if groups could be of any size."""
        return with_range(self.prefill.busy_gpus + self.decode.busy_gpus, self._busy_sources)

    @property
    def price(self) -> float | None:
        return self.decode.candidate.price

    @property
    def score(self) -> float:
        """The cost per hour or, without prices, the number of GPUs."""
        return self.gpus * (self.price or 1.0)

    @property
    def cost_per_million_tokens(self) -> float | None:
        """The cost of both pools, per million output tokens."""
        return self.price and self.score / 3600 / self.decode.tokens_per_s * 1e6

    @cached_property
    def score_sources(self) -> ErrorSources:
        """The errors of the busy GPUs, scaled to the number of whole nodes or racks that they would add or save."""
        _, low, high = with_range(1.0, self._busy_sources)
        down, up = (
            math.log(SizedCluster(self.prefill.slowed(end), self.decode.slowed(end)).gpus / self.gpus) / math.log(end)
            for end in (low, high)
        )
        return {key: Reach(reach.down * down, reach.up * up) for key, reach in self._busy_sources.items()}

    @cached_property
    def _busy_sources(self) -> ErrorSources:
        pools = self.prefill, self.decode
        total = sum(pool.busy_gpus for pool in pools)
        return add_sources(*(scale_sources(pool.candidate.score_sources, pool.busy_gpus / total) for pool in pools))

    @property
    def deployment_reasons(self) -> tuple[str, ...]:
        return (*self.decode.candidate.deployment_reasons, *self.prefill.candidate.deployment_reasons)

    @property
    def may_not_run(self) -> bool:
        return self.prefill.candidate.may_not_run or self.decode.candidate.may_not_run

    @property
    def evidence(self) -> str:
        has_reasons = self.prefill.candidate.evidence.reasons or self.decode.candidate.evidence.reasons
        return "extrapolated" if has_reasons else "calibrated"


@dataclass(frozen=True)
class DemandPlan:
    demand: Demand
    prefill: Plan
    decode: Plan
    clusters: list[SizedCluster]
    """A cluster for each pair of a prefill and a decode deployment that meet their targets on one topology."""

    @cached_property
    def eligible(self) -> list[SizedCluster]:
        """Each topology's best cluster within the budget, best first."""
        ranked = rank(each for each in self.clusters if each.gpus <= (self.demand.max_gpus or math.inf))
        return [group[0] for group in group_by(ranked, lambda each: each.topology).values()]

    @property
    def over_budget(self) -> dict[str, int]:
        """The fewest GPUs that each topology needs, for those that need more than the budget."""
        largest_first = sorted(self.clusters, key=lambda each: -each.gpus)
        within = {each.topology for each in self.eligible}
        return {each.topology: each.gpus for each in largest_first if each.topology not in within}

    def as_json(self) -> dict[str, Any]:
        """Returns the decode plan's keys, with the clusters in place of its recommendation."""
        return self.decode.as_json() | {"recommendation": [self._cluster_json(each) for each in self.eligible]}

    def _cluster_json(self, cluster: SizedCluster) -> dict[str, Any]:
        return {
            "topology": cluster.topology,
            "gpus": cluster.gpus,
            "busy_gpus": cluster.busy_gpus.value,
            "busy_gpus_range": cluster.busy_gpus[1:],
            "racks": cluster.racks,
            "cost_per_hour": cluster.price and cluster.score,
            "cost_per_million_tokens": cluster.cost_per_million_tokens,
            "evidence": cluster.evidence,
            **comparison_json(cluster, self.eligible[0]),
            "prefill": cluster.prefill.as_json("ttft"),
            "decode": cluster.decode.as_json("tpot"),
        }


def plan_demand(request: PlanRequest, demand: Demand, pool: SimulationPool, *, with_buffer_limits: bool) -> DemandPlan:
    """`request` describes the decode pool. Raises `InputError` if the model's compute cannot be estimated."""
    if not request.model.architecture:
        raise InputError(
            f"a demand needs the model's compute, which cannot be estimated: {request.model.why_no_architecture}"
        )
    decode = make_plan(request, pool, with_buffer_limits=with_buffer_limits)
    prefill = make_plan(_prefill_request(decode, demand), pool)
    prefills, decodes = (
        group_by(best_per(plan.eligible, _kind), lambda each: each.topology) for plan in (prefill, decode)
    )
    clusters = [
        _size_cluster(*pair, demand)
        for topology in request.topologies
        for pair in product(prefills.get(topology, ()), decodes.get(topology, ()))
    ]
    # Of the clusters with the same cost, a measured one comes first, and then the one with the most room to spare.
    clusters.sort(key=lambda each: (bool(each.deployment_reasons), each.busy_gpus.value))
    return DemandPlan(demand, prefill, decode, clusters)


def _kind(candidate: Candidate) -> tuple[str, int, bool]:
    """The best measured library is kept beside the best of all, since the recommendation may prefer it."""
    return *topology_and_ep(candidate), bool(candidate.deployment_reasons)


def _size_cluster(prefill: Candidate, decode: Candidate, demand: Demand) -> SizedCluster:
    rate = demand.requests_per_s
    transfer_gpus = rate * prefill.shape.attention_tp * prefill.kv_transfer_ms / 1e3
    return SizedCluster(
        Pool(prefill, rate * demand.input_tokens, transfer_gpus),
        Pool(decode, rate * demand.output_tokens, transfer_gpus),
    )


def _prefill_request(decode: Plan, demand: Demand) -> PlanRequest:
    """Prefill chooses its own EP sizes, modes and batches. Its groups are wider only if the weights need that."""
    request = decode.request
    by_topology = group_by((each for each in decode.searched if not each.failure), lambda each: each.topology)
    narrowest = (min(each.deployment.ep for each in group) for group in by_topology.values())
    max_ep = max(_USUAL_MAX_PREFILL_EP, *narrowest, *request.attention_tp.values(), 1)
    first_batch = min(_FIRST_PREFILL_TOKENS, demand.input_tokens)
    return replace(
        request,
        base=request.base.override({"workload.mode": None}),
        gpus=min(max_ep, demand.max_gpus or max_ep),
        ep_sizes=(),
        stated_phase="prefill",
        stated_batches=[first_batch],
        min_batch=first_batch,
        stated_max_batch=_MAX_PREFILL_TOKENS,
        context=demand.input_tokens,
        target_ms=demand.ttft_ms,
        targets_first_token=True,
        scope="every EP size",
    )
