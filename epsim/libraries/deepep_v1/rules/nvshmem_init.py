"""The checks that fail while NVSHMEM initialises its transports for DeepEP V1."""

import numpy as np

from epsim.libraries.deepep_v1 import transport
from epsim.libraries.deepep_v1.defaults import EFA_PATCH_NVSHMEM
from epsim.libraries.deepep_v1.kernel_config import RANKS_PER_NODE, kernel_path
from epsim.libraries.deepep_v1.options_and_features import V1Job
from epsim.libraries.rule import Rules, verbatim
from epsim.libraries.shared import connectivity, nvlink_rules, nvshmem, rdma_core

rules = Rules[V1Job](
    "NVSHMEM initialisation",
    source="NVSHMEM v3.4.5-0, transport.cpp and ibgda.cpp",
    applies=lambda job: kernel_path(job) != "intranode" and job.features.built_with_nvshmem,
)


_NO_TRANSPORT_LINE = "building transport map failed"
_EFA_PATCH_SOURCE = "awslabs/awsome-distributed-ai 95b939c, micro-benchmarks/expert-parallelism"


def _needs_rdma(job: V1Job) -> bool:
    return transport.needs_rdma(job) if kernel_path(job) == "low_latency" else job.workload.ep > 1


def _first_unreachable_pair(job: V1Job) -> tuple[int, int] | None:
    """Returns the first pair of ranks that need RDMA and have no network between them, or None."""
    if kernel_path(job) == "internode":
        return connectivity.first_disconnected_rail_pair(job, RANKS_PER_NODE)
    mapped = transport.p2p_group_ids(job) if kernel_path(job) == "low_latency" else np.arange(job.workload.ep)
    peer = connectivity.first_unreachable_rank(job, mapped)
    return None if peer is None else (0, peer)


@rules.add(
    "efa-patch-wrong-base",
    verbatim,
    "",
    fix="Build the patch on DeepEP 567632d (version 1.2.1) and NVSHMEM 3.7.0 or later.",
    source=_EFA_PATCH_SOURCE,
)
def check_efa_patch_has_its_versions(job: V1Job) -> str | None:
    """With `efa_patch`, DeepEP is from before 2.0, and NVSHMEM is 3.7.0 or later."""
    version, nvshmem_version = job.stack.version, job.stack.nvshmem
    if not job.features.efa_patch or (version.major < 2 and nvshmem_version >= EFA_PATCH_NVSHMEM):
        return None
    return f"the patch for EFA does not work with DeepEP {version} on NVSHMEM {nvshmem_version}"


@rules.add(
    "mnnvl-without-imex",
    verbatim,
    "",
    fix=f"{nvlink_rules.IMEX_FIX}, or turn allow_mnnvl off to cross hosts by RDMA.",
    source="CUDA 13.0 cuda.h, cuMemCreate",
    inferred=True,
)
def check_nvshmem_has_imex_channel(job: V1Job) -> str | None:
    """There is an IMEX channel if NVSHMEM is to use NVLink between hosts."""
    uses_mnnvl = job.options.allow_mnnvl and not job.stack.env_flag("NVSHMEM_DISABLE_MNNVL")
    return nvlink_rules.missing_imex_problem(job) if uses_mnnvl else None


rules.add_shared(rdma_core.check_provider_has_same_abi, lambda *_: "non-zero status: ... nvshmem detect topo failed")
rules.add_shared(rdma_core.check_provider_version_is_known)


@rules.add(
    "peermem-not-detected",
    verbatim,
    "neither nv_peer_mem, or nvidia_peermem detected. Skipping transport.",
    fix="Load nvidia_peermem or enable DMA-BUF, with an NVSHMEM that also probes /sys/module/nvidia_peermem.",
    source="DeepEP PR 151; NVSHMEM 2d7d25f, ibgda.cpp",
)
def check_nvshmem_can_register_gpu_memory(job: V1Job) -> str | None:
    """Where RDMA is needed, NVSHMEM finds DMA-BUF or a peer-memory module."""
    drops_nics = job.topology.nics_per_node and not job.topology.hosts.gpudirect_rdma
    return "NVSHMEM cannot register GPU memory, so it drops the NICs" if drops_nics and _needs_rdma(job) else None


