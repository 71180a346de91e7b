"""DeepEP V1's normal-mode dispatch and combine: the host's calls, and the notify kernels before the main one.

A token goes once to each rank that it selects. The main kernels are built in `normal_pipelines.py`.
"""

import math

import numpy as np

from epsim.job.time_model_constants import Constant, per_phase
from epsim.libraries.deepep_v1 import normal_pipelines, transport
from epsim.libraries.deepep_v1.failure_fixes import fixes_by_finding
from epsim.libraries.deepep_v1.kernel_config import PHASES, RANKS_PER_NODE, num_channels
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared.kernel_timing import rank_count_delay_us
from epsim.libraries.shared.token_areas import combine_call, dispatch_call, tracked_copies
from epsim.protocol import (
    Background,
    Barrier,
    Call,
    Compute,
    Consume,
    Copy,
    Deadline,
    Flags,
    Flush,
    Heads,
    Launch,
    Program,
    Protocol,
    Put,
    Read,
    Reset,
    RunPipeline,
    Signal,
    Tails,
    Wait,
    World,
)

_PREFIX = "deepep-v1.normal."
# Only a few long calls across nodes depend on this and on `RAIL_BARRIER_US`. The upper bounds keep both near the times
# of the notify kernels in the notes of `published.csv`.
CALL_US = per_phase(
    _PREFIX + "{}.call_us",
    "Fixed delay on the host at the start of a call across nodes",
    "us",
    (10, 25),
    (1, 30),
    empirical=True,
)
INTRANODE_CALL_US = per_phase(
    "deepep-v1.intranode.{}.call_us",
    "Fixed delay on the host at the start of a call within a node",
    "us",
    (10, 2),
    (0.5, 60),
    empirical=True,
)
CPU_WAIT_US = Constant(
    _PREFIX + "cpu_wait_us",
    "Delay on the host when it waits for the token counts",
    "us",
    50,
    (5, 100),
    empirical=True,
)
RAIL_BARRIER_US = Constant(
    _PREFIX + "rail_barrier_us",
    "Delay in each rail barrier, per doubling of the node count",
    "us",
    8,
    (2, 12),
    empirical=True,
)
RDMA_START_US = per_phase(
    _PREFIX + "{}.rdma_start_us",
    "Extra delay at the start of a kernel that uses RDMA",
    "us",
    (5, 30),
    (0.5, 50),
    empirical=True,
)
NODES_US = Constant(
    _PREFIX + "nodes_us",
    "Delay at the start of the kernel, per doubling of the node count",
    "us",
    10,
    (1, 20),
    empirical=True,
)


