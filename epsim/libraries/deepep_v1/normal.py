"""Normal-mode dispatch and combine: the host's calls, and the notify kernels before the main one.

A token goes once to each rank that it selects. `rings` has the main kernels.
"""

import math

import numpy as np

from epsim.job.constants import Constant, per_phase
from epsim.libraries.deepep_v1 import rings, transport
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.shared.kernel_timing import straggle_us
from epsim.protocol import (
    Background,
    Barrier,
    Call,
    Compute,
    Copy,
    Deadline,
    Flags,
    Flush,
    Heads,
    Launch,
    Program,
    Protocol,
    Read,
    Reset,
    Signal,
    Stream,
    Tails,
    Wait,
    World,
)

NODE_RANKS = 8

_KERNEL = "deepep-v1.normal."
CALL_US = per_phase(
    _KERNEL + "{}.call_us", "The host's checks, allocations and events", "us", (10, 25), (1, 60), empirical=True
)
CPU_WAIT_US = Constant(
    _KERNEL + "cpu_wait_us", "The host sees the counts and allocates the output", "us", 20, (5, 60), empirical=True
)
RAIL_BARRIER_US = Constant(
    _KERNEL + "rail_barrier_us", "NVSHMEM's barrier, as the nodes double", "us", 8, (2, 20), empirical=True
)
RDMA_START_US = per_phase(
    _KERNEL + "{}.rdma_start_us", "Setting up the RDMA rings", "us", (5, 30), (0.5, 50), empirical=True
)
NODES_US = Constant(
    _KERNEL + "nodes_us", "Serving the nodes in turn, as they double", "us", 10, (1, 20), empirical=True
)


