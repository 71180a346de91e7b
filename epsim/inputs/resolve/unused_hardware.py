"""Warns of hardware that a job leaves idle or cannot feed, and of `[cluster]` keys that have no effect on it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from epsim.formats.result import Finding
from epsim.job.job import AnyJob
from epsim.job.topology.hca_list import select_nics
from epsim.libraries.library import AnyLibrary
from epsim.libraries.vendor import broken_rule

_PCIE_TOLERANCE = 1.05
"""A PCIe link counts as too slow only if its NICs are this many times faster."""
_SPINE_KEYS = ("oversubscription", "nodes_per_leaf", "network_routing", "ecmp_seed")
_RDMA_KEYS = ("ordered_delivery", "atomics", "gpu_can_post", "mlx5_queues", "data_direct")
_NIC_RATE_KEYS = ("nic_gbit", "nic_million_messages_s", "ports_per_nic")


def warn_of_unused_hardware(job: AnyJob, library: AnyLibrary) -> Iterator[Finding]:
    """Takes a job whose defaults have been applied, since they say how the library uses the cluster."""
    topology = job.topology
    if topology.gpu.vendor not in library.vendors:
        return
    yield from _warn_of_idle_nodes(job)
    if "NVSHMEM_HCA_LIST" in library.env_variables and topology.network.mlx5_queues:
        yield from _warn_of_unmatched_nic_names(job)
    if topology.num_nodes > 1 and (nics := topology.installed_nics.get(int(topology.node[0]))):
        if topology.peer_domain.any():
            yield from _warn_of_unused_rdma(job)
        if all(topology.nics):
            yield from _warn_of_idle_nics(job, len(nics))
            yield from _warn_of_slow_pcie(job)
    yield from _warn_of_ignored_keys(job)


def _warning(id: str, message: str, fix: str) -> Finding:
    return Finding(id=id, severity="warning", message=message, fix=fix)


def _warn_of_idle_nodes(job: AnyJob) -> Iterator[Finding]:
    """With `cluster.ep_groups`, the graph of a layout holds only the nodes of one group."""
    topology = job.topology
    if not (job.stated.cluster.nodes or topology.oversubscription > 1):
        return
    num_stated = len({node for _, node in topology.cluster.nodes(data="node") if node is not None})
    num_used = topology.num_nodes
    is_explained = any(finding.id == "default-avoided" for finding in job.warnings)
    if num_used < num_stated and not is_explained:
        yield _warning(
            "idle-nodes",
            f"EP{job.workload.ep} uses {num_used} of the {num_stated} nodes. The others are taken to be idle, so the"
            " traffic of other EP groups is not counted",
            f"Set cluster.ep_groups to {max(num_stated // num_used, 2)} to count it, or cluster.nodes to {num_used}.",
        )


def _warn_of_unmatched_nic_names(job: AnyJob) -> Iterator[Finding]:
    topology = job.topology
    num_nics = max(map(len, topology.installed_nics.values()), default=0)
    if doubt := select_nics(topology.hosts.nic_names, num_nics, job.stack.env).doubt:
        fix = "Check the names with `ibv_devices`. To give epsim the real ones, use the file from `epsim probe -o`."
        yield _warning("nic-name-unmatched", doubt, fix)


def _warn_of_unused_rdma(job: AnyJob) -> Iterator[Finding]:
    topology, hosts, library = job.topology, job.topology.hosts, job.stack.library
    if hosts.network == "tcp":
        if not topology.paths.over_tcp:
            message = f"the NICs carry only TCP, and {library} needs RDMA to use them"
            yield _warning("rdma-unused", message, "Use a library that runs over TCP, or a network with RDMA.")
    elif topology.paths.over_tcp:
        message = f"the NICs have RDMA, and {library} sends over TCP, which is far slower"
        yield _warning("rdma-unused", message, "Remove the setting that turns RDMA off, such as NCCL_IB_DISABLE.")
    elif not hosts.gpudirect_rdma:
        effect = "all their traffic is staged in host memory" if all(topology.nics) else f"{library} cannot use them"
        message = f"without GPUDirect RDMA the NICs cannot reach GPU memory, so {effect}"
        yield _warning("rdma-unused", message, "Load nvidia_peermem, or enable DMA-BUF.")


def _nics_of_first_node(job: AnyJob) -> list[str | None]:
    """Returns the NIC of each rank of the first node. It is full whenever the job has a second node."""
    return [job.topology.nics[rank] for rank in np.flatnonzero(job.topology.node == job.topology.node[0])]


def _warn_of_idle_nics(job: AnyJob, num_nics: int) -> Iterator[Finding]:
    topology, nics = job.topology, _nics_of_first_node(job)
    num_used = sum(topology.graph.nodes[nic].get("count", 1) for nic in set(nics))
    # A user who takes GPUs out of a preset does not expect their NICs to be used.
    dropped_gpus = job.stated.cluster.gpus_per_node and not job.stated.cluster.nics_per_node
    if num_used >= num_nics or (dropped_gpus and num_used >= len(nics)):
        return
    if broken_rule(job):
        return  # A library that refuses the job uses no NIC at all.
    if topology.paths.usable_nics is not None and len(topology.paths.usable_nics) == num_used:
        cause, fix = "the environment variables hide the others", "List every NIC that serves the GPUs."
    elif num_used == len(nics):
        cause = f"a rank of {job.stack.library} uses only one"
        fix = "Use one faster NIC per GPU, or a library that stripes its traffic over several."
    else:
        cause, fix = "several ranks choose the same one", "Give each rank a NIC of its own, near its GPU."
    message = f"{num_nics - num_used} of the {num_nics} NICs per node are idle, since {cause}"
    yield _warning("idle-nics", message, fix)


def _warn_of_slow_pcie(job: AnyJob) -> Iterator[Finding]:
    """Compares each PCIe link with what it would carry if the first node's NICs all ran at their full rate."""
    topology, links, nics = job.topology, job.topology.links, _nics_of_first_node(job)
    network, ranks_per_nic = links.wires["network"], Counter(nics)
    if topology.paths.over_tcp or not all(nic in network for nic in nics):
        return
    ranks = np.flatnonzero(topology.node == topology.node[0])
    nic_gbytes_s = {nic: links.gbytes_s[[edge["link"] for edge in network[nic].values()]].sum() for nic in set(nics)}
    shares_gbytes_s = [nic_gbytes_s[nic] / ranks_per_nic[nic] for nic in nics]
    # The route from a rank to itself through its NIC has the PCIe links of both directions.
    routes = topology.routes(ranks, ranks, np.ones(len(ranks), bool))
    needed_gbytes_s = np.bincount(routes.ravel(), np.tile(shares_gbytes_s, len(routes)), len(links.names))
    overload = needed_gbytes_s / links.gbytes_s
    if too_slow := [link for link in np.flatnonzero(overload > _PCIE_TOLERANCE) if links.kinds[link] == "pcie"]:
        worst = max(too_slow, key=overload.__getitem__)
        yield _warning(
            "pcie-limits-nics",
            f"the NICs could move {needed_gbytes_s[worst]:.0f} GB/s over the PCIe link {links.names[worst]}, which"
            f" carries {links.gbytes_s[worst]:.0f} GB/s, so they cannot reach their full rate",
            "Put each NIC under the PCIe switch of its GPU, with GPUDirect RDMA, and on a link as fast as the NIC.",
        )


