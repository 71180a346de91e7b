"""Builds the graph of a cluster whose devices and links a user lists, in a file or as a networkx graph."""

from collections.abc import Mapping
from typing import Annotated, Any

import networkx as nx

from epsim._util.errors import InputError, did_you_mean
from epsim.formats.validation import FormatVersion, NonNegativeFloat, NonNegativeInt, PositiveFloat, StrictModel, one_of
from epsim.job.topology.cluster_layout import ClusterAttributes, create_empty_graph

_KINDS_INSIDE_A_NODE = ("gpu", "nic", "pcie_switch", "socket")


class Device(StrictModel):
    """A GPU, a NIC, a CPU socket or a switch."""

    name: str
    """A unique name, by which links, faults and results refer to the device."""
    kind: Annotated[str, one_of(*_KINDS_INSIDE_A_NODE, "nvswitch", "leaf", "spine")]
    """The type of device: `gpu`, `nic`, `pcie_switch`, `socket`, `nvswitch`, `leaf` or `spine`."""
    node: NonNegativeInt | None = None
    """The number of the node that the device is in, which a GPU, a NIC, a PCIe switch and a socket must have."""


class Link(StrictModel):
    """A link between two devices. The kinds of its ends decide whether it is NVLink, PCIe or network."""

    ends: tuple[str, str]
    """The names of the two devices."""
    gbytes_s: PositiveFloat
    """The bandwidth in GB/s per direction, which adds to that of any other link between the same two devices."""
    latency_us: NonNegativeFloat
    """The latency in microseconds per direction."""
    one_way: bool = False
    """Whether this is only the direction from the first end to the second; by default it is both directions."""


class CustomWiring(ClusterAttributes):
    """A cluster that is described device by device and link by link."""

    format: FormatVersion = 1
    """The version of the file format, which is 1."""
    title: str = ""
    """A one-line description."""
    device: tuple[Device, ...]
    """Every device in the cluster; ranks fill the GPUs in this order."""
    link: tuple[Link, ...] = ()
    """Every link in the cluster."""

    @property
    def num_gpus(self) -> int:
        return sum(device.kind == "gpu" for device in self.device)


def graph_to_table(graph: nx.Graph) -> dict[str, Any]:
    """Converts a user's graph to the keys of a topology file. Attributes that epsim does not use are left out."""

    def known_keys(attributes: Mapping[str, Any], model: type[StrictModel]) -> dict[str, Any]:
        return {key: value for key, value in attributes.items() if key in model.model_fields}

    return known_keys(graph.graph, ClusterAttributes) | {
        "device": [known_keys(data, Device) | {"name": str(name)} for name, data in graph.nodes(data=True)],
        "link": [
            known_keys(data, Link) | {"ends": (str(one), str(other)), "one_way": graph.is_directed()}
            for one, other, data in graph.edges(data=True)
        ],
    }


def build_custom_graph(wiring: CustomWiring) -> nx.DiGraph:
    """Returns the graph of the devices and links. Raises `InputError` unless they form one connected cluster."""
    graph = create_empty_graph(wiring)
    for device in wiring.device:
        if device.name in graph:
            raise InputError(f"two devices are named {device.name!r}")
        if device.kind in _KINDS_INSIDE_A_NODE and device.node is None:
            raise InputError(f"device {device.name!r} needs `node`, the number of the node that it is in")
        graph.add_node(device.name, kind=device.kind, node=device.node)
    for link in wiring.link:
        for end in link.ends:
            if end not in graph:
                raise InputError(f"a link ends at {end!r}, but no device has that name. {did_you_mean(end, graph)}")
        for one, other in [link.ends] if link.one_way else [link.ends, link.ends[::-1]]:
            parallel_gbytes_s = graph.get_edge_data(one, other, {"gbytes_s": 0.0})["gbytes_s"]
            graph.add_edge(one, other, gbytes_s=parallel_gbytes_s + link.gbytes_s, latency_us=link.latency_us)
    _check_connected(graph)
    return graph


def _check_connected(graph: nx.DiGraph) -> None:
    for one, other in graph.edges:
        if one == other:
            raise InputError(f"a link leads from {one!r} to itself; its ends must be two different devices")
        if not graph.has_edge(other, one):
            raise InputError(f"the link from {one!r} to {other!r} is one-way; add a link in the other direction")
    gpus = [name for name, kind in graph.nodes(data="kind") if kind == "gpu"]
    if not gpus:
        raise InputError('the topology has no device of kind "gpu"')
    reachable = nx.descendants(graph, gpus[0])
    for name in gpus[1:]:
        if name not in reachable:
            raise InputError(f"the topology is disconnected: no links lead from {gpus[0]!r} to {name!r}")