class Normal:
    """One node is intranode. Without NVLink every rank is a node of its own, and there is no forwarding."""

    def __init__(self, job: V1Job, world: World) -> None:
        self._job, num_ranks = job, job.workload.ep
        self._node_ranks = min(num_ranks, NODE_RANKS) if job.options.allow_nvlink_for_normal_mode else 1
        self._num_nodes, self._channels = num_ranks // self._node_ranks, job.options.num_sms // 2
        self._tails = Tails("the ring tails")
        self._heads: Heads | None = None
        if self._num_nodes > 1:
            self._qps = transport.queue_pairs(
                job, world, used=2 * self._channels, mapped=np.arange(num_ranks), ranks_per_pe=self._node_ranks
            )
            self._counts = world.flags("the notify counts", writers=lambda rank: np.array(self._rail(rank)))
            self._offsets, heads = (
                world.flags(name, writers=lambda rank: np.tile(self._rail(rank), self._channels))
                for name in ("the channel offsets", "the ring heads")
            )
            self._heads = Heads(self._qps, heads, self._node_ranks)
        self._pipelines = {
            phase: rings.pipeline(job, phase, self._node_ranks, self._tails, self._heads) for phase in CALL_US
        }

    def calls(self) -> list[Call]:
        copies = self._job.routing.per_rank
        return [Call("dispatch", self.dispatch, copies.target), Call("combine", self.combine, copies.source)]

    def dispatch(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        yield Compute(job.constant(CALL_US["dispatch"]))
        if shape.cached_handle:
            yield Launch("cached_notify", [self._cached_notify(rank)])
        else:
            yield Launch("get_dispatch_layout", [iter([Copy(8 * shape.tokens * shape.topk, shape.tokens * shape.ep)])])
            yield Launch("notify_dispatch", [self._notify(rank)])
            if not job.options.num_worst_tokens:
                yield Compute(job.constant(CPU_WAIT_US))
        yield Launch("dispatch", [self._main("dispatch", rank)], num_sms=job.options.num_sms, main=True)

    def combine(self, rank: int) -> Program:
        yield Compute(self._job.constant(CALL_US["combine"]))
        if self._job.features.fills_new_tensors:
            # The output is allocated, and so filled on the compute stream, after this stream has waited for that.
            yield Background(iter([Launch("fill", [iter([Reset(self._pipelines["combine"].cargo.buffer)])])]))
        yield Launch("cached_notify", [self._cached_notify(rank)])
        yield Launch("combine", [self._main("combine", rank)], num_sms=self._job.options.num_sms, main=True)

    def _notify(self, rank: int) -> Program:
        """Counts go along the rails, and then across each node."""
        line = "DeepEP error: timeout (dispatch CPU)"
        cpu = Deadline(transport.TIMEOUT_S, lambda *_: line) if self._num_nodes > 1 else None
        yield from self._barriers(rank, cpu)
        if self._num_nodes > 1:
            yield from self._tell_rail(rank, self._counts, num_qps=1, deadline=cpu)
        yield from self._node_barrier(rank, cpu)
        yield from self._clean(rank, cpu)

    def _cached_notify(self, rank: int) -> Program:
        yield from self._barriers(rank, None)
        yield from self._clean(rank, None)

    def _clean(self, rank: int, deadline: Deadline | None) -> Program:
        """Zeroes the rings' state. The barriers after it keep peers from using that too soon."""
        yield Reset(self._tails)
        if self._heads:
            yield Reset(self._offsets)
            yield Reset(self._heads.flags)
        yield from self._barriers(rank, deadline)

    def _main(self, phase: str, rank: int) -> Program:
        job, pipeline = self._job, self._pipelines[phase]
        deadline = Deadline(transport.TIMEOUT_S, lambda rank, _: self._ring_timeout(phase, rank))
        start_us = straggle_us(job)
        if self._num_nodes > 1:
            start_us += job.constant(RDMA_START_US[phase]) + job.constant(NODES_US) * math.log2(self._num_nodes)
        yield Compute(start_us)
        if self._num_nodes > 1 and phase == "dispatch":
            yield from self._tell_rail(rank, self._offsets, num_qps=self._channels, deadline=deadline)
        yield Stream(pipeline, deadline)
        # The receivers have copied each token out as it came.
        yield Copy(0, 0, source=pipeline.cargo.buffer)

    def _tell_rail(self, rank: int, flags: Flags, *, num_qps: int, deadline: Deadline | None) -> Program:
        """A few integers to the same-rail rank of every node, on each of the first QPs, and theirs in return."""
        qp, node = np.divmod(np.arange(num_qps * self._num_nodes), self._num_nodes)
        peers, words = np.array(self._rail(rank))[node], qp * self._num_nodes + rank // self._node_ranks
        yield Signal(self._qps, peers, flags, words, qp=qp)
        yield Wait(flags, deadline=deadline)
        yield Read(flags, consume=flags is self._counts)

    def _barriers(self, rank: int, deadline: Deadline | None) -> Program:
        if self._num_nodes > 1:
            if self._job.features.drains_before_reset:
                yield Flush(self._qps)
            cost_us = self._job.constant(RAIL_BARRIER_US) * math.log2(self._num_nodes)
            yield Barrier("the rail barrier", self._rail(rank), cost_us=cost_us, deadline=deadline)
        yield from self._node_barrier(rank, deadline)

    def _node_barrier(self, rank: int, deadline: Deadline | None) -> Program:
        def timeout(rank: int, peer: int) -> str:
            return (
                f"DeepEP timeout check failed: rank = {rank % NODE_RANKS}, thread = {peer % NODE_RANKS}, value = 1024)"
            )

        if self._node_ranks > 1:
            first = rank - rank % self._node_ranks
            node, deadline = range(first, first + self._node_ranks), deadline or Deadline(transport.TIMEOUT_S, timeout)
            yield Barrier("the NVLink barrier", node, peer_atomics=True, deadline=deadline)

    def _rail(self, rank: int) -> range:
        return range(rank % self._node_ranks, self._job.workload.ep, self._node_ranks)

    def _ring_timeout(self, phase: str, rank: int) -> str:
        if self._num_nodes == 1:
            return f"DeepEP timeout for {phase} senders, rank {rank}, responsible_channel = 0"
        role = "RDMA" if phase == "dispatch" else "NVL"
        return f"DeepEP {phase} {role} sender timeout, channel: 0, RDMA: {rank // self._node_ranks}, ..."


def protocol(job: V1Job, world: World) -> Protocol:
    return Protocol(Normal(job, world).calls(), transport.fixes(job))
