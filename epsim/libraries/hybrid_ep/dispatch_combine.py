"""hybrid-ep's dispatch and combine (`csrc/hybrid_ep/`), in one NVLink domain or across several.

Every rank knows the whole routing map, and so every offset. There are no counts to wait for, and no credits. Dispatch
copies the tokens out of the registered buffer in which they land, and combine first copies them into it.
"""

import math

import numpy as np

from epsim._util.arrays import sequence_numbers
from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.hybrid_ep import kernel_config
from epsim.libraries.hybrid_ep.options_and_features import HybridJob
from epsim.libraries.shared.all_gather import AllGather
from epsim.libraries.shared.kernel_timing import copy_us, rank_count_delay_us
from epsim.libraries.shared.rail_routes import direct_routes, forwarded_routes
from epsim.libraries.shared.token_areas import TokenArea, combine_call, dispatch_call, tracked_copies
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Consume,
    Copy,
    Launch,
    Limit,
    Pipeline,
    Program,
    Protocol,
    RunPipeline,
    Stage,
    Work,
    World,
)

PREPROCESSING_SMS = 108

_PREFIX = "hybrid-ep."
CALL_US = Constant(
    _PREFIX + "call_us", "Fixed delay in the barrier before each kernel", "us", 70, (10, 150), empirical=True
)
DOMAINS_US = Constant(
    _PREFIX + "domains_us",
    "Delay in the barrier before each kernel, per doubling of the NVLink domain count",
    "us",
    300,
    (20, 500),
    empirical=True,
)
RDMA_START_US = Constant(
    _PREFIX + "rdma_start_us",
    "Extra delay at the start of a kernel that uses RDMA",
    "us",
    200,
    (10, 500),
    empirical=True,
)
SM_RATE = per_phase(
    _PREFIX + "{}.sm_gbytes_s", "Rate at which one SM moves tokens by TMA", "GB/s", (45, 45), (20, 100), by_family=True
)
_SCAN = "Time that an SM spends checking one token for one rank of the domain"
SCAN_US = {
    "dispatch": Constant(_PREFIX + "dispatch.scan_us", _SCAN, "us", 0.1, (0.002, 0.3)),
    "combine": Constant(_PREFIX + "combine.scan_us", _SCAN, "us", 0.02, (0.002, 0.3), is_later_term=True),
}


