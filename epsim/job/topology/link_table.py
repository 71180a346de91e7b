"""Numbers the links of a cluster's graph, and classifies each as NVLink, PCIe or network."""

from collections import defaultdict
from functools import cache

import networkx as nx
import numpy as np

from epsim._util.arrays import Floats
from epsim.job.topology import part_catalogue

_NVLINK_DEVICE_KINDS = {"gpu", "nvswitch"}
_NETWORK_DEVICE_KINDS = {"nic", "leaf", "spine"}


class LinkTable:
    """The name, kind, bandwidth and latency of each direction of each link, indexed by link number.

    Link 0 is a placeholder that pads routes to equal length. Each GPU's HBM is a link too, because copies share it.

    NVLink stripes traffic over its switches, and adaptive routing spreads traffic over the spines. So switches of
    those kinds that have the same neighbours are merged into one, whose links have the sum of their bandwidths.
    """

    def __init__(self, graph: nx.DiGraph, *, has_shared_memory: bool = False) -> None:
        self.wires: dict[str, nx.DiGraph] = {kind: nx.DiGraph() for kind in ("nvlink", "pcie", "network")}
        """One graph for each kind of link, in which an edge's `link` attribute is its link number."""
        self.hbm: dict[str, int] = {}
        """The link number of each GPU's HBM, by the GPU's name."""
        self.shared_memory: dict[int, int] = {}
        """The link number of each node's shared host memory, by the node's number, if `has_shared_memory`."""
        self.names = ["no link"]
        """The name by which faults and results refer to each link, such as `node0/nic3 out`."""
        self.kinds = ["none"]
        """The kind of each link: `nvlink`, `pcie`, `network`, `hbm` or `host`."""
        self.ends: list[tuple[str, ...]] = [()]
        """The source and target device of each link. It is empty for HBM and host memory."""
        all_gbytes_s, all_latency_us = [np.inf], [0.0]

        def add_link(name: str, kind: str, gbytes_s: float, latency_us: float, ends: tuple[str, ...] = ()) -> int:
            self.names.append(name)
            self.kinds.append(kind)
            self.ends.append(ends)
            all_gbytes_s.append(gbytes_s)
            all_latency_us.append(latency_us)
            return len(self.names) - 1

        device_kinds, merged_names = dict(graph.nodes(data="kind")), _merge_parallel_switches(graph)
        numbers: dict[str, dict[tuple[str, str], int]] = {kind: {} for kind in self.wires}
        for source, neighbours in graph.adjacency():
            source_kind, merged_source = device_kinds[source], merged_names.get(source, source)
            for target, data in neighbours.items():
                kind = _link_kind(source_kind, device_kinds[target])
                if link := numbers[kind].get(ends := (merged_source, merged_names.get(target, target))):
                    all_gbytes_s[link] += data["gbytes_s"]
                else:
                    name = _link_name(*ends, source_kind, device_kinds[target])
                    numbers[kind][ends] = add_link(name, kind, data["gbytes_s"], data["latency_us"], ends)
        for kind, wires in self.wires.items():
            wires.add_edges_from((source, target, {"link": link}) for (source, target), link in numbers[kind].items())
        for gpu in (name for name, kind in device_kinds.items() if kind == "gpu"):
            # A copy both reads and writes each byte, so it gets half of the HBM bandwidth.
            self.hbm[gpu] = add_link(f"{gpu} HBM", "hbm", graph.graph["gpu"].hbm_gbytes_s / 2, 0.0)
        if has_shared_memory:
            for node in dict.fromkeys(graph.nodes[gpu]["node"] for gpu in self.hbm):
                self.shared_memory[node] = add_link(
                    f"node{node} shared memory", "host", _shared_memory_rate(graph), 0.0
                )
        self.gbytes_s: Floats = np.array(all_gbytes_s)
        """The nominal bandwidth of each link in GB/s, before any efficiency or fault is applied."""
        self.latency_us: Floats = np.array(all_latency_us)
        """The latency of each link in microseconds."""


def _shared_memory_rate(graph: nx.DiGraph) -> float:
    typical = part_catalogue.load_link_parameters().shared_memory_gbytes_s
    stated: float | None = graph.graph.get("shared_memory_gbytes_s")
    return stated or typical[part_catalogue.nearest_key(typical, graph.graph["gpu"].pcie_gbytes_s)]


def _merge_parallel_switches(graph: nx.DiGraph) -> dict[str, str]:
    """Maps each switch that can be merged to the name of its merged switch, such as `spine0` to `spine0-3`."""
    same_neighbours = defaultdict(list)
    for name, kind in graph.nodes(data="kind"):
        if kind == "nvswitch" or (kind == "spine" and graph.graph["network_routing"] == "adaptive"):
            same_neighbours[kind, frozenset(graph.successors(name))].append(name)
    merged_names: dict[str, str] = {}
    for names in same_neighbours.values():
        last_suffix = names[-1].removeprefix(names[0].rstrip("0123456789"))
        merged_names |= dict.fromkeys(names, f"{names[0]}-{last_suffix}" if len(names) > 1 else names[0])
    return merged_names


@cache
def _link_kind(source_kind: str, target_kind: str) -> str:
    if {source_kind, target_kind} <= _NVLINK_DEVICE_KINDS:
        return "nvlink"
    return "network" if {source_kind, target_kind} <= _NETWORK_DEVICE_KINDS else "pcie"


def _link_name(source: str, target: str, source_kind: str, target_kind: str) -> str:
    match source_kind, target_kind:
        case "nic", "leaf":
            return f"{source} out"
        case "leaf", "nic":
            return f"{target} in"
        case "gpu", "nvswitch":
            return f"{source} NVLink out"
        case "nvswitch", "gpu":
            return f"{target} NVLink in"
    return f"{source} -> {target}"
