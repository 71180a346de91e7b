"""NVSHMEM as its callers' kernels see it: which NICs it finds, and the IBGDA state that it leaves on the GPU."""

import re

import numpy as np
from packaging.version import Version

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.job.topology.rank_placement import NicChoice

UNSET = 0xFFFFFFFF
"""`NVSHMEMI_IBGDA_USCALAR_INVALID`, which the host's copy of the IBGDA state starts with."""
QP_DEPTHS = range(128, 32768 + 1)


def usable_nics(job: AnyJob) -> list[int]:
    """The NICs of a node that `NVSHMEM_HCA_LIST` and `NVSHMEM_HCA_PREFIX` leave. Unless named, NIC i is `mlx5_i`."""
    if not job.topology.hosts.gpudirect_rdma:
        return []
    listed = job.stack.env.get("NVSHMEM_HCA_LIST") or job.stack.env.get("NVSHMEM_HCA_PE_MAPPING", "")
    names = set(re.findall(r"([^\s,:^]+)[^,]*", listed))
    prefix = job.stack.env.get("NVSHMEM_HCA_PREFIX", "")
    devices = dict(enumerate(job.topology.hosts.nic_names))
    return [
        index
        for index in range(job.topology.nics_per_node)
        if (name := devices.get(index, f"mlx5_{index}")).startswith(prefix)
        and (not names or (name in names) != listed.startswith("^"))
    ]


def nic_choice(job: AnyJob, *, pe_is_alone_on_host: bool, named_per_process: bool) -> NicChoice:
    """A PE that is its job's only one on a host knows of no neighbour, and so chooses just as they all do."""
    if job.stack.switch("NVSHMEM_ENABLE_NIC_PE_MAPPING"):
        return "first" if pe_is_alone_on_host else "by_local_rank"
    return "nearest_first" if pe_is_alone_on_host and not named_per_process else "nearest_least_used"


def cpu_rings_doorbell(job: AnyJob) -> bool:
    return job.stack.env.get("NVSHMEM_IBGDA_NIC_HANDLER", "").lower().startswith("cpu")


def has_ibgda(job: AnyJob) -> bool:
    return all(job.topology.nics)


def no_nic_reason(job: AnyJob) -> str:
    if not job.topology.nics_per_node or usable_nics(job):
        return "there is no RDMA NIC"
    if not job.topology.hosts.gpudirect_rdma:
        return "NVSHMEM finds neither DMA-BUF nor a peer-memory module"
    return "NVSHMEM_HCA_LIST or NVSHMEM_HCA_PREFIX hides every NIC"


def num_rc_per_pe(job: AnyJob, requested: int) -> int:
    """The QPs per peer that a kernel reads, once IBGDA has been requested."""
    if has_ibgda(job):
        return requested
    # Up to 3.5 the host's copy goes to the GPU whenever IBGDA was requested; later only if it was selected.
    copies_unused_state = job.stack.nvshmem < Version("3.6")
    return UNSET if copies_unused_state else 0


def qp_depth(job: AnyJob) -> int:
    """As the user set it. NVSHMEM then rounds it up to a power of two."""
    return job.stack.number("NVSHMEM_QP_DEPTH", default=1024)


def rounded_qp_depth(job: AnyJob) -> int:
    return 1 << (qp_depth(job) - 1).bit_length()


def fills_qp_table_by_qp(job: AnyJob) -> bool:
    return job.stack.nvshmem >= Version("3.5.19")


def peer_of_table_entry(job: AnyJob, entries: Ints, *, num_pes: int, num_qps: int) -> Ints:
    """The PE that each entry of the QP table is connected to."""
    return np.asarray(entries % num_pes if fills_qp_table_by_qp(job) else entries // num_qps)
