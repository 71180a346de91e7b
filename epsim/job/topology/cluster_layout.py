"""Builds the graph of a cluster of identical nodes on a rail-optimised leaf and spine network, as the presets are."""

from itertools import combinations
from typing import Annotated, Self

import networkx as nx
from pydantic import Field, model_validator

from epsim.formats.scenario import MAX_RANKS, CountPerNode, NetworkKind, NetworkRouting
from epsim.formats.validation import (
    FormatVersion,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictModel,
)
from epsim.job.topology import part_catalogue
from epsim.job.topology.part_catalogue import Gpu

STAND_IN_NETWORK = "as the nearest to"
"""The words with which an assumption says that epsim has no model of the real network."""


class ClusterAttributes(StrictModel):
    """The properties of a cluster that its devices and links do not show. They are stored as graph attributes."""

    gpu: Gpu
    """The type of every GPU in the cluster."""
    free_memory_gib: NonNegativeFloat | None = None
    """The GiB per GPU that the weights and the KV cache leave for the library, by default the GPU's whole memory."""
    network: NetworkKind = "infiniband"
    """The type of scale-out network, which is `infiniband` (the default), `roce`, `efa` or `tcp`."""
    ordered_delivery: bool | None = None
    """Whether the requests of one QP take effect in order, by default as is usual for the network."""
    atomics: bool | None = None
    """Whether the NICs have RDMA atomics, by default as is usual for the network."""
    gpu_can_post: bool | None = None
    """Whether a GPU can post requests to its NIC, by default as the `nic` part says or as is usual for the network."""
    mlx5_queues: bool | None = None
    """Whether the NICs take ConnectX's work queues, by default as the `nic` part or else the network says."""
    nic_million_messages_s: PositiveFloat | None = None
    """The message rate of one NIC in millions per second, by default as is usual for the network."""
    ports_per_nic: Annotated[PositiveInt, Field(le=8)] = 1
    """The number of bonded ports that share a NIC's rate, of which one QP uses only one; by default 1."""
    ethernet_gbit: PositiveFloat = 25.0
    """The rate in Gb/s of the Ethernet port that carries TCP where a node has no other NIC, by default 25."""
    shared_memory_gbytes_s: PositiveFloat | None = None
    """The rate in GB/s at which a node's GPUs together exchange data through host memory, by default a typical one."""
    network_routing: NetworkRouting = "adaptive"
    """How traffic is spread over the spines: `adaptive` (the default), `static` or `ecmp`."""
    ecmp_seed: NonNegativeInt = 0
    """The seed of the hash that chooses a spine under `ecmp` routing, by default 0."""
    imex_channel: bool = False
    """Whether the job has an IMEX channel, which fabric handles and multi-node NVLink need; by default not."""
    data_direct: bool = False
    """Whether the NICs have Data Direct, by default as the `nic` part says, or else not."""
    gpudirect_rdma: bool = True
    """Whether GPU memory can be registered with a NIC (by DMA-BUF or a detected peer-memory module); default true."""
    nic_names: tuple[str, ...] = ()
    """The device names of a node's NICs in order; by default NIC i is `mlx5_i`."""
    assumed: tuple[str, ...] = ()
    """What had to be assumed because the tool output that was read does not show it, as lines of `key: assumption`."""

    @model_validator(mode="after")
    def _check_free_memory(self) -> Self:
        # A part's size is the nominal one, and a driver can report slightly more.
        if (self.free_memory_gib or 0) > 1.05 * self.gpu.memory_gib:
            raise ValueError(
                f"free_memory_gib = {self.free_memory_gib:g}: the {self.gpu.name} has only {self.gpu.memory_gib:g} GiB"
            )
        return self

    @property
    def has_stand_in_network(self) -> bool:
        return any(STAND_IN_NETWORK in line for line in self.assumed)

    @property
    def has_assumed_gpu(self) -> bool:
        return any(line.startswith("gpu:") for line in self.assumed)


class ClusterLayout(ClusterAttributes):
    """A cluster of identical nodes that is described by counts of devices, as every preset is."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    title: str = ""
    """A one-line description, which `epsim list` shows for a preset."""
    nodes: Annotated[PositiveInt, Field(le=MAX_RANKS)] | None = None
    """The number of nodes, by default as many as the workload needs."""
    gpus_per_node: Annotated[CountPerNode, Field(gt=0)] = 8
    """The number of GPUs per node, by default 8."""
    sockets_per_node: Annotated[CountPerNode, Field(gt=0)] = 2
    """The number of CPU sockets per node, by default 2."""
    peer_access_across_sockets: bool = True
    """Whether PCIe peer-to-peer traffic can cross from one socket to another, as it can by default."""
    pcie_switches_per_node: Annotated[CountPerNode, Field(gt=0)] = 4
    """The number of PCIe switches per node, over which the GPUs and NICs are spread evenly; by default 4."""
    nvswitches: CountPerNode = 4
    """The number of NVSwitches per NVLink domain, by default 4; with 0 only a GPU with `mesh_links` has any."""
    nodes_per_nvlink_domain: PositiveInt = 1
    """The number of nodes that share one NVLink domain, by default 1."""
    nic_gbit: PositiveFloat = 400.0
    """The rate of one NIC in Gb/s, by default that of the `nic` part, or else 400."""
    nics_per_node: CountPerNode = 8
    """The number of RDMA NICs per node, by default 8."""
    nodes_per_leaf: PositiveInt = 32
    """The number of nodes whose NICs on one rail share a leaf switch, by default 32."""
    oversubscription: Annotated[PositiveFloat, Field(ge=1)] = 1.0
    """A leaf switch's bandwidth to its NICs divided by its bandwidth to the spines, by default 1."""

    @property
    def num_gpus(self) -> int:
        """The number of GPUs in the cluster, or in one NVLink domain if `nodes` is not set."""
        return (self.nodes or self.nodes_per_nvlink_domain) * self.gpus_per_node