def _lacks_transport(job: V1Job) -> bool:
    """Returns whether RDMA is needed, and the transport that this build asks for cannot start on these NICs."""
    if job.features.efa_patch:
        return _needs_rdma(job) and not transport.uses_libfabric(job)
    return _needs_rdma(job) and transport.lacks_ibgda_nics(job)


@rules.add(
    "nic-lacks-ibgda",
    # `peer-needs-rdma` finds this line in a log.
    lambda job, _: _NO_TRANSPORT_LINE,
    "",
    fix="Use uccl-ep, which has the same interface, or stay within one node. On EFA you can also build AWS's patch"
    " (stack.features.efa_patch), with NVSHMEM_REMOTE_TRANSPORT=libfabric.",
    source=f"NVSHMEM v3.4.5-0, ibgda.cpp; {_EFA_PATCH_SOURCE}",
    inferred=True,
)
def check_nics_suit_the_transport(job: V1Job) -> str | None:
    """Where RDMA is needed, the NICs have mlx5 queues that a GPU can post to, or `efa_patch` runs on libfabric."""
    if not _lacks_transport(job):
        return None
    if job.features.efa_patch:
        return "the patch for EFA has no IBGDA, and NVSHMEM_REMOTE_TRANSPORT is not libfabric"
    return "DeepEP V1 reaches other nodes only through IBGDA, which starts only on NVIDIA's ConnectX NICs"


@rules.add(
    "peer-needs-rdma",
    verbatim,
    _NO_TRANSPORT_LINE,
    fix="Give every rank an RDMA NIC on one network, or keep all ranks in one NVLink domain with P2P allowed.",
)
def check_every_peer_is_reachable(job: V1Job) -> str | None:
    """Every peer is mapped by P2P or reachable by RDMA."""
    if _lacks_transport(job) or not (pair := _first_unreachable_pair(job)):
        return None
    reason = "no network joins their NICs" if nvshmem.has_ibgda(job) else nvshmem.no_nic_reason(job)
    return f"rank {pair[0]} can reach rank {pair[1]} only by RDMA, and {reason}"


@rules.add(
    "qp-depth-out-of-range",
    verbatim,
    "init failed for transport: IBGDA",
    fix="Set NVSHMEM_QP_DEPTH between 128 and 32768.",
)
def check_qp_depth_is_in_range(job: V1Job) -> str | None:
    """`NVSHMEM_QP_DEPTH`, rounded up to a power of two, is 128 to 32768 where RDMA is needed."""
    refused = _needs_rdma(job) and not job.features.efa_patch and nvshmem.rounded_qp_depth(job) not in nvshmem.QP_DEPTHS
    return f"IBGDA refuses a queue depth of {nvshmem.qp_depth(job)}" if refused else None


@rules.add(
    "libfabric-retries-exhausted",
    verbatim,
    "Max amount of libfabric retries reached",
    fix="Use at most 64 ranks in low-latency mode, or use normal mode.",
    source=f"{_EFA_PATCH_SOURCE}/ep-backend-comparison/RESULTS.md",
)
def check_proxy_has_under_128_peers(job: V1Job) -> str | None:
    """With `efa_patch`, low-latency mode has fewer than 128 ranks. AWS reports that 64 work and 128 fail."""
    ep = job.workload.ep
    fails = job.features.efa_patch and kernel_path(job) == "low_latency" and ep >= 128 and _needs_rdma(job)
    return f"one proxy thread sends to {ep} ranks, and gives up when libfabric stays busy" if fails else None
