"""Engram fetch: each rank reads table entries from their owners (`impls/engram_fetch.cuh`).

Gets are posted without ringing, but for every 768th on a QP. The kernel then calls NCCL's `flushAsync`, and
a second kernel waits for the gets with no deadline. Every get goes through the NIC, even to the rank itself.
"""

import numpy as np

from epsim.arrays import Ints, sequence_numbers
from epsim.engine.ledger import Buffer, Cargo
from epsim.engine.verbs import Copy, Flush, Get, Launch, Program
from epsim.engine.world import Call, Protocol, World
from epsim.libraries import gin
from epsim.libraries.deepep_v2 import layout
from epsim.libraries.deepep_v2.settings import V2Job
from epsim.workload.routing import entry_owners

QP_DEPTH = 1024
GETS_PER_RING = 768
WARPS_PER_BLOCK = 32

FIXES = {
    "doorbell-not-rung": "Engram counts on NCCL's flushAsync to ring, which it does only when it posts a DUMP; from"
    " 2.32 it posts none on this hardware. Apply DeepEP PR 752 (features.ring_last_get), set NCCL_GDAKI_FORCE_MCST=1,"
    " or use NCCL 2.31."
}


class Engram:
    def __init__(self, job: V2Job, world: World) -> None:
        self._job, self._owners = job, entry_owners(job.workload)
        self._num_requests = self._owners.shape[1]
        self._num_contexts = job.options.num_qps or job.options.num_allocated_qps
        self._contexts = np.arange(self._num_requests) // WARPS_PER_BLOCK % self._num_contexts
        self._qps = world.queue_pairs(per_peer=int(self._contexts.max()) + 1, depth=QP_DEPTH)
        self._fetched = Buffer("fetched entries")
        self._ranks_per_peer = layout.domain_size(job) if job.options.allow_hybrid_mode else 1

    def call(self) -> Call:
        return Call("fetch", self.fetch, np.arange(self._job.workload.ep).repeat(self._num_requests))

    def fetch(self, rank: int) -> Program:
        num_sms = min(self._num_contexts, self._job.topology.num_sms)
        yield Launch("engram_fetch", [self._issue(rank)], num_sms=num_sms, main=True)
        yield Launch("engram_fetch_wait", [self._wait()], num_sms=num_sms, main=True)

    def _issue(self, rank: int) -> Program:
        peers = self._peers(rank)
        sequence = sequence_numbers(peers * self._num_contexts + self._contexts)
        rings = (sequence % GETS_PER_RING == GETS_PER_RING - 1) | (not gin.honours_aggregation(self._job))
        firsts = np.flatnonzero(sequence == 0)
        order = np.arange(self._num_requests)
        if self._job.features.ring_last_get:
            order, rings[firsts] = np.concatenate([np.flatnonzero(sequence), firsts]), True
        yield Get(
            self._qps,
            peers[order],
            self._job.workload.hidden_bytes,
            qp=self._contexts[order],
            ring=rings[order],
            cargo=Cargo(self._fetched, rank * self._num_requests + order),
        )
        yield from gin.flush_async(self._job, self._qps, peers[firsts], self._contexts[firsts])

    def _wait(self) -> Program:
        yield Flush(self._qps)
        # The caller uses the entries where they landed.
        yield Copy(0, 0, source=self._fetched)

    def _peers(self, rank: int) -> Ints:
        """In hybrid mode a node's table is read through the rank on the reader's own rail."""
        return np.asarray(
            self._owners[rank] // self._ranks_per_peer * self._ranks_per_peer + rank % self._ranks_per_peer
        )


def protocol(job: V2Job, world: World) -> Protocol:
    return Protocol([Engram(job, world).call()], FIXES)
