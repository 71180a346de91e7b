"""How DeepEP V1 reaches its peers: by NVSHMEM's P2P mappings, or by posting to IBGDA's QPs itself."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.shared import nvshmem
from epsim.protocol import QueuePairs, World

TIMEOUT_S = 100.0
"""2e11 cycles at about 2 GHz."""
_FIXES = {
    "qp-miswired": "From 3.5.19 NVSHMEM fills its QP table in another order than DeepEP reads it. Use NVSHMEM 3.4.5,"
    " or apply DeepEP PR 696 (features.follows_qp_table_layout).",
    "peer-atomic-lost": 'DeepEP\'s normal kernels need NVLink. Use a plain NCCL all-to-all (library = "nccl").',
    "ring-overrun": "Use DeepEP b65b22e or later, which drains its QPs before a reset (features.drains_before_reset).",
    "peer-died": "Restart the group; or in low-latency mode on 2.1.0 set enable_shrink, and read the mask.",
    "send-queue-overrun": "Set NVSHMEM_QP_DEPTH to at least 2 x (max_tokens + 1).",
}


def fixes(job: V1Job) -> dict[str, str]:
    """DeepEP's own advice for what the engine may find in this job."""
    advice = dict(_FIXES)
    if nvshmem.cpu_rings_doorbell(job) and not job.features.publishes_to_cpu_handler:
        advice["doorbell-not-rung"] = (
            "DeepEP advances a counter that NVSHMEM's CPU handler does not read. Let the GPU ring (the driver's"
            " PeerMappingOverride=1 and EnableStreamMemOPs=1), or apply PR 677 (features.publishes_to_cpu_handler)."
        )
    if job.options.return_recv_hook:
        advice["signal-erased"] = "Run each call's receive hook before the next call on the same buffer."
    if not job.features.atomic_signals:
        advice["wrong-tokens"] = "Use DeepEP 2d0cf41 or later (features.atomic_signals), or static routing."
    if job.features.fills_new_tensors:
        advice["wrong-tokens"] = "Set torch.utils.deterministic.fill_uninitialized_memory = False."
    return advice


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


def queue_pairs(job: V1Job, world: World, *, used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
    """The first `used` QPs to each peer. Posting never checks for a free slot, to save latency.

    In normal mode each rail is an NVSHMEM job of its own, in which a node of `ranks_per_pe` ranks is one PE.
    """
    num_qps, wiring = job.options.num_qps_per_rank, None
    if nvshmem.fills_qp_table_by_qp(job) and not job.features.follows_qp_table_layout:
        pes, rail = np.divmod(np.arange(job.workload.ep)[:, np.newaxis], ranks_per_pe)
        entries = pes * num_qps + np.arange(used) % num_qps
        real_pes = nvshmem.peer_of_table_entry(job, entries, num_pes=len(pes) // ranks_per_pe, num_qps=num_qps)
        wiring = real_pes * ranks_per_pe + rail
    depth = nvshmem.rounded_qp_depth(job)
    heard = not nvshmem.cpu_rings_doorbell(job) or job.features.publishes_to_cpu_handler
    return world.queue_pairs(
        per_peer=used, depth=depth, mapped=mapped, checks_credit=False, hears_doorbells=heard, wiring=wiring
    )
