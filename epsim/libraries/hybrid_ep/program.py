"""HybridEP's dispatch and combine (`csrc/hybrid_ep/`), in one NVLink domain or across several.

Every rank knows the whole routing map, and so every offset: there are no counts to wait for, and no credits.
Tokens land in a registered buffer, from which the call copies them out; combine first copies them in.
"""

import math

import numpy as np

from epsim.job.constants import Constant, per_phase
from epsim.libraries.hybrid_ep import layout
from epsim.libraries.hybrid_ep.settings import HybridJob
from epsim.libraries.shared.all_gather import AllGather
from epsim.libraries.shared.kernel_timing import copy_us, straggle_us
from epsim.libraries.shared.rail_routes import direct, rails
from epsim.protocol import (
    Barrier,
    Buffer,
    Call,
    Compute,
    Copy,
    Launch,
    Limit,
    Pipeline,
    Program,
    Protocol,
    Stage,
    Stream,
    Work,
    World,
)

PREPROCESSING_SMS = 108

_KERNEL = "hybrid-ep."
CALL_US = Constant(
    _KERNEL + "call_us", "The host's work and device synchronisation", "us", 70, (10, 150), empirical=True
)
DOMAINS_US = Constant(
    _KERNEL + "domains_us", "Synchronising domains, as they double", "us", 300, (20, 500), empirical=True
)
RDMA_START_US = Constant(
    _KERNEL + "rdma_start_us", "Blocks idle until their first remote chunk", "us", 200, (10, 500), empirical=True
)
SM_RATE = per_phase(
    _KERNEL + "{}.sm_gbytes_s", "An SM moves tokens by TMA", "GB/s", (45, 45), (20, 100), by_family=True
)
SCAN_US = Constant(
    _KERNEL + "dispatch.scan_us", "Checking a token against one rank of the domain", "us", 0.1, (0.01, 0.3)
)


class HybridEp:
    def __init__(self, job: HybridJob, world: World) -> None:
        self._job, self._ranks, self._domain_size = job, range(job.workload.ep), layout.domain_size(job)
        qps, shape = world.queue_pairs(mapped=np.array(self._ranks) // self._domain_size), job.workload
        self._map_bytes = size_bytes = shape.tokens * shape.experts
        self._maps = AllGather(world, qps, "the routing maps", domain_size=self._domain_size, size_bytes=size_bytes)
        self._payload_bytes = {"dispatch": shape.hidden_bytes + shape.scale_bytes, "combine": 2 * shape.hidden}
        self._pipelines = {phase: self._pipeline(phase) for phase in self._payload_bytes}

    def calls(self) -> list[Call]:
        copies = self._job.routing.per_rank
        return [Call("dispatch", self.dispatch, copies.target), Call("combine", self.combine, copies.source)]

    def dispatch(self, rank: int) -> Program:
        if not self._job.workload.cached_handle:
            yield Launch("all_gather", [self._gather_routing_map(rank)])
            map_bytes = len(self._ranks) * self._map_bytes
            num_sms = min(PREPROCESSING_SMS, self._job.topology.num_sms)
            yield Launch("preprocess", [iter([Copy(map_bytes, 0)])], num_sms=num_sms)
        yield from self._kernel("dispatch")
        yield self._device_copy("dispatch", rank, self._pipelines["dispatch"].cargo.buffer)

    def combine(self, rank: int) -> Program:
        yield self._device_copy("combine", rank, None)
        yield from self._kernel("combine")
        # The kernel has summed each token as it came.
        yield Copy(0, 0, source=self._pipelines["combine"].cargo.buffer)

    def _gather_routing_map(self, rank: int) -> Program:
        yield Barrier("the routing map's all-gather", self._ranks)
        yield from self._maps.start(rank)
        yield from self._maps.finish(rank)

    def _kernel(self, phase: str) -> Program:
        job, num_domains = self._job, len(self._ranks) // self._domain_size
        cost_us = job.constant(DOMAINS_US) * math.log2(num_domains) if num_domains > 1 else 0.0
        yield Barrier(f"the sync before {phase}", self._ranks, cost_us=job.constant(CALL_US) + cost_us)
        steps = (
            Compute(straggle_us(job) + (job.constant(RDMA_START_US) if num_domains > 1 else 0.0)),
            Stream(self._pipelines[phase]),
        )
        yield Launch(phase, [iter(steps)], num_sms=job.options.num_sms, main=True)

    def _device_copy(self, phase: str, rank: int, source: Buffer | None) -> Copy:
        size_bytes = int(self._job.routing.per_rank.counts[:, rank].sum()) * self._payload_bytes[phase]
        return Copy(size_bytes, size_bytes, source=source)

    def _pipeline(self, phase: str) -> Pipeline:
        job, buffer, chunk = self._job, Buffer(phase), layout.chunk_tokens(self._job, phase)
        several = self._domain_size < len(self._ranks)
        routes = rails(job.routing, self._domain_size) if several else direct(job.routing)
        inside = routes.scale_up_legs if several else routes.scale_out_legs
        token_bytes, sm_gbytes_s = self._payload_bytes[phase], job.constant(SM_RATE[phase])
        sms = Limit("SMs", job.options.num_sms * sm_gbytes_s)
        if phase == "dispatch":
            # A token carries a probability for every expert of the domain.
            token_bytes += 4 * job.workload.local_experts * self._domain_size
            scans_per_copy = self._domain_size * job.routing.node_counts(self._domain_size).sum() / inside.tokens.sum()
            busy_us = max(copy_us(token_bytes, sm_gbytes_s), scans_per_copy * job.constant(SCAN_US))
            stores = Work(sms, busy_us * sm_gbytes_s * 1e3)
            stages = [Stage(routes.scale_out_legs, token_bytes, chunk=chunk, via_nic=True)] * several
            stages.append(Stage(inside, token_bytes, chunk=1, sender=stores))
        else:
            stages = [Stage(inside.reversed(), token_bytes, chunk=1, receiver=Work(sms, token_bytes))]
            stages += [Stage(routes.scale_out_legs.reversed(), token_bytes, chunk=chunk, via_nic=True)] * several
        cargo = routes.dispatched(buffer) if phase == "dispatch" else routes.combined(buffer)
        return Pipeline(phase, stages, channels=job.options.num_sms, cargo=cargo)


def protocol(job: HybridJob, world: World) -> Protocol:
    return Protocol(HybridEp(job, world).calls())
