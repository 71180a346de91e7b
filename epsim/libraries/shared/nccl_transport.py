"""How NCCL connects two ranks: by P2P, through shared host memory, or over the network by RDMA or TCP.

This follows NCCL 2.30.7, `src/graph/paths.cc` and `src/transport/`. RCCL, AMD's port, is taken to choose alike.
"""

from typing import Any, TypeVar

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim._util.errors import InputError
from epsim.formats.validation import StrictModel
from epsim.job.job import AnyJob, Job
from epsim.job.time_model_constants import Constant
from epsim.job.topology import part_catalogue
from epsim.job.topology.path_choice import P2pReach
from epsim.job.topology.rank_placement import Topology
from epsim.libraries.shared import connectivity, rdma_core
from epsim.protocol import Proxy, QueuePairs, World

VERSIONS = ("2.26.2", "2.26.5", "2.27.3", "2.29.2", "2.30.7")
ENV_VARIABLES = (
    *("NCCL_P2P_DISABLE", "NCCL_P2P_LEVEL", "NCCL_SHM_DISABLE", "NCCL_MNNVL_ENABLE", "NCCL_NET_DISABLE_INTRA"),
    *("NCCL_IB_DISABLE", "NCCL_NET", "NCCL_SOCKET_NTHREADS", "NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"),
    *("NCCL_NET_GDR_LEVEL", "NCCL_MULTI_RANK_GPU_ENABLE"),
)

PROXY_COMMAND_US = Constant("nccl.proxy.command_us", "Time for the proxy thread to post one message", "us", 1, (0.2, 5))
PROXY_LATENCY_US = Constant("nccl.proxy.latency_us", "Time that the proxies add to an RDMA message", "us", 3, (1, 15))
SOCKET_COMMAND_US = Constant("nccl.socket.command_us", "Time of the system calls for one message", "us", 5, (1, 20))
SOCKET_LATENCY_US = Constant("nccl.socket.latency_us", "Time that TCP adds to a message", "us", 30, (10, 100))
SOCKET_GBYTES_S = Constant("nccl.socket.gbytes_s", "Rate at which one thread sends by TCP", "GB/s", 2.5, (1, 6))

_REACH_BY_LEVEL: dict[str, P2pReach] = {
    **dict.fromkeys(("LOC", "0"), "none"),
    **dict.fromkeys(("NVL", "NVB", "C2C"), "nvlink"),
    **dict.fromkeys(("PIX", "PXB", "P2C", "PXN", "1", "2"), "switch"),
    **dict.fromkeys(("PHB", "3"), "socket"),
    **dict.fromkeys(("SYS", "4", "5"), "node"),
}
_MAX_USEFUL_SOCKET_THREADS = 4
"""NCCL allows 16. No report shows what more than a few gain, so the model stops here."""
_PROXY_SLOTS = 8 * 32
"""Each channel has eight messages in flight."""
_PLANNED_PCIE_SHARE = 0.76
"""NCCL's planner counts 24 GB/s for PCIe gen4 x16."""


class TransportFeatures(StrictModel):
    """What NCCL finds on the host, and the upstream fixes that it has."""

    sees_pcie_switches: bool = True
    """Whether NCCL sees the host's PCIe switches. A virtual machine may hide them, which rules out P2P over PCIe."""
    p2p_between_two_gpus: bool = True
    """Whether two GPUs that are alone in a host use P2P through the CPU, as NCCL allows only on an AMD x86 CPU."""
    has_host_staging_fix: bool | None = None
    """Whether a hang on GB200 and GB300 with ConnectX-8 and no GPUDirect RDMA is fixed. Default: from 2.29.2 on."""
    has_work_fifo_fix: bool | None = None
    """Whether a hang of all-to-alls on over 80 ranks with multi-node NVLink is fixed. Default: from 2.26.5 on."""
    has_proxy_ordering_fix: bool | None = None
    """Whether a hang at large scale between the main thread and the proxy thread is fixed. Default: from 2.28.9 on."""
    has_arm_proxy_fix: bool | None = None
    """Whether a hang of the proxy thread on ARM CPUs, which came with that fix, is fixed. Default: from 2.29.3 on."""


