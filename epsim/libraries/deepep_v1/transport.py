"""How DeepEP V1 reaches its peers: by NVSHMEM's P2P mappings, or by posting to IBGDA's QPs itself."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.shared import nvshmem
from epsim.protocol import QueuePairs, World

TIMEOUT_S = 100.0
"""DeepEP's timeout, which is 2e11 cycles at about 2 GHz."""


def p2p_group_ids(job: V1Job) -> Ints:
    """Returns a group id per rank. In low-latency mode, ranks with the same id reach each other without a NIC."""
    topology = job.topology
    if not job.options.allow_nvlink_for_low_latency_mode:
        return np.arange(topology.num_ranks)
    if job.options.allow_mnnvl and not job.stack.env_flag("NVSHMEM_DISABLE_MNNVL"):
        return topology.peer_domain
    return topology.peer_domain + topology.num_ranks * topology.node


def needs_rdma(job: V1Job) -> bool:
    """Returns whether low-latency mode reaches any peer through a NIC."""
    return bool(np.ptp(p2p_group_ids(job)))


def signals_can_overtake(job: V1Job) -> bool:
    """Returns whether a signal may arrive before its data. Adaptive routing reorders plain writes, and not atomics."""
    return not job.features.atomic_signals and job.topology.hosts.network_routing == "adaptive"


def queue_pairs(job: V1Job, world: World, *, num_used: int, mapped: Ints, ranks_per_pe: int = 1) -> QueuePairs:
    """Creates the first `num_used` QPs to each peer. To save latency, DeepEP posts without checking for a free slot.

    `mapped` has a group id per rank, and ranks with the same id bypass the NIC. In normal mode, each rail is a separate
    NVSHMEM job, in which a node of `ranks_per_pe` ranks has one PE.
    """
    num_qps, wiring = job.options.num_qps_per_rank, None
    if nvshmem.fills_qp_table_by_qp(job) and not job.features.follows_qp_table_layout:
        # DeepEP indexes the table by PE first, so an entry may be connected to another PE than the one it wants.
        pes, rail = np.divmod(np.arange(job.workload.ep)[:, np.newaxis], ranks_per_pe)
        entries = pes * num_qps + np.arange(num_used) % num_qps
        connected_pes = nvshmem.peer_of_table_entry(job, entries, num_pes=len(pes) // ranks_per_pe, num_qps=num_qps)
        wiring = connected_pes * ranks_per_pe + rail
    depth = nvshmem.rounded_qp_depth(job)
    nic_sees_doorbell = not nvshmem.cpu_rings_doorbell(job) or job.features.publishes_to_cpu_handler
    return world.queue_pairs(
        per_peer=num_used,
        depth=depth,
        mapped=mapped,
        checks_credit=False,
        hears_doorbells=nic_sees_doorbell,
        wiring=wiring,
    )
