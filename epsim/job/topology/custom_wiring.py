"""A user's own wiring, from a networkx graph or from the `[[device]]` and `[[link]]` tables of a file."""

from collections.abc import Mapping
from typing import Annotated, Any

import networkx as nx

from epsim._util.errors import InputError, suggestion
from epsim.formats.validation import Format, Natural, NonNegative, Positive, StrictModel, one_of
from epsim.job.topology.cluster_layout import Hosts

_IN_A_NODE = ("gpu", "nic", "pcie_switch", "socket")


class Device(StrictModel):
    name: str
    kind: Annotated[str, one_of(*_IN_A_NODE, "nvswitch", "leaf", "spine")]
    node: Natural | None = None


class Link(StrictModel):
    ends: tuple[str, str]
    gbytes_s: Positive
    """In each direction. Links between the same two devices add up."""
    latency_us: NonNegative
    one_way: bool = False


class Wiring(Hosts):
    format: Format = 1
    title: str = ""
    device: tuple[Device, ...]
    link: tuple[Link, ...] = ()

    @property
    def num_gpus(self) -> int:
        return sum(device.kind == "gpu" for device in self.device)


def as_table(graph: nx.Graph) -> dict[str, Any]:
    """A graph in the form of a file. Attributes that epsim does not use are left out."""

    def pick(attributes: Mapping[str, Any], table: type[StrictModel]) -> dict[str, Any]:
        return {key: value for key, value in attributes.items() if key in table.model_fields}

    return pick(graph.graph, Hosts) | {
        "device": [pick(data, Device) | {"name": str(name)} for name, data in graph.nodes(data=True)],
        "link": [
            pick(data, Link) | {"ends": (str(one), str(other)), "one_way": graph.is_directed()}
            for one, other, data in graph.edges(data=True)
        ],
    }


def wire_graph(wiring: Wiring) -> nx.DiGraph:
    """Raises `InputError` unless the devices and links make one cluster."""
    graph = nx.DiGraph(**{key: getattr(wiring, key) for key in Hosts.model_fields})
    for device in wiring.device:
        if device.name in graph:
            raise InputError(f"two devices are named {device.name!r}")
        if device.kind in _IN_A_NODE and device.node is None:
            raise InputError(f"device {device.name!r} needs `node`, the number of the machine that it is in")
        graph.add_node(device.name, kind=device.kind, node=device.node)
    for link in wiring.link:
        for end in link.ends:
            if end not in graph:
                raise InputError(f"a link ends at {end!r}, which is no device. {suggestion(end, graph)}")
        for one, other in [link.ends] if link.one_way else [link.ends, link.ends[::-1]]:
            beside = graph.get_edge_data(one, other, {"gbytes_s": 0.0})["gbytes_s"]
            graph.add_edge(one, other, gbytes_s=beside + link.gbytes_s, latency_us=link.latency_us)
    _check_connected(graph)
    return graph


def _check_connected(graph: nx.DiGraph) -> None:
    for one, other in graph.edges:
        if one == other or not graph.has_edge(other, one):
            raise InputError(f"the link from {one!r} to {other!r} needs two ends and a way back")
    gpus = [name for name, kind in graph.nodes(data="kind") if kind == "gpu"]
    if not gpus:
        raise InputError('the topology has no device of kind "gpu"')
    reached = nx.descendants(graph, gpus[0])
    for name in gpus[1:]:
        if name not in reached:
            raise InputError(f"the topology is disconnected: no links lead from {gpus[0]!r} to {name!r}")
