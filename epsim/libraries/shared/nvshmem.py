"""NVSHMEM as its callers' kernels see it: which NICs it finds, and the IBGDA state that it leaves on the GPU."""

import numpy as np
from packaging.version import Version

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.job.topology.hca_list import select_nics
from epsim.job.topology.path_choice import NicChoice

USCALAR_INVALID = 0xFFFFFFFF
"""`NVSHMEMI_IBGDA_USCALAR_INVALID`, the initial value in the host's copy of the IBGDA state."""
QP_DEPTHS = range(128, 32768 + 1)
"""The queue depths that IBGDA accepts."""
DEFAULT_QP_DEPTH = 1024
"""The `NVSHMEM_QP_DEPTH` that DeepEP V1 sets if the environment has none."""


def usable_nics(job: AnyJob) -> list[int]:
    """Returns the indices of a node's NICs that pass `NVSHMEM_HCA_LIST` and `NVSHMEM_HCA_PREFIX`."""
    topology = job.topology
    if not topology.hosts.gpudirect_rdma:
        return []
    if not topology.network.mlx5_queues:  # The filters belong to the transports for ConnectX.
        return list(range(topology.nics_per_node))
    return select_nics(topology.hosts.nic_names, topology.nics_per_node, job.stack.env).indices


def nic_choice(job: AnyJob, *, pe_is_alone_on_host: bool, named_per_process: bool) -> NicChoice:
    """Returns how each PE chooses its NIC.

    A PE that is its NVSHMEM job's only one on a host does not know what the host's other processes chose, so they all
    break ties in the same way. `named_per_process` means that the caller names a NIC for each process.
    """
    if job.stack.env_flag("NVSHMEM_ENABLE_NIC_PE_MAPPING"):
        return "first" if pe_is_alone_on_host else "by_local_rank"
    return "nearest_first" if pe_is_alone_on_host and not named_per_process else "nearest_least_used"


def cpu_rings_doorbell(job: AnyJob) -> bool:
    return job.stack.env.get("NVSHMEM_IBGDA_NIC_HANDLER", "").lower().startswith("cpu")


def has_ibgda(job: AnyJob) -> bool:
    """Returns whether IBGDA starts, which requires a usable NIC for every rank."""
    return all(job.topology.nics)


def no_nic_reason(job: AnyJob) -> str:
    """Returns a clause for a message that says why NVSHMEM has no NIC."""
    if not job.topology.nics_per_node or usable_nics(job):
        return "there is no RDMA NIC"
    if not job.topology.hosts.gpudirect_rdma:
        return "NVSHMEM finds neither DMA-BUF nor a peer-memory module"
    return "NVSHMEM_HCA_LIST or NVSHMEM_HCA_PREFIX hides every NIC"


def num_rc_per_pe(job: AnyJob, requested: int) -> int:
    """Returns the number of QPs per peer that a kernel reads from the IBGDA state, when IBGDA was requested."""
    if has_ibgda(job):
        return requested
    # Up to 3.5, NVSHMEM copies the host's state to the GPU if IBGDA was requested. From 3.6, it must also have started.
    copies_unused_state = job.stack.nvshmem < Version("3.6")
    return USCALAR_INVALID if copies_unused_state else 0


def qp_depth(job: AnyJob) -> int:
    """Returns `NVSHMEM_QP_DEPTH` as the user set it."""
    return job.stack.env_int("NVSHMEM_QP_DEPTH", default=DEFAULT_QP_DEPTH)


def rounded_qp_depth(job: AnyJob) -> int:
    """Returns the queue depth that NVSHMEM uses, which is rounded up to a power of two."""
    return 1 << (qp_depth(job) - 1).bit_length()


def fills_qp_table_by_qp(job: AnyJob) -> bool:
    """Returns whether NVSHMEM orders its QP table by QP index first, rather than by PE first."""
    return job.stack.nvshmem >= Version("3.5.19")


def peer_of_table_entry(job: AnyJob, entries: Ints, *, num_pes: int, num_qps: int) -> Ints:
    """Returns the PE that each of the QP table's `entries` is connected to."""
    return np.asarray(entries % num_pes if fills_qp_table_by_qp(job) else entries // num_qps)
