"""A cluster of identical nodes whose insides are listed device by device, as a real host's are."""

from itertools import combinations, pairwise
from typing import Annotated, Self

import networkx as nx
from pydantic import Field, model_validator

from epsim.formats.validation import Count, Natural, Positive, StrictModel
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import Hosts, Layout, add_network, connect

Place = Annotated[str, Field(pattern=r"^socket\d+(/pcie[\d.]+)*$")]
"""A socket, then the PCIe switches on the way down: `socket0/pcie1`."""


class HostNic(StrictModel):
    place: Place
    gbit: Positive | None = None
    """Where it is slower than `nic_gbit`."""


class HostWiring(StrictModel):
    gpus: tuple[Place, ...]
    nics: tuple[HostNic, ...] = ()
    nvlink_islands: tuple[tuple[Natural, ...], ...] | None = None
    """By default, all the GPUs if they have NVLink."""
    nvlinks: Count | None = None
    """The n of NVn in `nvidia-smi topo -m`."""
    pcie_gbytes_s: Positive | None = None

    @model_validator(mode="after")
    def _islands_are_of_its_gpus(self) -> Self:
        members = [gpu for island in self.nvlink_islands or () for gpu in island]
        if len(set(members)) < len(members) or max(members, default=0) >= len(self.gpus):
            raise ValueError(f"it needs gpus, and nvlink_islands may name each of the {len(self.gpus)} once")
        return self


class HostLayout(Layout):
    host: HostWiring

    @model_validator(mode="after")
    def _fits_the_host(self) -> Self:
        for key, listed in (("gpus_per_node", self.host.gpus), ("nics_per_node", self.host.nics)):
            if getattr(self, key) > len(listed):
                raise ValueError(f"{key} = {getattr(self, key)}: this host has only {len(listed)}")
        if not self.gpu.nvlink_gbytes_s and any(len(island) > 1 for island in self.host.nvlink_islands or ()):
            raise ValueError(f"this host has NVLink, and the {self.gpu.name} has none")
        return self

    @property
    def nics(self) -> list[HostNic]:
        """Where `nics_per_node` is lowered, those left are spread evenly."""
        return [self.host.nics[i * len(self.host.nics) // self.nics_per_node] for i in range(self.nics_per_node)]


def host_graph(layout: HostLayout, num_nodes: int) -> nx.DiGraph:
    graph = nx.DiGraph(**{key: getattr(layout, key) for key in Hosts.model_fields})
    for node in range(num_nodes):
        _add_pcie(graph, layout, node)
        _add_nvlink(graph, layout, node)
    if layout.nics_per_node:
        add_network(graph, layout, num_nodes, layout.nic_gbit / 8)
    for index, nic in enumerate(layout.nics):
        for name in (f"node{node}/nic{index}" for node in range(num_nodes) if nic.gbit):
            leaf = next(device for device in graph[name] if graph.nodes[device]["kind"] == "leaf")
            rate = min(nic.gbit or layout.nic_gbit, layout.nic_gbit) / 8
            connect(graph, name, leaf, rate, graph[name][leaf]["latency_us"])
    return graph


def _add_pcie(graph: nx.DiGraph, layout: HostLayout, node: int) -> None:
    links, host = part_catalogue.links(), layout.host
    gbytes_s = min(layout.gpu.pcie_gbytes_s, host.pcie_gbytes_s or layout.gpu.pcie_gbytes_s)
    sockets: dict[str, None] = {}
    for kind, places in (("gpu", host.gpus[: layout.gpus_per_node]), ("nic", [nic.place for nic in layout.nics])):
        for index, place in enumerate(places):
            way = [f"node{node}/{name}" for name in (*place.split("/"), f"{kind}{index}")]
            graph.add_nodes_from(way, kind="pcie_switch", node=node)
            graph.nodes[way[0]]["kind"], graph.nodes[way[-1]]["kind"] = "socket", kind
            sockets[way[0]] = None
            for above, below in pairwise(way):
                connect(graph, below, above, gbytes_s, links.pcie_latency_us)
    for one, other in combinations(sockets if layout.peer_access_across_sockets else (), 2):
        connect(graph, one, other, links.socket_gbytes_s, links.socket_latency_us)


def _add_nvlink(graph: nx.DiGraph, layout: HostLayout, node: int) -> None:
    gpu, host, latency_us = layout.gpu, layout.host, part_catalogue.links().nvlink_latency_us
    link_gbytes_s = 50 if gpu.sm_version >= 100 else 25
    listed_gbytes_s = host.nvlinks * link_gbytes_s if host.nvlinks else gpu.nvlink_gbytes_s
    spans_nodes = layout.nodes_per_nvlink_domain > 1
    owner = f"rack{node // layout.nodes_per_nvlink_domain}" if spans_nodes else f"node{node}"
    p2p_groups = [range(len(host.gpus))] if host.nvlink_islands is None else host.nvlink_islands
    for number, island in enumerate(p2p_groups if gpu.nvlink_gbytes_s else ()):
        names = [f"node{node}/gpu{index}" for index in island if index < layout.gpus_per_node]
        # NVn is a pair's if a GPU has links enough for that, and otherwise its total into a switch.
        if listed_gbytes_s * (len(island) - 1) <= gpu.nvlink_gbytes_s and not spans_nodes:
            for one, other in combinations(names, 2):
                connect(graph, one, other, listed_gbytes_s, 2 * latency_us)
        elif names:
            graph.add_node(switch := f"{owner}/nvswitch{number}", kind="nvswitch")
            for name in names:
                connect(graph, name, switch, min(listed_gbytes_s, gpu.nvlink_gbytes_s), latency_us)
