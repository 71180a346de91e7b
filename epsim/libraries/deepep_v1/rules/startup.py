"""What stops NVSHMEM from starting, or DeepEP from using it."""

import numpy as np
from packaging.version import Version

from epsim.libraries import nvshmem
from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.settings import V1Job
from epsim.libraries.rules import Rules, verbatim

rules = Rules[V1Job](source="NVSHMEM v3.4.5-0, transport.cpp and ibgda.cpp")


def no_nic_reason(job: V1Job) -> str:
    if job.topology.nics_per_node and not nvshmem.usable_nics(job):
        return "NVSHMEM_HCA_LIST or NVSHMEM_HCA_PREFIX hides every NIC"
    return "there is no RDMA NIC"


@rules.add(
    "nvshmem-header-moved",
    verbatim,
    "",
    fix="Build DeepEP against NVSHMEM 3.8 or earlier, or patch the include path. A newer host library still loads.",
    source="wheel nvidia-nvshmem-cu13 3.9.1",
    severity="warning",
    inferred=True,
)
def _(job: V1Job) -> str | None:
    """NVSHMEM is older than 3.9.1, if DeepEP is to be compiled against it."""
    moved = job.stack.nvshmem >= Version("3.9.1")
    return "DeepEP V1 includes nvshmem_common_ibgda.h from where it was before NVSHMEM 3.9.1" if moved else None


@rules.add(
    "peer-needs-rdma",
    verbatim,
    "building transport map failed",
    fix="Give every rank an RDMA NIC on one network, or keep all ranks in one NVLink domain with P2P allowed.",
)
def _(job: V1Job) -> str | None:
    """Every peer is mapped by P2P or reachable by RDMA."""
    mapped, ranks = transport.mapped_peers(job), np.arange(job.workload.ep)
    cut = np.flatnonzero((mapped != mapped[0]) & ~job.topology.on_one_network(0, ranks))
    if not len(cut):
        return None
    reason = "no network joins their NICs" if nvshmem.has_ibgda(job) else no_nic_reason(job)
    return f"rank 0 can reach rank {cut[0]} only by RDMA, and {reason}"


@rules.add(
    "qp-depth-out-of-range",
    verbatim,
    "init failed for transport: IBGDA",
    fix="Set NVSHMEM_QP_DEPTH between 128 and 32768.",
)
def _(job: V1Job) -> str | None:
    """`NVSHMEM_QP_DEPTH`, rounded up to a power of two, is 128 to 32768 where RDMA is needed."""
    refused = transport.needs_rdma(job) and nvshmem.rounded_qp_depth(job) not in nvshmem.QP_DEPTHS
    return f"IBGDA refuses a queue depth of {nvshmem.qp_depth(job)}" if refused else None