class NormalPrograms:
    """The programs that each rank runs for normal-mode dispatch and combine.

    One node runs the intranode kernels. On the PCIe path, every rank counts as a node and nothing is forwarded.
    """

    def __init__(self, job: V1Job, world: World, nics: transport.NicTransport) -> None:
        self._job, num_ranks = job, job.workload.ep
        self._ranks_per_node = min(num_ranks, RANKS_PER_NODE) if job.options.allow_nvlink_for_normal_mode else 1
        self._num_nodes, self._num_channels = num_ranks // self._ranks_per_node, num_channels(job)
        self._call_us = CALL_US if self._num_nodes > 1 else INTRANODE_CALL_US
        self._copies = tracked_copies(job.routing.per_rank, world)
        self._tails = Tails("the ring tails")
        self._heads: Heads | None = None
        if self._num_nodes > 1:
            self._qps = nics.queue_pairs(
                world,
                num_used=2 * self._num_channels,
                mapped=np.arange(num_ranks),
                ranks_per_pe=self._ranks_per_node,
            )
            self._counts = world.flags("the notify counts", writers=lambda rank: np.array(self._rail_ranks(rank)))
            self._offsets, heads = (
                world.flags(name, writers=lambda rank: np.tile(self._rail_ranks(rank), self._num_channels))
                for name in ("the channel offsets", "the ring heads")
            )
            self._heads = Heads(self._qps, heads, self._ranks_per_node)
        self._pipelines = {
            phase: normal_pipelines.build_pipeline(
                job, phase, self._copies, self._ranks_per_node, self._tails, self._heads, nics
            )
            for phase in PHASES
        }

    def calls(self) -> list[Call]:
        return [dispatch_call(self.dispatch, self._copies), combine_call(self.combine, self._copies)]

    def dispatch(self, rank: int) -> Program:
        job, shape = self._job, self._job.workload
        yield Compute(job.constant(self._call_us["dispatch"]))
        if shape.cached_handle:
            yield Launch("cached_notify", [self._cached_notify(rank)])
        else:
            yield Launch("get_dispatch_layout", [iter([Copy(8 * shape.tokens * shape.topk, shape.tokens * shape.ep)])])
            yield Launch("notify_dispatch", [self._notify(rank)])
            if not job.options.num_worst_tokens:
                yield Compute(job.constant(CPU_WAIT_US))
        yield Launch("dispatch", [self._main_kernel("dispatch", rank)], num_sms=job.options.num_sms, main=True)

    def combine(self, rank: int) -> Program:
        yield Compute(self._job.constant(self._call_us["combine"]))
        if self._job.features.fills_new_tensors:
            # DeepEP waits for the compute stream before it allocates the output, so it does not wait for torch's fill.
            yield Background(iter([Launch("fill", [iter([Reset(self._pipelines["combine"].cargo.buffer)])])]))
        yield Launch("cached_notify", [self._cached_notify(rank)])
        yield Launch("combine", [self._main_kernel("combine", rank)], num_sms=self._job.options.num_sms, main=True)

    def _notify(self, rank: int) -> Program:
        """Runs `notify_dispatch`, which sends the token counts along the rails and then across each node."""
        line = "DeepEP error: timeout (dispatch CPU)"
        cpu_deadline = Deadline(transport.TIMEOUT_S, lambda *_: line) if self._num_nodes > 1 else None
        yield from self._rail_and_node_barriers(rank, cpu_deadline)
        if self._num_nodes > 1:
            # There is a count for each rank and each expert of a node, and one for the node.
            num_counts = self._ranks_per_node * (1 + self._job.workload.local_experts) + 1
            yield from self._exchange_on_rail(rank, self._counts, num_counts, num_qps=1, deadline=cpu_deadline)
        yield from self._node_barrier(rank, cpu_deadline)
        yield from self._reset_rings(rank, cpu_deadline)

    def _cached_notify(self, rank: int) -> Program:
        yield from self._rail_and_node_barriers(rank, None)
        yield from self._reset_rings(rank, None)

    def _reset_rings(self, rank: int, deadline: Deadline | None) -> Program:
        """Zeroes the state of the ring buffers. The barriers that follow keep peers from using it too soon."""
        yield Reset(self._tails)
        if self._heads:
            yield Reset(self._offsets)
            yield Reset(self._heads.flags)
        yield from self._rail_and_node_barriers(rank, deadline)

    def _main_kernel(self, phase: str, rank: int) -> Program:
        job, pipeline = self._job, self._pipelines[phase]
        deadline = Deadline(transport.TIMEOUT_S, lambda rank, _: self._ring_timeout_line(phase, rank))
        start_us = rank_count_delay_us(job)
        if self._num_nodes > 1:
            start_us += job.constant(RDMA_START_US[phase]) + job.constant(NODES_US) * math.log2(self._num_nodes)
        yield Compute(start_us)
        if self._num_nodes > 1 and phase == "dispatch":
            num_offsets = 2 * (self._ranks_per_node + 1)  # Each rank of a node, and the node, has a start and an end.
            yield from self._exchange_on_rail(
                rank, self._offsets, num_offsets, num_qps=self._num_channels, deadline=deadline
            )
        yield RunPipeline(pipeline, deadline)
        # The receivers have copied each token out as it arrived.
        yield Consume(pipeline.cargo.buffer)

    def _exchange_on_rail(
        self, rank: int, flags: Flags, num_integers: int, *, num_qps: int, deadline: Deadline | None
    ) -> Program:
        """Exchanges that many integers with each rank of this rail, on each of the first `num_qps` QPs."""
        qp, node = np.divmod(np.arange(num_qps * self._num_nodes), self._num_nodes)
        peers, words = np.array(self._rail_ranks(rank))[node], qp * self._num_nodes + rank // self._ranks_per_node
        yield Put(self._qps, peers, 4 * num_integers, qp=qp, ring=False)
        yield Signal(self._qps, peers, flags, words, qp=qp)
        yield Wait(flags, deadline=deadline)
        yield Read(flags, consume=flags is self._counts)

    def _rail_and_node_barriers(self, rank: int, deadline: Deadline | None) -> Program:
        if self._num_nodes > 1:
            if self._job.features.drains_before_reset:
                yield Flush(self._qps)
            cost_us = self._job.constant(RAIL_BARRIER_US) * math.log2(self._num_nodes)
            yield Barrier("the rail barrier", self._rail_ranks(rank), cost_us=cost_us, deadline=deadline)
        yield from self._node_barrier(rank, deadline)

    def _node_barrier(self, rank: int, deadline: Deadline | None) -> Program:
        def timeout_line(rank: int, peer: int) -> str:
            local_rank, local_peer = rank % RANKS_PER_NODE, peer % RANKS_PER_NODE
            return f"DeepEP timeout check failed: rank = {local_rank}, thread = {local_peer}, value = 1024)"

        if self._ranks_per_node > 1:
            first_rank = rank - rank % self._ranks_per_node
            node_ranks = range(first_rank, first_rank + self._ranks_per_node)
            deadline = deadline or Deadline(transport.TIMEOUT_S, timeout_line)
            yield Barrier("the NVLink barrier", node_ranks, peer_atomics=True, deadline=deadline)

    def _rail_ranks(self, rank: int) -> range:
        return range(rank % self._ranks_per_node, self._job.workload.ep, self._ranks_per_node)

    def _ring_timeout_line(self, phase: str, rank: int) -> str:
        if self._num_nodes == 1:
            return f"DeepEP timeout for {phase} senders, rank {rank}, responsible_channel = 0"
        role = "RDMA" if phase == "dispatch" else "NVL"
        return f"DeepEP {phase} {role} sender timeout, channel: 0, RDMA: {rank // self._ranks_per_node}, ..."


def build_protocol(job: V1Job, world: World) -> Protocol:
    return Protocol(NormalPrograms(job, world, transport.nic_transport(job)).calls(), fixes_by_finding(job))
