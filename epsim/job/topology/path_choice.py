"""The choices that a library makes about how its traffic uses a cluster, and the graph that results from them."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal

import networkx as nx

from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import connect

NicChoice = Literal["nearest_least_used", "nearest_first", "by_local_rank", "first"]
"""How a rank chooses among the usable NICs of its node.

- `nearest_least_used`: the one with the fewest PCIe hops, and among those the one with the fewest ranks so far.
- `nearest_first`: the one with the fewest PCIe hops, and among those the first.
- `by_local_rank`: the one whose index is the local rank, modulo the number of NICs.
- `first`: the first one.
"""

P2pReach = Literal["none", "nvlink", "switch", "socket", "node"]
"""How far apart two GPUs of a node may be to store into each other's memory.

With `none` not even NVLink is used. `switch` allows PCIe below the CPU, `socket` allows it through one CPU, and `node`
allows it between sockets too.
"""


@dataclass(frozen=True, kw_only=True)
class PathChoice:
    """How a library uses the cluster. `Job.using_paths` changes it."""

    usable_nics: tuple[int, ...] | None = None
    """The indices, from 0, of the NICs that each node may use. By default it may use all."""
    nic_choice: NicChoice = "nearest_least_used"
    stripes_over_nics: bool = False
    """Whether a rank spreads its traffic over all of its GPU's NICs. They then count as one, such as `node0/nic0-3`."""
    p2p_reach: P2pReach | None = None
    """If this is set, the GPUs of a node that are farther apart exchange data through shared host memory."""
    over_tcp: bool = False
    """Whether traffic between nodes uses TCP in place of RDMA. A node without a NIC then gets one Ethernet port."""
    avoids_gpudirect: bool = False
    """Whether RDMA traffic passes through host memory even where the NICs could reach GPU memory."""


def graph_in_use(cluster: nx.DiGraph, choice: PathChoice) -> nx.DiGraph:
    """Returns the cluster's graph as a library with these choices sees it. `cluster` is left unchanged."""
    graph, nics = cluster, devices_of_kind(cluster, "nic")
    if choice.p2p_reach == "none":
        graph = graph.copy()
        graph.remove_nodes_from(devices_of_kind(graph, "nvswitch"))
        graph.remove_edges_from(list(graph.subgraph(devices_of_kind(graph, "gpu")).edges))
    if choice.over_tcp and not nics:
        return _with_ethernet(graph)
    if not (choice.over_tcp or part_catalogue.load_link_parameters().networks[graph.graph["network"]].rdma):
        unusable = nics
    elif choice.stripes_over_nics and choice.usable_nics is not None:
        by_node = nics_by_node(graph).values()
        unusable = [nic for names in by_node for index, nic in enumerate(names) if index not in choice.usable_nics]
    else:
        unusable = []
    if unusable:
        graph = graph.copy()
        graph.remove_nodes_from(unusable)
    return _with_striped_nics(graph) if choice.stripes_over_nics else graph


def nics_by_node(graph: nx.DiGraph) -> dict[int, list[str]]:
    """Returns the names of each node's NICs, by the node's number. A node without NICs has no entry."""
    return _devices_by_node(graph, "nic")


def devices_of_kind(graph: nx.DiGraph, kind: str) -> list[str]:
    return [name for name, data in graph.nodes(data=True) if data["kind"] == kind]


def _devices_by_node(graph: nx.DiGraph, kind: str) -> dict[int, list[str]]:
    by_node: dict[int, list[str]] = {}
    for name, data in graph.nodes(data=True):
        if data["kind"] == kind:
            by_node.setdefault(data["node"], []).append(name)
    return by_node


def _with_ethernet(cluster: nx.DiGraph) -> nx.DiGraph:
    """Returns the graph with one Ethernet port per node, all on one switch."""
    graph, links = cluster.copy(), part_catalogue.load_link_parameters()
    sockets = _devices_by_node(graph, "socket")
    graph.add_node("ethernet", kind="leaf")
    for node, gpus in _devices_by_node(cluster, "gpu").items():
        graph.add_node(port := f"node{node}/eth0", kind="nic", node=node)
        for parent in sockets.get(node, gpus):
            connect(graph, port, parent, graph.graph["gpu"].pcie_gbytes_s, links.pcie_latency_us)
        connect(graph, port, "ethernet", graph.graph["ethernet_gbit"] / 8, links.networks["tcp"].nic_latency_us)
    return graph


def _with_striped_nics(graph: nx.DiGraph) -> nx.DiGraph:
    """Returns the graph with each GPU's NICs merged into one, and with the leaves of those NICs merged too."""
    groups, gpus_by_node = nx.utils.UnionFind(), _devices_by_node(graph, "gpu")
    for node, nics in nics_by_node(graph).items():
        for own_nics in _share_out_nics(graph, gpus_by_node.get(node, []), nics):
            groups.union(*own_nics)
            groups.union(*(leaf for nic in own_nics for leaf in graph[nic] if graph.nodes[leaf]["kind"] == "leaf"))
    position = {name: index for index, name in enumerate(graph)}
    merged_names: dict[str, str] = {}
    for members in (sorted(group, key=position.__getitem__) for group in groups.to_sets() if len(group) > 1):
        stem = members[0].rstrip("0123456789")
        merged_names |= dict.fromkeys(members, f"{members[0]}-{members[-1].removeprefix(stem)}")
    return _merge_devices(graph, merged_names) if merged_names else graph


def _share_out_nics(graph: nx.DiGraph, gpus: list[str], nics: list[str]) -> list[list[str]]:
    """Gives each NIC of a node to the nearest GPU that has less than its share, and returns each GPU's NICs."""
    if len(nics) <= len(gpus):
        return []
    inside = graph.subgraph(name for name, node in graph.nodes(data="node") if node == graph.nodes[nics[0]]["node"])
    owned: dict[str, list[str]] = {gpu: [] for gpu in gpus}
    for nic in nics:
        hops = nx.single_source_shortest_path_length(inside, nic)
        if candidates := [gpu for gpu in gpus if gpu in hops and len(owned[gpu]) * len(gpus) < len(nics)]:
            owned[min(candidates, key=hops.__getitem__)].append(nic)
    return list(owned.values())


def _merge_devices(graph: nx.DiGraph, merged_names: dict[str, str]) -> nx.DiGraph:
    """Returns the graph in which devices of one merged name are one device.

    A stripe gives each link an equal share, so parallel links run at the rate of the slowest.
    """
    merged, counts = nx.DiGraph(**graph.graph), Counter(merged_names.values())
    for name, data in graph.nodes(data=True):
        merged.add_node(new_name := merged_names.get(name, name), **data, count=counts.get(new_name, 1))
    parallel_links = defaultdict[tuple[str, str], list[dict[str, float]]](list)
    for source, target, link in graph.edges(data=True):
        parallel_links[merged_names.get(source, source), merged_names.get(target, target)].append(link)
    for (source, target), links in parallel_links.items():
        if source != target:
            gbytes_s = len(links) * min(link["gbytes_s"] for link in links)
            merged.add_edge(source, target, gbytes_s=gbytes_s, latency_us=links[0]["latency_us"])
    return merged
