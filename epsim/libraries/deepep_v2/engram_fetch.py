"""DeepEP V2's Engram fetch, in which each rank reads table entries from their owners (`impls/engram_fetch.cuh`).

Only every 768th get on a QP rings the doorbell. The kernel then calls NCCL's `flushAsync`, and a second kernel waits
for the gets with no deadline. Every get goes through the NIC, even one to the rank itself.
"""

import numpy as np

from epsim._util.arrays import Bools, Ints, sequence_numbers
from epsim.job.workload.token_routing import select_entry_owners
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import nccl_gin
from epsim.protocol import Buffer, Call, Consume, Flush, Get, Launch, Payload, Program, Protocol, World

QP_DEPTH = 1024
GETS_PER_DOORBELL = 768
WARPS_PER_BLOCK = 32

FIXES = {
    "doorbell-not-rung": "Engram relies on NCCL's flushAsync to ring the doorbell, which it does only when it posts a"
    " DUMP. From 2.32, NCCL posts none on this hardware. Apply DeepEP PR 752 (features.ring_last_get), set"
    " NCCL_GDAKI_FORCE_MCST=1, or use NCCL 2.31."
}


def num_contexts(job: V2Job) -> int:
    """Returns the number of GIN contexts in use. Each has one QP to every peer."""
    return job.options.num_qps or job.options.num_allocated_qps


def peers_by_request(job: V2Job) -> Ints:
    """Returns the rank that each get reads from, with shape [ranks, requests].

    In hybrid mode, a node's table is read through the rank on the reader's own rail.
    """
    ranks_per_peer = kernel_config.domain_size(job) if job.options.allow_hybrid_mode else 1
    rails = np.arange(job.workload.ep)[:, np.newaxis] % ranks_per_peer
    return np.asarray(select_entry_owners(job.workload) // ranks_per_peer * ranks_per_peer + rails)


class EngramFetchPrograms:
    """The program that each rank runs for an Engram fetch."""

    def __init__(self, job: V2Job, world: World) -> None:
        self._job, self._peers = job, peers_by_request(job)
        self._num_requests = self._peers.shape[1]
        self._num_contexts = num_contexts(job)
        self._contexts = np.arange(self._num_requests) // WARPS_PER_BLOCK % self._num_contexts
        self._qps = world.queue_pairs(per_peer=int(self._contexts.max()) + 1, depth=QP_DEPTH)
        self._fetched = Buffer("fetched entries")

    def call(self) -> Call:
        return Call("fetch", self.fetch, np.arange(self._job.workload.ep).repeat(self._num_requests))

    def fetch(self, rank: int) -> Program:
        num_sms = min(self._num_contexts, self._job.topology.num_sms)
        yield Launch("engram_fetch", [self._post_gets(rank)], num_sms=num_sms, main=True)
        yield Launch("engram_fetch_wait", [self._wait_for_gets()], num_sms=num_sms, main=True)

    def _post_gets(self, rank: int) -> Program:
        peers = self._peers[rank]
        qp_ids = peers * self._num_contexts + self._contexts
        sequence = sequence_numbers(qp_ids)
        rings_doorbell = (sequence % GETS_PER_DOORBELL == GETS_PER_DOORBELL - 1) | (
            not nccl_gin.honours_aggregation(self._job)
        )
        first_gets, features = np.flatnonzero(sequence == 0), self._job.features
        if features.ring_last_sequence_number:
            rings_doorbell |= sequence_numbers(qp_ids[::-1])[::-1] == 0
        # A get's sequence number and its slot come from separate atomics, so warps can take slots out of order.
        concurrent_gets = np.flatnonzero(sequence > 0) if features.ring_last_get else np.arange(self._num_requests)
        yield self._make_get(rank, concurrent_gets, peers, rings_doorbell[concurrent_gets], posters=WARPS_PER_BLOCK)
        if features.ring_last_get:
            yield self._make_get(rank, first_gets, peers, True, posters=1)
        yield from nccl_gin.flush_async(self._job, self._qps, peers[first_gets], self._contexts[first_gets])

    def _make_get(self, rank: int, requests: Ints, peers: Ints, rings_doorbell: Bools | bool, *, posters: int) -> Get:
        payload, size_bytes = (
            Payload(self._fetched, rank * self._num_requests + requests),
            self._job.workload.hidden_bytes,
        )
        contexts = self._contexts[requests]
        return Get(
            self._qps, peers[requests], size_bytes, qp=contexts, ring=rings_doorbell, posters=posters, cargo=payload
        )

    def _wait_for_gets(self) -> Program:
        yield Flush(self._qps)
        # The caller uses the entries where they landed.
        yield Consume(self._fetched)


def build_protocol(job: V2Job, world: World) -> Protocol:
    return Protocol([EngramFetchPrograms(job, world).call()], FIXES)
