"""A cluster of identical nodes under rail-optimised leaves, and the graph that it stands for."""

import math
from typing import Annotated

import networkx as nx
from pydantic import Field

from epsim.formats.scenario import MAX_RANKS, Network, NetworkRouting, PerNode
from epsim.formats.validation import Count, Format, Natural, Positive, StrictModel
from epsim.job.topology import part_catalogue
from epsim.job.topology.part_catalogue import Gpu


class Hosts(StrictModel):
    """What a graph cannot show about its machines. These are the graph's own attributes."""

    gpu: Gpu
    network: Network = "infiniband"
    network_routing: NetworkRouting = "adaptive"
    ecmp_seed: Natural = 0
    imex_channel: bool = False
    data_direct: bool = False
    gpudirect_rdma: bool = True
    """GPU memory can be registered with a NIC, through DMA-BUF or a peer-memory module that is detected."""
    nic_names: tuple[str, ...] = ()
    """Where NIC i is not `mlx5_i`."""
    assumed: tuple[str, ...] = ()
    """What the listings that it was made from did not say, each led by the key that states it."""


class Layout(Hosts):
    """The keys of a preset."""

    format: Format = 1
    title: str = ""
    nodes: Annotated[Count, Field(le=MAX_RANKS)] | None = None
    gpus_per_node: Annotated[PerNode, Field(gt=0)] = 8
    sockets_per_node: Annotated[PerNode, Field(gt=0)] = 2
    peer_access_across_sockets: bool = True
    pcie_switches_per_node: Annotated[PerNode, Field(gt=0)] = 4
    nvswitches: PerNode = 4
    """In each NVLink domain; 0 for none."""
    nodes_per_nvlink_domain: Count = 1
    nic_gbit: Positive = 400.0
    nics_per_node: PerNode = 8
    nodes_per_leaf: Count = 32
    oversubscription: Annotated[Positive, Field(ge=1)] = 1.0

    @property
    def num_gpus(self) -> int:
        """Those of one NVLink domain, where the number of nodes is open."""
        return (self.nodes or self.nodes_per_nvlink_domain) * self.gpus_per_node


def build_graph(layout: Layout, num_nodes: int) -> nx.DiGraph:
    graph = nx.DiGraph(**{key: getattr(layout, key) for key in Hosts.model_fields})
    for node in range(num_nodes):
        _add_node(graph, layout, node)
    if layout.nics_per_node:
        add_network(graph, layout, num_nodes, layout.nic_gbit / 8)
    return graph


def connect(graph: nx.DiGraph, one: str, other: str, gbytes_s: float, latency_us: float) -> None:
    graph.add_edge(one, other, gbytes_s=gbytes_s, latency_us=latency_us)
    graph.add_edge(other, one, gbytes_s=gbytes_s, latency_us=latency_us)


def _add_node(graph: nx.DiGraph, layout: Layout, node: int) -> None:
    links, gpu = part_catalogue.links(), layout.gpu

    def add(kind: str, label: str, count: int, parents: list[str]) -> list[str]:
        names = [f"node{node}/{label}{index}" for index in range(count)]
        graph.add_nodes_from(names, kind=kind, node=node)
        for index, name in enumerate(names if parents else ()):
            connect(graph, name, parents[index * len(parents) // count], gpu.pcie_gbytes_s, links.pcie_latency_us)
        return names

    sockets = add("socket", "socket", layout.sockets_per_node, [])
    for index, socket in enumerate(sockets):
        for other in sockets[:index] if layout.peer_access_across_sockets else ():
            connect(graph, socket, other, links.socket_gbytes_s, links.socket_latency_us)
    switches = add("pcie_switch", "pcie", min(layout.pcie_switches_per_node, layout.gpus_per_node), sockets)
    gpus = add("gpu", "gpu", layout.gpus_per_node, switches)
    add("nic", "nic", layout.nics_per_node, switches)

    owner = f"node{node}" if layout.nodes_per_nvlink_domain == 1 else f"rack{node // layout.nodes_per_nvlink_domain}"
    for index in range(layout.nvswitches if gpu.nvlink_gbytes_s else 0):
        graph.add_node(nvswitch := f"{owner}/nvswitch{index}", kind="nvswitch")
        for name in gpus:
            connect(graph, name, nvswitch, gpu.nvlink_gbytes_s / layout.nvswitches, links.nvlink_latency_us)


def add_network(graph: nx.DiGraph, layout: Layout, num_nodes: int, nic_gbytes_s: float) -> None:
    """NIC i of every node in a pod shares a leaf. Each leaf reaches every spine."""
    hops = part_catalogue.links().networks[layout.network]
    ports = min(num_nodes, layout.nodes_per_leaf)
    spines = [f"spine{index}" for index in range(math.ceil(ports / layout.oversubscription))]
    graph.add_nodes_from(spines, kind="spine")
    uplink_gbytes_s = nic_gbytes_s * ports / layout.oversubscription / len(spines)
    for node in range(num_nodes):
        for rail in range(layout.nics_per_node):
            leaf = f"leaf{node // ports * layout.nics_per_node + rail}"
            if leaf not in graph:
                graph.add_node(leaf, kind="leaf")
                for spine in spines:
                    connect(graph, leaf, spine, uplink_gbytes_s, hops.spine_latency_us)
            connect(graph, f"node{node}/nic{rail}", leaf, nic_gbytes_s, hops.nic_latency_us)
