"""The findings about the transports that NCCL chooses. A slow fallback is a warning, since NCCL still runs."""

from collections.abc import Callable, Iterator

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.job import AnyJob
from epsim.libraries.rule import JobT, Rule, Rules, verbatim
from epsim.libraries.shared import gpu_rules, nccl_transport, nvlink_rules, rdma_core

rules = Rules[AnyJob]("Transports", source="NCCL 2.30.7, src/graph/paths.cc and src/transport/")

rules.add_shared(gpu_rules.check_nccl_ranks_have_own_gpus)
rules.add_shared(nvlink_rules.check_nccl_has_imex_channel)
rules.add_shared(rdma_core.check_provider_version_is_known)


@rules.add(
    "tcp-fallback",
    verbatim,
    "",
    fix="Use RDMA NICs, or keep the EP group within one node. If the rate differs, set cluster.nic_gbit,"
    " or cluster.ethernet_gbit for nodes without a NIC. On a fast port, raise NCCL_SOCKET_NTHREADS.",
    severity="warning",
)
def check_network_has_rdma(job: AnyJob) -> str | None:
    """Ranks that need the network reach it by RDMA, and not by TCP."""
    topology = job.topology
    if not topology.paths.over_tcp:
        return None
    proxy, ports = nccl_transport.make_proxy(job), "each NIC's"
    if not any(kind == "nic" for _, kind in topology.cluster.nodes(data="kind")):
        ports = "one Ethernet port per node, of"
    return (
        f"NCCL falls back to TCP (NET/Socket), because {nccl_transport.why_no_rdma(job)}. The prediction assumes"
        f" {ports} {topology.nic_gbit:g} Gb/s, and that a rank's CPU threads send and receive"
        f" {proxy.threads * (proxy.gbytes_s or 0):g} GB/s in all"
    )


@rules.add(
    "tcp-not-modelled",
    verbatim,
    "",
    fix="Measure the network with nccl-tests before you rely on these times.",
    source="a limit of epsim, not of NCCL. The report is NVIDIA/nccl issue 450",
    severity="info",
)
def check_tcp_congestion_cannot_matter(job: AnyJob) -> str | None:
    """No data is sent by TCP, whose congestion control epsim leaves out."""
    if not job.topology.paths.over_tcp:
        return None
    return (
        "TCP's congestion control and retransmissions are not modelled, and only add time. In one report, large"
        " messages reached a quarter of the rate of smaller ones"
    )


@rules.add(
    "shared-memory-fallback",
    verbatim,
    "",
    fix="Measure the host with nccl-tests, and set cluster.shared_memory_gbytes_s. If P2P works through its CPUs, try"
    " NCCL_P2P_LEVEL=SYS.",
    severity="warning",
)
def check_local_peers_use_p2p(job: AnyJob) -> str | None:
    """The GPUs of a node reach each other by P2P, and not through host memory."""
    links = job.topology.links
    if not len(pairs := np.argwhere(nccl_transport.shared_memory_pairs(job))):
        return None
    rank, peer = pairs[0]
    return (
        f"NCCL does not use P2P between ranks {rank} and {peer}, so their data passes through host memory (SHM). The"
        f" prediction assumes {links.gbytes_s[links.shared_memory[job.topology.node[rank]]]:g} GB/s for all such"
        " traffic in a node, and hosts differ tenfold in this rate"
    )


@rules.add(
    "network-within-node",
    verbatim,
    "",
    fix="Look for 'via NET' in the output of NCCL_DEBUG=INFO. If it shows 'via SHM', which can be several times"
    " slower, predict that with NCCL_NET_DISABLE_INTRA=1 and without NCCL_SHM_DISABLE.",
    severity="info",
)
def check_node_needs_no_network(job: AnyJob) -> str | None:
    """The GPUs of a node reach each other without the network."""
    node, groups = job.topology.node, nccl_transport.local_groups(job)
    if not len(pairs := np.argwhere((node[:, np.newaxis] == node) & (groups[:, np.newaxis] != groups))):
        return None
    reason = "NCCL_SHM_DISABLE is set"
    if not job.stack.env_flag("NCCL_SHM_DISABLE"):
        reason = "it rates their NICs above the link between the CPUs, which are assumed to be Sapphire Rapids or older"
    return f"ranks {pairs[0, 0]} and {pairs[0, 1]} share a node, and NCCL connects them by the network because {reason}"


@rules.add(
    "staged-through-host",
    verbatim,
    "",
    fix="Load nvidia-peermem, or use a driver and a kernel with DMA-BUF. If NCCL_NET_GDR_LEVEL is set, raise it.",
    severity="warning",
)
def check_nics_have_gpudirect(job: AnyJob) -> str | None:
    """NICs that are used for RDMA can reach GPU memory."""
    if not nccl_transport.uses_rdma_without_gpudirect(job):
        return None
    return (
        "without GPUDirect RDMA, NCCL passes network traffic through host memory. The prediction assumes that only"
        " the PCIe links to the CPUs limit it"
    )


def make_reachability_rule(get_hops: Callable[[JobT], tuple[Ints, Ints]]) -> Rule[JobT]:
    """Returns the rule that each hop has a route. `get_hops` gives the sender and the receiver of each."""

    @Rules[JobT]("", source="the cluster's wiring").add(
        "no-route-to-peer",
        verbatim,
        "",
        fix="Connect the rails, or give every node a NIC on one network. NCCL_CROSS_NIC=0, which epsim does not model,"
        " also keeps NCCL's traffic on one rail.",
        inferred=True,
    )
    def check_every_hop_has_a_route(job: JobT) -> str | None:
        """A network joins the NICs of any two ranks that NCCL connects by the network."""
        groups, (senders, receivers) = nccl_transport.local_groups(job), get_hops(job)
        is_cut = (groups[senders] != groups[receivers]) & ~job.topology.on_one_network(senders, receivers)
        if not is_cut.any():
            return None
        return f"rank {senders[is_cut][0]} sends to rank {receivers[is_cut][0]}, and no network joins their NICs"

    return check_every_hop_has_a_route


def why_extrapolated(job: AnyJob) -> Iterator[str]:
    """Yields the reasons why no measurement covers the transports that the job uses."""
    if job.topology.gpu.vendor == "amd":
        yield "RCCL was not measured, and is taken to behave as NCCL does"
    if nccl_transport.crosses_network(job) and not job.topology.paths.over_tcp:
        yield "the times of NCCL's proxy thread are estimates"
    if check_node_needs_no_network.find_problem(job):
        yield "NCCL's use of NICs within a node was not measured"