class HybridEpPrograms:
    """The programs that each rank runs for hybrid-ep's dispatch and combine."""

    def __init__(self, job: HybridJob, world: World) -> None:
        self._job, self._ranks, self._domain_size = job, range(job.workload.ep), kernel_config.domain_size(job)
        qps, shape = world.queue_pairs(mapped=np.array(self._ranks) // self._domain_size), job.workload
        self._map_bytes = size_bytes = shape.tokens * shape.experts
        self._map_all_gather = AllGather(
            world, qps, "the routing maps", domain_size=self._domain_size, size_bytes=size_bytes
        )
        self._payload_bytes = {"dispatch": shape.hidden_bytes + shape.scale_bytes, "combine": 2 * shape.hidden}
        self._copies = tracked_copies(job.routing.per_rank, world)
        self._rows = self._place_rows() if world.checks_races else {"dispatch": TokenArea(Buffer("dispatch"))}
        self._pipelines = {phase: self._build_pipeline(phase) for phase in self._payload_bytes}

    def calls(self) -> list[Call]:
        return [dispatch_call(self.dispatch, self._copies), combine_call(self.combine, self._copies)]

    def dispatch(self, rank: int) -> Program:
        if not self._job.workload.cached_handle:
            yield Launch("all_gather", [self._gather_routing_map(rank)])
            map_bytes = len(self._ranks) * self._map_bytes
            num_sms = min(PREPROCESSING_SMS, self._job.topology.num_sms)
            yield Launch("preprocess", [iter([Copy(map_bytes, 0)])], num_sms=num_sms)
        yield from self._sync_and_launch("dispatch")
        yield self._device_copy("dispatch", rank)

    def combine(self, rank: int) -> Program:
        yield self._device_copy("combine", rank)
        yield from self._sync_and_launch("combine")
        # The kernel has summed each token as it arrived.
        yield Consume(self._pipelines["combine"].cargo.buffer)

    def _gather_routing_map(self, rank: int) -> Program:
        yield Barrier("the routing map's all-gather", self._ranks)
        yield from self._map_all_gather.start(rank)
        yield from self._map_all_gather.finish(rank)

    def _sync_and_launch(self, phase: str) -> Program:
        job, num_domains = self._job, len(self._ranks) // self._domain_size
        cost_us = job.constant(DOMAINS_US) * math.log2(num_domains) if num_domains > 1 else 0.0
        yield Barrier(f"the sync before {phase}", self._ranks, cost_us=job.constant(CALL_US) + cost_us)
        steps = (
            Compute(rank_count_delay_us(job) + (job.constant(RDMA_START_US) if num_domains > 1 else 0.0)),
            RunPipeline(self._pipelines[phase]),
        )
        yield Launch(phase, [iter(steps)], num_sms=job.options.num_sms, main=True)

    def _device_copy(self, phase: str, rank: int) -> Copy:
        """Returns the copy of this rank's received tokens out of the registered buffer, or into it."""
        copies, area = self._copies, self._rows.get(phase)
        size_bytes = int(copies.counts[:, rank].sum()) * self._payload_bytes[phase]
        rows = area.received_by(rank, copies, combine=False) if area else None
        source, target = (rows, None) if phase == "dispatch" else (None, rows)
        return Copy(size_bytes, size_bytes, source=source, target=target)

    def _place_rows(self) -> dict[str, TokenArea]:
        """Returns each phase's view of the registered buffer, in which a rank's tokens lie without gaps."""
        registered, rows = Buffer("the registered buffer"), sequence_numbers(self._copies.target)
        num_rows = kernel_config.padded_tokens(self._job) * len(self._ranks)
        return {
            phase: TokenArea(
                Buffer(f"{phase} rows", num_slots=num_rows, slot_bytes=size_bytes, within=registered), rows
            )
            for phase, size_bytes in self._payload_bytes.items()
        }

    def _build_pipeline(self, phase: str) -> Pipeline:
        job, chunk = self._job, kernel_config.chunk_tokens(self._job, phase)
        spans_domains = self._domain_size < len(self._ranks)
        routes = forwarded_routes(job.routing, self._domain_size) if spans_domains else direct_routes(job.routing)
        nvlink_legs = routes.scale_up_legs if spans_domains else routes.scale_out_legs
        token_bytes, sm_gbytes_s = self._payload_bytes[phase], job.constant(SM_RATE[phase])
        limit = Limit("SMs", job.options.num_sms * sm_gbytes_s)
        num_scans = self._domain_size * job.routing.node_counts(self._domain_size).sum()
        scan_us = num_scans / nvlink_legs.tokens.sum() * job.constant(SCAN_US[phase])
        if phase == "dispatch":
            # A token carries a probability for every expert of the domain.
            token_bytes += 4 * job.workload.local_experts * self._domain_size
            busy_us = max(copy_us(token_bytes, sm_gbytes_s), scan_us)
            stores = Work(limit, busy_us * sm_gbytes_s * 1e3)
            payload = routes.dispatch_payload(self._rows[phase], self._copies)
            stages = [Stage(nvlink_legs, token_bytes, chunk=1, sender=stores)]
            if spans_domains:
                stages.insert(0, Stage(routes.scale_out_legs, token_bytes, chunk=chunk, via_nic=True))
        else:
            payload = routes.combine_payload(TokenArea(Buffer(phase)), self._copies)
            # The warps that look for a token's copies also load them, so the two times add up.
            loads = Work(limit, token_bytes + scan_us * sm_gbytes_s * 1e3)
            stages = [Stage(nvlink_legs.reversed(), token_bytes, chunk=1, receiver=loads)]
            if spans_domains:
                stages.append(Stage(routes.scale_out_legs.reversed(), token_bytes, chunk=chunk, via_nic=True))
        return Pipeline(phase, stages, channels=job.options.num_sms, cargo=payload)


def build_protocol(job: HybridJob, world: World) -> Protocol:
    return Protocol(HybridEpPrograms(job, world).calls())