_JobT = TypeVar("_JobT", bound=Job[Any, Any])

BENCHMARK_FEATURES = {"sees_pcie_switches": False}
"""A table does not record a host's PCIe tree, so its nccl-tests rows assume GPUs that are attached to the CPUs."""


def choose_transports(job: _JobT) -> _JobT:
    """Returns the job with the paths that NCCL would use."""
    job = job.using_paths(p2p_reach=_p2p_reach(job), stripes_over_nics=True)
    if _has_nic_beyond_gdr_level(job):
        job = job.using_paths(avoids_gpudirect=True)
    return job.using_paths(over_tcp=True) if why_no_rdma(job) and crosses_network(job) else job


def why_no_rdma(job: AnyJob) -> str | None:
    """Returns why NCCL's network transport is TCP, or None if it is RDMA."""
    cluster = job.topology.using(over_tcp=False)
    if not all(cluster.nics):
        return "not every rank has an RDMA NIC"
    if job.stack.env.get("NCCL_NET", "").lower() == "socket":
        return "NCCL_NET is Socket"
    # An unordered network needs a plugin, and this variable turns off only NCCL's own verbs transport.
    if job.stack.env_flag("NCCL_IB_DISABLE") and cluster.network.ordered_delivery:
        return "NCCL_IB_DISABLE is set"
    return rdma_core.mismatch(job)


def local_groups(job: AnyJob) -> Ints:
    """Returns a label for each rank. Ranks with the same label use P2P or shared memory, and others the network."""
    topology = job.topology
    groups = connectivity.nccl_visible_groups(job, topology.peer_domain)
    if topology.has_full_nvlink:
        return groups
    if job.stack.env_flag("NCCL_SHM_DISABLE"):
        groups = _split_beyond_p2p(topology, groups)
    return _split_beyond_p2p(topology.using(p2p_reach="socket"), groups) if _nics_beat_socket_link(job) else groups


def crosses_network(job: AnyJob) -> bool:
    return bool(np.ptp(local_groups(job)))


def uses_rdma_without_gpudirect(job: AnyJob) -> bool:
    topology = job.topology
    return topology.stages_through_host and not topology.paths.over_tcp and crosses_network(job)


def shared_memory_pairs(job: AnyJob) -> Bools:
    """Returns, as sources x targets, which ranks exchange data through host memory."""
    groups = local_groups(job)
    pairs = np.asarray(groups[:, np.newaxis] == groups)
    pairs[pairs.copy()] = job.topology.via_shared_memory(*pairs.nonzero())
    return pairs


def make_proxy(job: AnyJob) -> Proxy:
    """Returns the CPU threads that move a rank's messages between its GPU and the network."""
    if not job.topology.paths.over_tcp:
        return Proxy(
            threads=1,
            fifo_depth=_PROXY_SLOTS,
            command_us=job.constant(PROXY_COMMAND_US),
            latency_us=job.constant(PROXY_LATENCY_US),
        )
    return Proxy(
        # Without helper threads, the proxy thread itself sends and receives.
        threads=min(max(job.stack.env_int("NCCL_SOCKET_NTHREADS", default=0), 1), _MAX_USEFUL_SOCKET_THREADS),
        fifo_depth=_PROXY_SLOTS,
        command_us=job.constant(SOCKET_COMMAND_US),
        arrival_us=job.constant(SOCKET_COMMAND_US),
        latency_us=job.constant(SOCKET_LATENCY_US),
        gbytes_s=job.constant(SOCKET_GBYTES_S),
    )


def connect(job: AnyJob, world: World) -> QueuePairs:
    """Returns the connections between all ranks. The receiver's proxy announces only data that has arrived."""
    proxy = make_proxy(job) if crosses_network(job) else None
    # NCCL opens a connection per channel, so it uses every port of a bond.
    num_qps = job.topology.hosts.ports_per_nic
    return world.queue_pairs(per_peer=num_qps, mapped=local_groups(job), proxy=proxy, ordering="receiver")