def build_layout_graph(layout: ClusterLayout, num_nodes: int) -> nx.DiGraph:
    """Returns the graph of a cluster that has `num_nodes` nodes of this layout."""
    graph = create_empty_graph(layout)
    for node in range(num_nodes):
        _add_cluster_node(graph, layout, node)
    if layout.nics_per_node:
        add_scale_out_network(graph, layout, num_nodes)
    return graph


def create_empty_graph(attributes: ClusterAttributes) -> nx.DiGraph:
    """Returns a graph that has the cluster's attributes and no devices yet."""
    return nx.DiGraph(**{key: getattr(attributes, key) for key in ClusterAttributes.model_fields})


def connect(graph: nx.DiGraph, one: str, other: str, gbytes_s: float, latency_us: float) -> None:
    """Links two devices in both directions, replacing any link that they already have."""
    graph.add_edge(one, other, gbytes_s=gbytes_s, latency_us=latency_us)
    graph.add_edge(other, one, gbytes_s=gbytes_s, latency_us=latency_us)


def _add_cluster_node(graph: nx.DiGraph, layout: ClusterLayout, node: int) -> None:
    """Adds one node's sockets, PCIe switches, GPUs and NICs, and connects its GPUs to their domain's NVSwitches."""
    links, gpu = part_catalogue.load_link_parameters(), layout.gpu

    def add_devices(kind: str, label: str, count: int, parents: list[str]) -> list[str]:
        """Adds `count` devices, spreads them evenly over their PCIe `parents`, and returns their names."""
        names = [f"node{node}/{label}{index}" for index in range(count)]
        graph.add_nodes_from(names, kind=kind, node=node)
        for index, name in enumerate(names if parents else ()):
            connect(graph, name, parents[index * len(parents) // count], gpu.pcie_gbytes_s, links.pcie_latency_us)
        return names

    sockets = add_devices("socket", "socket", layout.sockets_per_node, [])
    for index, socket in enumerate(sockets):
        for other in sockets[:index] if layout.peer_access_across_sockets else ():
            connect(graph, socket, other, links.socket_gbytes_s, links.socket_latency_us)
    switches = add_devices("pcie_switch", "pcie", min(layout.pcie_switches_per_node, layout.gpus_per_node), sockets)
    gpus = add_devices("gpu", "gpu", layout.gpus_per_node, switches)
    add_devices("nic", "nic", layout.nics_per_node, switches)

    domain = nvlink_domain_name(layout, node)
    if gpu.mesh_links:
        connect_mesh(graph, gpus, gpu)
    for index in range(layout.nvswitches if gpu.nvlink_gbytes_s and not gpu.mesh_links else 0):
        graph.add_node(nvswitch := f"{domain}/nvswitch{index}", kind="nvswitch")
        for name in gpus:
            connect(graph, name, nvswitch, gpu.nvlink_gbytes_s / layout.nvswitches, links.nvlink_latency_us)


def connect_mesh(graph: nx.DiGraph, names: list[str], gpu: Gpu) -> None:
    """Links each pair of a node's GPUs directly, so that a pair has only one link's share of the bandwidth."""
    gbytes_s = gpu.nvlink_gbytes_s / max(gpu.mesh_links, len(names) - 1)
    for one, other in combinations(names if gbytes_s else (), 2):
        connect(graph, one, other, gbytes_s, 2 * part_catalogue.load_link_parameters().nvlink_latency_us)


def nvlink_domain_name(layout: ClusterLayout, node: int) -> str:
    """Returns the prefix of the names of a node's NVSwitches: the node, or its rack if NVLink spans nodes."""
    return f"node{node}" if layout.nodes_per_nvlink_domain == 1 else f"rack{node // layout.nodes_per_nvlink_domain}"


def add_scale_out_network(graph: nx.DiGraph, layout: ClusterLayout, num_nodes: int) -> None:
    """Adds the leaves and spines. NIC i of `nodes_per_leaf` nodes shares a leaf, and each leaf reaches every spine.

    A leaf has one uplink per NIC, and oversubscription slows them all alike. If it removed spines instead, static and
    ECMP routing would reshuffle the flows, and a lucky shuffle would make the smaller network the faster one.
    """
    latencies = part_catalogue.load_link_parameters().networks[layout.network]
    nic_gbytes_s = layout.nic_gbit / 8
    nics_per_leaf = min(num_nodes, layout.nodes_per_leaf)
    spines = [f"spine{index}" for index in range(nics_per_leaf)]
    graph.add_nodes_from(spines, kind="spine")
    uplink_gbytes_s = nic_gbytes_s / layout.oversubscription
    for node in range(num_nodes):
        for rail in range(layout.nics_per_node):
            leaf = f"leaf{node // nics_per_leaf * layout.nics_per_node + rail}"
            if leaf not in graph:
                graph.add_node(leaf, kind="leaf")
                for spine in spines:
                    connect(graph, leaf, spine, uplink_gbytes_s, latencies.spine_latency_us)
            connect(graph, f"node{node}/nic{rail}", leaf, nic_gbytes_s, latencies.nic_latency_us)
