"""The graph's links as numbered resources, sorted into the three kinds of wire."""

from collections import defaultdict

import networkx as nx
import numpy as np

_NETWORK = {"nic", "leaf", "spine"}


class Links:
    """Link 0 is no link, and pads routes. A GPU's memory is a link too, since copies share it.

    NVLink stripes traffic over its switches, and adaptive routing spreads it over the spines. So switches of
    those kinds that have the same neighbours are pooled into one, whose links have the sum of their rates.
    """

    def __init__(self, graph: nx.DiGraph) -> None:
        self.wires: dict[str, nx.DiGraph] = {wire: nx.DiGraph() for wire in ("nvlink", "pcie", "network")}
        """One graph for each kind of wire. Each edge has the `link` number."""
        self.hbm: dict[str, int] = {}
        self.names, self.kinds = ["no link"], ["none"]
        self.ends: list[tuple[str, ...]] = [()]
        gbytes_s, latency_us = [np.inf], [0.0]

        def add(name: str, kind: str, rate: float, latency: float, ends: tuple[str, ...] = ()) -> int:
            self.names.append(name)
            self.kinds.append(kind)
            self.ends.append(ends)
            gbytes_s.append(rate)
            latency_us.append(latency)
            return len(self.names) - 1

        kinds, pools = dict(graph.nodes(data="kind")), _pools(graph)
        for one, other, data in graph.edges(data=True):
            wire = _wire(kinds[one], kinds[other])
            ends = pools.get(one, one), pools.get(other, other)
            if self.wires[wire].has_edge(*ends):
                gbytes_s[self.wires[wire].edges[ends]["link"]] += data["gbytes_s"]
            else:
                name = _label(*ends, kinds[one], kinds[other])
                self.wires[wire].add_edge(*ends, link=add(name, wire, data["gbytes_s"], data["latency_us"], ends))
        for name in (name for name, kind in kinds.items() if kind == "gpu"):
            # A copy reads and writes each byte.
            self.hbm[name] = add(f"{name} HBM", "hbm", graph.graph["gpu"].hbm_gbytes_s / 2, 0.0)
        self.gbytes_s, self.latency_us = np.array(gbytes_s), np.array(latency_us)


def _pools(graph: nx.DiGraph) -> dict[str, str]:
    twins = defaultdict(list)
    for name, kind in graph.nodes(data="kind"):
        if kind == "nvswitch" or (kind == "spine" and graph.graph["network_routing"] == "adaptive"):
            twins[kind, frozenset(graph[name])].append(name)
    pools: dict[str, str] = {}
    for names in twins.values():
        last = names[-1].removeprefix(names[0].rstrip("0123456789"))
        pools |= dict.fromkeys(names, f"{names[0]}-{last}" if len(names) > 1 else names[0])
    return pools


def _wire(one: str, other: str) -> str:
    if {one, other} <= {"gpu", "nvswitch"}:
        return "nvlink"
    return "network" if {one, other} <= _NETWORK else "pcie"


def _label(one: str, other: str, one_kind: str, other_kind: str) -> str:
    match one_kind, other_kind:
        case "nic", "leaf":
            return f"{one} out"
        case "leaf", "nic":
            return f"{other} in"
        case "gpu", "nvswitch":
            return f"{one} NVLink out"
        case "nvswitch", "gpu":
            return f"{other} NVLink in"
    return f"{one} -> {other}"
