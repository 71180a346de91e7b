"""Builds the graph of a cluster whose nodes all repeat one real host, as a file's `[host]` table describes it."""

from itertools import combinations, pairwise
from typing import Annotated, Self

import networkx as nx
from pydantic import Field, model_validator

from epsim.formats.validation import NonNegativeInt, PositiveFloat, PositiveInt, StrictModel
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import (
    ClusterLayout,
    add_scale_out_network,
    connect,
    connect_mesh,
    create_empty_graph,
    nvlink_domain_name,
)

PciePath = Annotated[str, Field(pattern=r"^socket\d+(/pcie[\d.]+)*$")]
"""Where a device is attached: a CPU socket, followed by each PCIe switch below it, such as `socket0/pcie1`."""


class HostNic(StrictModel):
    """One of a host's NICs."""

    place: PciePath
    """The socket and the PCIe switches that the NIC is under, such as `socket0/pcie1`."""
    gbit: PositiveFloat | None = None
    """The NIC's rate in Gb/s if it is lower than `nic_gbit`, which is the default."""


class HostWiring(StrictModel):
    """Where one host's GPUs and NICs are on its PCIe tree, and which GPUs NVLink connects."""

    gpus: tuple[PciePath, ...]
    """For each GPU, the socket and the PCIe switches that it is under, such as `socket0/pcie1`."""
    nics: tuple[HostNic, ...] = ()
    """The NICs, of which NIC i is on rail i; by default there are none."""
    nvlink_islands: tuple[tuple[NonNegativeInt, ...], ...] | None = None
    """The groups of GPU indices that NVLink connects; by default all GPUs form one group, if they have NVLink."""
    nvlinks: PositiveInt | None = None
    """The number of NVLinks that `nvidia-smi topo -m` shows, such as 12 for NV12; by default all that a GPU has."""
    pcie_gbytes_s: PositiveFloat | None = None
    """The host's PCIe bandwidth in GB/s per direction if it is lower than the GPU's, which is the default."""

    @model_validator(mode="after")
    def _check_nvlink_islands(self) -> Self:
        if not self.gpus:
            raise ValueError("gpus is empty; it needs the place of each GPU")
        members = [gpu for island in self.nvlink_islands or () for gpu in island]
        if len(set(members)) < len(members) or max(members, default=0) >= len(self.gpus):
            raise ValueError(f"nvlink_islands may name only the GPUs 0 to {len(self.gpus) - 1}, and each at most once")
        return self


class HostClusterLayout(ClusterLayout):
    """A cluster of identical nodes, whose devices are listed one by one for a single host."""

    host: HostWiring
    """The GPUs and NICs of one host, which every node repeats."""

    @model_validator(mode="after")
    def _check_host_has_the_devices(self) -> Self:
        for key, devices in (("gpus_per_node", self.host.gpus), ("nics_per_node", self.host.nics)):
            if getattr(self, key) > len(devices):
                raise ValueError(f"{key} = {getattr(self, key)}: this host has only {len(devices)}")
        if not self.gpu.nvlink_gbytes_s and any(len(island) > 1 for island in self.host.nvlink_islands or ()):
            raise ValueError(f"this host has NVLink, and the {self.gpu.name} has none")
        return self

    @property
    def nics(self) -> list[HostNic]:
        """The NICs in use. If `nics_per_node` is lower than the host's count, they are picked at even intervals."""
        return [self.host.nics[i * len(self.host.nics) // self.nics_per_node] for i in range(self.nics_per_node)]


def build_host_cluster_graph(layout: HostClusterLayout, num_nodes: int) -> nx.DiGraph:
    """Returns the graph of a cluster that has `num_nodes` copies of the host."""
    graph = create_empty_graph(layout)
    for node in range(num_nodes):
        _add_pcie_tree(graph, layout, node)
        _add_nvlink(graph, layout, node)
    if layout.nics_per_node:
        add_scale_out_network(graph, layout, num_nodes)
    for index, nic in enumerate(layout.nics):
        if nic.gbit:
            for node in range(num_nodes):
                _set_nic_bandwidth(graph, f"node{node}/nic{index}", min(nic.gbit, layout.nic_gbit) / 8)
    return graph


def _set_nic_bandwidth(graph: nx.DiGraph, nic: str, gbytes_s: float) -> None:
    leaf = next(device for device in graph[nic] if graph.nodes[device]["kind"] == "leaf")
    connect(graph, nic, leaf, gbytes_s, graph[nic][leaf]["latency_us"])


def _add_pcie_tree(graph: nx.DiGraph, layout: HostClusterLayout, node: int) -> None:
    links, host = part_catalogue.load_link_parameters(), layout.host
    gbytes_s = min(layout.gpu.pcie_gbytes_s, host.pcie_gbytes_s or layout.gpu.pcie_gbytes_s)
    sockets: dict[str, None] = {}  # A set would not keep the order of the links the same from run to run.
    for kind, places in (("gpu", host.gpus[: layout.gpus_per_node]), ("nic", [nic.place for nic in layout.nics])):
        for index, place in enumerate(places):
            path = [f"node{node}/{name}" for name in (*place.split("/"), f"{kind}{index}")]
            graph.add_nodes_from(path, kind="pcie_switch", node=node)
            graph.nodes[path[0]]["kind"], graph.nodes[path[-1]]["kind"] = "socket", kind
            sockets[path[0]] = None
            for parent, child in pairwise(path):
                connect(graph, child, parent, gbytes_s, links.pcie_latency_us)
    for one, other in combinations(sockets if layout.peer_access_across_sockets else (), 2):
        connect(graph, one, other, links.socket_gbytes_s, links.socket_latency_us)


def _add_nvlink(graph: nx.DiGraph, layout: HostClusterLayout, node: int) -> None:
    gpu, host, latency_us = layout.gpu, layout.host, part_catalogue.load_link_parameters().nvlink_latency_us
    gbytes_s_per_nvlink = 50 if gpu.sm_version >= 100 else 25
    listed_gbytes_s = host.nvlinks * gbytes_s_per_nvlink if host.nvlinks else gpu.nvlink_gbytes_s
    spans_nodes = layout.nodes_per_nvlink_domain > 1
    islands = [range(len(host.gpus))] if host.nvlink_islands is None else host.nvlink_islands
    for number, island in enumerate(islands if gpu.nvlink_gbytes_s else ()):
        names = [f"node{node}/gpu{index}" for index in island if index < layout.gpus_per_node]
        if gpu.mesh_links:
            connect_mesh(graph, names, gpu)
        # nvidia-smi prints NVn both for n direct links to each peer and for n links into NVSwitches. Take the links
        # to be direct if a GPU has enough of them for all of its peers.
        elif listed_gbytes_s * (len(island) - 1) <= gpu.nvlink_gbytes_s and not spans_nodes:
            for one, other in combinations(names, 2):
                connect(graph, one, other, listed_gbytes_s, 2 * latency_us)
        elif names:
            graph.add_node(nvswitch := f"{nvlink_domain_name(layout, node)}/nvswitch{number}", kind="nvswitch")
            for name in names:
                connect(graph, name, nvswitch, min(listed_gbytes_s, gpu.nvlink_gbytes_s), latency_us)
