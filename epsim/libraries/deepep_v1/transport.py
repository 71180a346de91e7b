"""How DeepEP V1 reaches its peers: by NVSHMEM's P2P mappings, or by posting to IBGDA's QPs itself."""

import numpy as np

from epsim.arrays import Ints
from epsim.engine.queues import QueuePairs
from epsim.engine.world import World
from epsim.libraries import nvshmem
from epsim.libraries.deepep_v1.settings import V1Job

TIMEOUT_S = 100.0
"""2e11 cycles at about 2 GHz."""
FIXES = {
    "qp-miswired": "From 3.5.19 NVSHMEM fills its QP table in another order than DeepEP reads it. Use NVSHMEM 3.4.5,"
    " or apply DeepEP PR 696 (features.follows_qp_table_layout).",
    "send-queue-overrun": "Set NVSHMEM_QP_DEPTH to at least 2 x (max_tokens + 1).",
}


def mapped_peers(job: V1Job) -> Ints:
    """Equal for the ranks that low-latency mode reaches without a NIC."""
    topology = job.topology
    if not job.options.allow_nvlink_for_low_latency_mode:
        return np.arange(topology.num_ranks)
    if job.options.allow_mnnvl and not job.stack.switch("NVSHMEM_DISABLE_MNNVL"):
        return topology.peer_domain
    return topology.peer_domain + topology.num_ranks * topology.node


def needs_rdma(job: V1Job) -> bool:
    return bool(np.ptp(mapped_peers(job)))


def low_latency_queue_pairs(job: V1Job, world: World) -> QueuePairs:
    """A QP for each of a peer's experts. Posting never checks for a free slot, to save latency."""
    num_ranks, num_qps, used = job.workload.ep, job.options.num_qps_per_rank, job.workload.local_experts
    wiring = None
    if nvshmem.fills_qp_table_by_qp(job) and not job.features.follows_qp_table_layout:
        entries = np.arange(num_ranks)[:, np.newaxis] * num_qps + np.arange(used)
        wiring = nvshmem.peer_of_table_entry(job, entries, num_pes=num_ranks, num_qps=num_qps)
    return world.queue_pairs(
        per_peer=used,
        depth=nvshmem.rounded_qp_depth(job),
        mapped=mapped_peers(job),
        checks_credit=False,
        wiring=wiring,
    )