def _p2p_reach(job: AnyJob) -> P2pReach:
    topology = job.topology
    if job.stack.env_flag("NCCL_P2P_DISABLE"):
        return "none"
    has_two_gpus = np.bincount(topology.node).max() <= 2 * topology.ranks_per_gpu
    usual: P2pReach = "node" if has_two_gpus and job.features.p2p_between_two_gpus else "switch"
    reach = _stated_reach(job, "NCCL_P2P_LEVEL") or usual
    return "nvlink" if reach == "switch" and not job.features.sees_pcie_switches else reach


def _stated_reach(job: AnyJob, variable: str) -> P2pReach | None:
    """Reads a variable that names a level, such as PXB. Raises `InputError` if it names none."""
    if (level := job.stack.env.get(variable)) and level not in _REACH_BY_LEVEL:
        raise InputError(f"stack.env.{variable} = {level!r}: expected one of {', '.join(_REACH_BY_LEVEL)}")
    return _REACH_BY_LEVEL[level] if level else None


def _has_nic_beyond_gdr_level(job: AnyJob) -> bool:
    """Returns whether `NCCL_NET_GDR_LEVEL` is set, and some rank's NIC is farther from its GPU than that."""
    if not (reach := _stated_reach(job, "NCCL_NET_GDR_LEVEL")) or not all(job.topology.nics):
        return False
    # A Grace CPU's link to its GPU counts as P2C, which is just above PXB.
    is_c2c = has_grace_cpu(job) and job.stack.env["NCCL_NET_GDR_LEVEL"] in ("P2C", "PXN")
    num_sockets = max(_most_sockets_to_nic(job.topology), 0 if job.features.sees_pcie_switches else 1)
    return num_sockets > {"switch": int(is_c2c), "socket": 1, "node": num_sockets}.get(reach, -1)


def _most_sockets_to_nic(topology: Topology) -> int:
    """Returns the largest number of CPU sockets between a rank's GPU and its NIC."""
    pcie, kinds = topology.links.wires["pcie"], topology.graph.nodes(data="kind")
    paths = (nx.shortest_path(pcie, gpu, nic) for gpu, nic in zip(topology.gpus, topology.nics, strict=True))
    return max(sum(kinds[device] == "socket" for device in path) for path in paths)


def has_grace_cpu(job: AnyJob) -> bool:
    return any(model in job.topology.gpu.name for model in ("GH200", "GB200", "GB300"))


def _split_beyond_p2p(topology: Topology, groups: Ints) -> Ints:
    """Splits each group into the sets of ranks that P2P connects."""
    sources, targets = np.nonzero(groups[:, np.newaxis] == groups)
    is_near, parts = ~topology.via_shared_memory(sources, targets), nx.utils.UnionFind()
    for source, target in zip(sources[is_near].tolist(), targets[is_near].tolist(), strict=True):
        parts.union(source, target)
    return np.unique([parts[rank] for rank in range(len(groups))], return_inverse=True)[1]


def _nics_beat_socket_link(job: AnyJob) -> bool:
    """Returns whether NCCL prefers the network to the link between a host's sockets, as in `ncclTopoCheckNet`.

    It does if each GPU has a NIC below the same CPU port, and that NIC is faster than the link.
    """
    topology = job.topology
    if job.stack.env_flag("NCCL_NET_DISABLE_INTRA") or not job.features.sees_pcie_switches:
        return False
    if why_no_rdma(job) or topology.stages_through_host:
        return False
    nic_gbytes_s = min(topology.nic_gbit / 8, _PLANNED_PCIE_SHARE * topology.gpu.pcie_gbytes_s)
    return nic_gbytes_s > part_catalogue.load_link_parameters().socket_gbytes_s and not _most_sockets_to_nic(topology)
