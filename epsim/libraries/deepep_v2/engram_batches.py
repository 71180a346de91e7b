"""How DeepEP 2.5 divides an Engram fetch among its warps (`impls/engram/engram_fetch.cuh` and `buffers/engram.hpp`).

Each warp serves one peer on one GIN context. It gathers that peer's gets from its share of the tokens, and posts them
in batches of 32. It rings the doorbell often enough to keep the QP from filling, and always with its last batch.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from epsim._util.arrays import Bools, Ints, sequence_numbers
from epsim._util.units_and_rounding import ceil_div
from epsim.libraries.deepep_v2 import kernel_config
from epsim.libraries.deepep_v2.options_and_features import V2Job
from epsim.libraries.shared import connectivity

WARP_SIZE = 32
"""A warp takes this many consecutive tokens at a time, and posts this many gets at once."""
_QP_DEPTHS = (1024, 2048, 4096, 8192, 16384, 32768)
_RESERVED_SLOTS = 256
_QPS_PER_NIC = 45e6 * 10e-6 / 16
"""DeepEP assumes 45 million reads per second, a round trip of 10 us, and 16 outstanding reads per QP."""


@dataclass(frozen=True)
class EngramBatches:
    """How one rank posts its gets. Each array has one element per get."""

    contexts: Ints
    batch_numbers: Ints
    """The number of batches that the get's warp posts before the one that holds it."""
    rings_doorbell: Bools


def ranks_per_peer(job: V2Job) -> int:
    """Returns NCCL's `ginMinStride`. It is inferred to be 1 unless the network joins only the ranks of a rail."""
    return kernel_config.domain_size(job) if connectivity.first_disconnected_rail_pair(job, 1) else 1


def num_peers(job: V2Job) -> int:
    return ceil_div(job.workload.ep, ranks_per_peer(job))


def posting_warps_per_sm(job: V2Job) -> int:
    """Returns the warps of a block that post. With FP8, four others gather the scales."""
    return 28 if job.workload.scale_bytes else 32


def theoretical_config(job: V2Job) -> tuple[int, int]:
    """Returns the number of GIN contexts and the QP depth that `get_theoretical_config` suggests for one layer."""
    num_gets, peers = job.workload.max_tokens * job.workload.entries_per_token, num_peers(job)
    num_qps = ceil(_QPS_PER_NIC / peers)
    for depth in _QP_DEPTHS:
        if depth * num_qps * peers >= num_gets:
            return num_qps, depth
    return int(ceil_div(num_gets, _QP_DEPTHS[-1] * peers) * 1.05), _QP_DEPTHS[-1]


def flush_depth(job: V2Job) -> int:
    """Returns the most gets that the warps of one QP may together leave without a doorbell."""
    return theoretical_config(job)[1] - _RESERVED_SLOTS


def divide_into_batches(job: V2Job, peers: Ints, num_contexts: int) -> EngramBatches:
    """Takes the rank that each of one rank's gets reads from."""
    shape, peer_count, peer_indices = job.workload, num_peers(job), peers // ranks_per_peer(job)
    num_warps, num_tiles = job.topology.num_sms * posting_warps_per_sm(job), ceil_div(shape.tokens, WARP_SIZE)
    warps_of_peer = (num_warps - peer_indices + peer_count - 1) // peer_count
    tiles = np.arange(len(peers)) // (WARP_SIZE * shape.entries_per_token)
    warp_within_peer = tiles % warps_of_peer
    warps, contexts = warp_within_peer * peer_count + peer_indices, warp_within_peer % num_contexts

    active_warps_of_qp = (np.minimum(warps_of_peer, num_tiles) - contexts + num_contexts - 1) // num_contexts
    gets_per_doorbell = np.maximum(flush_depth(job) // active_warps_of_qp, 1)
    batch_numbers = sequence_numbers(warps) // WARP_SIZE
    is_last_batch = batch_numbers == (np.bincount(warps)[warps] - 1) // WARP_SIZE
    reaches_limit = batch_numbers * WARP_SIZE % gets_per_doorbell + WARP_SIZE >= gets_per_doorbell
    return EngramBatches(contexts, batch_numbers, is_last_batch | reaches_limit)
