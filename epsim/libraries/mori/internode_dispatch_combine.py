"""Dispatch and combine in MORI-EP's `InterNodeV1` and `InterNodeV1LL` kernels.

In dispatch, the RDMA blocks write a rank's tokens along its rail to each node, and forward what arrives over xGMI. The
other blocks serve the rank's own node meanwhile. Combine reads and sums a token's results within each node, writes the
sums back along the rail, and adds them up in a last kernel. The buffers fit the worst case, so there are no credits.
"""

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.time_model_constants import per_phase
from epsim.libraries.mori import buffer_layout, buffer_sizes, kernel_config, kernel_work
from epsim.libraries.mori.internode_batches import ChunkBatches
from epsim.libraries.mori.options_and_features import MoriJob
from epsim.protocol import (
    Buffer,
    Compute,
    Consume,
    Copy,
    Fence,
    Flags,
    Flush,
    Get,
    Launch,
    Payload,
    Program,
    Put,
    QueuePairs,
    Region,
    Reset,
    Signal,
    SyncRoles,
    Wait,
    World,
)

START_US = per_phase(
    "mori.internode.{}.start_us", "Fixed delay at the start of the main kernel", "us", (20, 20), (1, 60), empirical=True
)


class InterNodeV1Programs:
    """The programs that each rank runs for the internode dispatch and combine."""

    def __init__(self, job: MoriJob, world: World) -> None:
        self._job = job
        self._node_size, self._num_nodes = kernel_config.ranks_per_node(job), kernel_config.num_nodes(job)
        self._rounds = {phase: kernel_work.rdma_block_rounds(job, phase) for phase in ("dispatch", "combine")}
        self._batches = ChunkBatches(job, world, min(rounds.number for rounds in self._rounds.values()))
        self.copies = self._batches.copies
        self._limit = kernel_work.cu_limit(job, kernel_config.main_kernel_cus(job))
        self._dispatch_bytes = buffer_sizes.dispatch_token_bytes(job)
        self._combine_bytes = buffer_sizes.combine_token_bytes(job)

        self._nic_qps = world.queue_pairs(per_peer=job.options.num_qp_per_pe)
        # Each kind of block waits only for its own accesses over xGMI.
        self._forward_qps, self._node_qps = (world.queue_pairs(mapped=job.topology.node) for _ in range(2))
        num_batches = self._batches.number
        self._chunk_flags = world.flags("the chunk flags", writers=lambda rank: np.tile(self._rail(rank), num_batches))
        self._counts = world.flags("the token counts", writers=self._node)
        self._node_barrier = world.flags("the node's barrier", writers=self._node)
        self._rail_barrier = world.flags("the rail's barrier", writers=self._rail)

        self._staged = buffer_layout.own_rows(job, "dispatch staging")
        self._arrived = Buffer("dispatch input", num_slots=num_batches * self._num_nodes)
        self._dispatched = buffer_layout.received_rows(job, world, "dispatch output")
        self._results, self._returned = Buffer("combine input"), Buffer("returned sums")
        self._sums = Buffer("combine staging", num_slots=num_batches * self._num_nodes)
        self._combined = buffer_layout.own_rows(job, "combine output")

    def dispatch(self, rank: int) -> Program:
        job, size_bytes = self._job, self._job.workload.tokens * self._dispatch_bytes
        copy = kernel_work.local_copy(job, job.topology.num_sms, size_bytes, size_bytes, target=self._staged)
        yield self._launch_on_all_cus("copy to staging", copy)
        yield self._launch_main("dispatch", self._send_and_forward(rank), self._store_in_node(rank))
        yield Consume(self._dispatched.received_by(rank, self.copies, combine=False))

    def combine(self, rank: int) -> Program:
        job, num_cus, token_bytes = self._job, self._job.topology.num_sms, self._combine_bytes
        size_bytes = int(self.copies.counts[:, rank].sum()) * token_bytes
        copy = kernel_work.local_copy(job, num_cus, size_bytes, size_bytes, target=self._results)
        yield self._launch_on_all_cus("copy to combine input", copy)
        yield Launch("barrier", [self._signal_node_and_wait(rank, self._node_barrier)], main=True)
        yield self._launch_main("combine", self._sum_and_return(rank), self._sum_in_node(rank))
        read_bytes = int(job.routing.node_counts(self._node_size)[rank].sum()) * token_bytes
        copy = kernel_work.local_copy(
            job, num_cus, read_bytes, job.workload.tokens * token_bytes, source=self._returned, target=self._combined
        )
        yield self._launch_on_all_cus("sum over nodes", copy)

    def _launch_on_all_cus(self, name: str, copy: Copy) -> Launch:
        # MORI's benchmarks time all kernels of a call together, so each counts as a main one.
        return Launch(name, [iter([copy])], num_sms=self._job.topology.num_sms, main=True)

    def _launch_main(self, phase: str, rdma_blocks: Program, xgmi_blocks: Program) -> Launch:
        def after_start(steps: Program) -> Program:
            yield Compute(self._job.constant(START_US[phase]))
            yield from steps

        roles = {"RDMA blocks": after_start(rdma_blocks), "xGMI blocks": after_start(xgmi_blocks)}
        return Launch(phase, roles, num_sms=kernel_config.main_kernel_cus(self._job), main=True)

    def _send_and_forward(self, rank: int) -> Program:
        batches, node, nodes = self._batches, rank // self._node_size, self._other_nodes(rank)
        peers, (last_round_us, other_rounds_us) = self._rail(rank)[nodes], self._warp_us_per_batch("dispatch")
        for batch in range(batches.number):
            size_bytes, writes = batches.tokens[batch, rank, nodes] * self._dispatch_bytes, batches.writes[batch, rank]
            slot = batch * self._num_nodes + node
            source, target = self._staged, self._arrived[slot]
            yield Put(
                self._nic_qps, peers, size_bytes, source=source, target=target, ring=False, messages=writes[nodes]
            )
            # Each write has its own atomic. A node that gets no write learns that from one last atomic.
            yield Signal(self._nic_qps, peers, self._chunk_flags, slot, messages=np.maximum(writes[nodes], 1))
        for batch in range(batches.number if len(nodes) else 0):
            yield Compute(other_rounds_us)
            yield Wait(self._chunk_flags, batch * self._num_nodes + nodes)
            yield Compute(last_round_us)
            ids = batches.forwarded_by(rank, batch)
            source = self._arrived[batch * self._num_nodes + self.copies.source[ids] // self._node_size]
            yield self._store(self._forward_qps, rank, ids, source)
        yield Fence(self._forward_qps)
        yield SyncRoles("the grid barrier")
        yield Flush(self._nic_qps)

    def _store_in_node(self, rank: int) -> Program:
        ids = self._batches.kept_in_node(rank)
        yield from self._in_rounds("dispatch", ids, self._store(self._node_qps, rank, ids))
        yield SyncRoles("the grid barrier")
        yield from self._signal_node_and_wait(rank, self._counts)

    def _sum_and_return(self, rank: int) -> Program:
        batches, node, nodes = self._batches, rank // self._node_size, self._other_nodes(rank)
        if not len(nodes):
            return
        peers, (first_round_us, other_rounds_us) = self._rail(rank)[nodes], self._warp_us_per_batch("combine")
        for batch in range(batches.number):
            ids, sums = batches.forwarded_by(rank, batch), self._sums[batch * self._num_nodes + nodes]
            yield self._read(self._forward_qps, rank, ids)
            yield Fence(self._forward_qps)
            yield Compute(first_round_us)
            yield Copy(0, 0, target=sums)
            tokens = batches.tokens[batch, peers, node]
            payload = Payload(self._returned, ids, np.searchsorted(peers, self.copies.source[ids]))
            writes = np.minimum(tokens, batches.chunks[batch])
            yield Put(self._nic_qps, peers, tokens * self._combine_bytes, source=sums, cargo=payload, messages=writes)
            yield Compute(other_rounds_us)
        yield Reset(self._chunk_flags)
        yield Signal(self._nic_qps, peers, self._rail_barrier, node, messages=self._job.options.num_qp_per_pe)
        yield Wait(self._rail_barrier, nodes, consume=True)

    def _sum_in_node(self, rank: int) -> Program:
        ids = self._batches.kept_in_node(rank)
        payload = Payload(self._returned, ids, self.copies.target[ids] % self._node_size)
        yield from self._in_rounds("combine", ids, self._read(self._node_qps, rank, ids, payload))

    def _in_rounds(self, phase: str, ids: Ints, transfer: Put | Get) -> Program:
        """Runs the xGMI blocks' transfer, which overlaps with all of their rounds but one."""
        rounds = kernel_work.xgmi_block_rounds(self._job, phase, int(self._count_by_peer(ids).sum()))
        yield Compute(rounds.each_us)
        yield transfer
        yield Compute((rounds.number - 1) * rounds.each_us)
        yield Fence(self._node_qps)

    def _warp_us_per_batch(self, phase: str) -> tuple[float, float]:
        """Returns the time of one round of the RDMA blocks, and of a batch's other rounds, which the NIC overlaps."""
        rounds = self._rounds[phase]
        batch_us = rounds.number * rounds.each_us / self._batches.number
        return min(rounds.each_us, batch_us), max(batch_us - rounds.each_us, 0.0)

    def _store(self, qps: QueuePairs, rank: int, ids: Ints, source: Region | None = None) -> Put:
        """Returns the stores of these copies into the ranks of the node."""
        size_bytes = self._count_by_peer(ids) * self._dispatch_bytes
        payload = self._dispatched.payload(ids, self.copies.target[ids] % self._node_size)
        return Put(qps, self._node(rank), size_bytes, source=source, cargo=payload, limit=self._limit)

    def _read(self, qps: QueuePairs, rank: int, ids: Ints, payload: Payload | None = None) -> Get:
        """Returns the reads of these copies' results from the ranks of the node."""
        size_bytes = self._count_by_peer(ids) * self._combine_bytes
        return Get(qps, self._node(rank), size_bytes, source=self._results, cargo=payload, limit=self._limit)

    def _count_by_peer(self, ids: Ints) -> Ints:
        """Returns how many of these copies each rank of the node holds."""
        weights = None if self.copies.tokens_per_id is None else self.copies.tokens_per_id[ids]
        return np.bincount(self.copies.target[ids] % self._node_size, weights, self._node_size).astype(np.int64)

    def _signal_node_and_wait(self, rank: int, flags: Flags) -> Program:
        yield Signal(self._node_qps, self._node(rank), flags, rank % self._node_size)
        yield Wait(flags, consume=True)

    def _node(self, rank: int) -> Ints:
        """Returns the ranks of the rank's node."""
        return rank - rank % self._node_size + np.arange(self._node_size)

    def _rail(self, rank: int) -> Ints:
        """Returns the rank of the same index in each node."""
        return rank % self._node_size + np.arange(self._num_nodes) * self._node_size

    def _other_nodes(self, rank: int) -> Ints:
        return np.delete(np.arange(self._num_nodes), rank // self._node_size)