def _warn_of_ignored_keys(job: AnyJob) -> Iterator[Finding]:
    stated = job.stated.cluster.model_dump(exclude_none=True, exclude={"topology"})
    for keys, reason in _keys_without_effect(job) if stated else ():
        if ignored := [f"cluster.{key}" for key in keys if stated.pop(key, None) is not None]:
            message = f"{' and '.join(ignored)} cannot change this prediction, since {reason}"
            yield _warning("cluster-key-ignored", message, "Remove the setting, or run a job that depends on it.")


def _keys_without_effect(job: AnyJob) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yields groups of `[cluster]` keys that this job does not depend on, each with the reason."""
    topology, stack = job.topology, job.stated.stack
    has_nics = bool(topology.installed_nics)
    # A library's own settings can send a node's traffic through its NICs.
    stays_on_nvlink = topology.num_nodes == 1 and topology.has_full_nvlink and not (stack.options or stack.env)
    if not has_nics:
        yield ("nic_gbit", *_SPINE_KEYS, *_RDMA_KEYS), "the nodes have no NIC"
    if stays_on_nvlink and job.workload.mode != "engram":
        yield (*_NIC_RATE_KEYS, *_SPINE_KEYS), f"all ranks are in one node, and use {topology.gpu.scale_up_name}"
    if topology.hosts.network_routing != "ecmp":
        yield ("ecmp_seed",), f"the routing is {topology.hosts.network_routing}, and not ecmp"
    if not topology.network.rdma:
        yield _RDMA_KEYS, "the traffic uses TCP"
    if has_nics or not topology.paths.over_tcp:
        yield ("ethernet_gbit",), "that port carries TCP only for a node that has no other NIC"
    if topology.has_full_nvlink or not topology.links.shared_memory:
        yield ("shared_memory_gbytes_s",), "no traffic passes through shared memory"
    has_switched_links = topology.gpu.nvlink_gbytes_s and not topology.gpu.mesh_links
    if not has_switched_links and job.stated.cluster.nodes_per_nvlink_domain != 1:
        yield ("nodes_per_nvlink_domain",), f"the {topology.gpu.name} has no switched links to other GPUs"
