"""DeepEP V2's Engram fetch, in which each rank reads table entries from their owners (`impls/engram_fetch.cuh`).

In 2.1, only every 768th get on a QP rings the doorbell. `engram_batches` has the rule of 2.5. The kernel then calls
NCCL's `flushAsync`, and a second kernel waits for the gets with no deadline. Every get goes through the NIC, even one
to the rank itself.
"""

from itertools import chain

import numpy as np

from epsim._util.arrays import Bools, Ints, sequence_numbers, stable_argsort, true_indices
from epsim._util.units_and_rounding import ceil_div
from epsim.job.workload.token_copies import ShortInts
from epsim.libraries.deepep_v2 import engram_batches, kernel_config, scale_out
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import nccl_gin
from epsim.libraries.shared.token_areas import TokenArea, packed_tensor
from epsim.protocol import Buffer, Call, Consume, Flush, Get, Launch, Program, Protocol, World

_QP_DEPTH = 1024
GETS_PER_DOORBELL = 768
WARPS_PER_BLOCK = 32

FIXES = {
    "doorbell-not-rung": "Engram relies on NCCL's flushAsync to ring the doorbell, which it does only when it posts a"
    " DUMP. From 2.32, NCCL posts none on this hardware. Apply DeepEP PR 752 (stack.features.ring_last_get=true),"
    " force the DUMP (stack.env.NCCL_GDAKI_FORCE_MCST=1), or use NCCL 2.31."
}


def num_contexts(job: V2Job) -> int:
    """Returns the number of GIN contexts in use. Each has one QP to every peer."""
    return job.options.num_qps or job.options.num_allocated_qps


def num_active_contexts(job: V2Job) -> int:
    """Returns the number of GIN contexts that get any requests. A small fetch uses only the first ones."""
    shape = job.workload
    if job.features.ring_last_batch:
        return min(num_contexts(job), ceil_div(shape.tokens, engram_batches.WARP_SIZE))
    return min(num_contexts(job), ceil_div(shape.tokens * shape.entries_per_token, WARPS_PER_BLOCK))


def qp_depth(job: V2Job) -> int:
    return engram_batches.theoretical_config(job)[1] if job.features.ring_last_batch else _QP_DEPTH


def ranks_per_peer(job: V2Job) -> int:
    """Returns the number of consecutive ranks whose tables are all read through the one on the reader's own rail."""
    if job.features.ring_last_batch:
        return engram_batches.ranks_per_peer(job)
    return kernel_config.domain_size(job) if job.options.allow_hybrid_mode else 1


def peers_by_request(job: V2Job) -> ShortInts:
    """Returns the rank that each get reads from, with shape [ranks, requests]."""
    stride = ranks_per_peer(job)
    rails = np.arange(job.workload.ep, dtype=np.int16)[:, np.newaxis] % stride
    return np.asarray(job.routing.selected.reshape(job.workload.ep, -1) // stride * stride + rails)


class EngramFetchPrograms:
    """The program that each rank runs for an Engram fetch."""

    def __init__(self, job: V2Job, world: World) -> None:
        self._job, self._peers = job, peers_by_request(job)
        self._num_requests = self._peers.shape[1]
        self._num_contexts = num_contexts(job)
        self._qps = world.queue_pairs(
            per_peer=num_active_contexts(job), depth=qp_depth(job), **scale_out.transport(job)
        )
        name, self._readers = "fetched entries", np.arange(job.workload.ep).repeat(self._num_requests)
        self._fetched = packed_tensor(name, self._readers) if world.checks_races else TokenArea(Buffer(name))

    def call(self) -> Call:
        return Call("fetch", self.fetch, self._readers)

    def fetch(self, rank: int) -> Program:
        device_sms = self._job.topology.num_sms
        if self._job.features.ring_last_batch:
            post, fetch_sms, wait_sms = self._post_batches(rank), device_sms, 1
        else:
            num_sms = min(self._num_contexts, device_sms)
            post, fetch_sms, wait_sms = self._post_gets(rank), num_sms, num_sms
        yield Launch("engram_fetch", [post], num_sms=fetch_sms, main=True)
        yield Launch("engram_fetch_wait", [self._wait_for_gets()], num_sms=wait_sms, main=True)

    def _post_gets(self, rank: int) -> Program:
        """Returns ready-made verbs, since a generator would keep all its arrays while the rank waits for free slots."""
        contexts = np.arange(self._num_requests) // WARPS_PER_BLOCK % self._num_contexts
        qp_ids, features = self._qp_ids(rank, contexts), self._job.features
        sequence = sequence_numbers(qp_ids)
        rings_doorbell, first_gets = sequence % GETS_PER_DOORBELL == GETS_PER_DOORBELL - 1, true_indices(sequence == 0)
        if features.ring_last_sequence_number:
            rings_doorbell |= sequence == np.bincount(qp_ids)[qp_ids] - 1
        # A get's sequence number and its slot come from separate atomics, so warps can take slots out of order.
        concurrent_gets = true_indices(sequence) if features.ring_last_get else np.arange(self._num_requests)
        gets = [self._make_get(rank, concurrent_gets, contexts, rings_doorbell[concurrent_gets], WARPS_PER_BLOCK)]
        if features.ring_last_get:
            gets.append(self._make_get(rank, first_gets, contexts, True, posters=1))
        return chain(gets, self._flush_async(rank, first_gets, contexts))

    def _post_batches(self, rank: int) -> Program:
        batches = engram_batches.divide_into_batches(self._job, self._peers_of(rank), self._num_contexts)
        # A warp posts its batches in order. The batches of different warps take their slots in any order.
        for gets in np.split(stable_argsort(batches.batch_numbers), np.bincount(batches.batch_numbers).cumsum()[:-1]):
            yield self._make_get(rank, gets, batches.contexts, batches.rings_doorbell[gets], posters=len(gets))
        first_gets = true_indices(sequence_numbers(self._qp_ids(rank, batches.contexts)) == 0)
        yield from self._flush_async(rank, first_gets, batches.contexts)

    def _peers_of(self, rank: int, requests: Ints | slice = slice(None)) -> Ints:
        return self._peers[rank][requests].astype(np.int64)

    def _qp_ids(self, rank: int, contexts: Ints) -> Ints:
        return self._peers_of(rank) * self._num_contexts + contexts

    def _make_get(self, rank: int, requests: Ints, contexts: Ints, asks_to_ring: Bools | bool, posters: int) -> Get:
        return Get(
            self._qps,
            self._peers_of(rank, requests),
            self._job.workload.hidden_bytes,
            qp=contexts[requests],
            ring=asks_to_ring if nccl_gin.honours_aggregation(self._job) else True,
            posters=posters,
            cargo=self._fetched.payload(rank * self._num_requests + requests),
        )

    def _flush_async(self, rank: int, first_gets: Ints, contexts: Ints) -> Program:
        """Flushes the QP of each of `first_gets`."""
        return nccl_gin.flush_async(self._job, self._qps, self._peers_of(rank, first_gets), contexts[first_gets])

    def _wait_for_gets(self) -> Program:
        yield Flush(self._qps)
        # The caller uses the entries where they landed.
        yield Consume(self._fetched.buffer)


def build_protocol(job: V2Job, world: World) -> Protocol:
    return Protocol([EngramFetchPrograms(job, world).call()], FIXES)
