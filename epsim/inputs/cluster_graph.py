"""From what a scenario says about its cluster to the graph."""

import math
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import networkx as nx

from epsim._util import shipped_paths
from epsim._util.errors import InputError
from epsim._util.files import parse_table, read_table, read_text, unwrapped
from epsim.formats.scenario import Cluster
from epsim.formats.validation import check_keys, error_context
from epsim.inputs.readers.cluster_listings import read_listings
from epsim.inputs.topology_from_listings import topology_table
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import Hosts, Layout, build_graph
from epsim.job.topology.custom_wiring import Wiring, as_table, wire_graph
from epsim.job.topology.host_layout import HostLayout, host_graph

MAX_GPUS = 16384
_KEYS = {"base", "nic", *HostLayout.model_fields, *Wiring.model_fields}


def presets() -> dict[str, str]:
    """Each preset's name and title."""
    names = part_catalogue.names_in(shipped_paths.TOPOLOGIES)
    return {name: read_table(shipped_paths.TOPOLOGIES / f"{name}.toml")["title"] for name in names}


def describe(cluster: Cluster) -> Layout | Wiring:
    """The cluster's preset, file or graph, with the scenario's overrides."""
    if isinstance(cluster.topology, nx.Graph):
        where, beside, table = "the graph", Path(), as_table(cluster.topology)
    elif isinstance(cluster.topology, dict):
        where, beside, table = "cluster.topology", Path(), dict(cluster.topology)
    elif isinstance(cluster.topology, str | PathLike):
        where = fspath(cluster.topology)
        path = part_catalogue.find(where, shipped_paths.TOPOLOGIES, "cluster.topology")
        beside, table = path.parent, _read(path, cluster.gpu)
    else:
        raise InputError(f"cluster.topology = {cluster.topology!r:.80}: expected a preset, a file or a networkx graph")

    overrides = cluster.model_dump(exclude_none=True, exclude={"topology", "ranks_per_gpu"})
    with error_context(where):
        table = _with_base(table, beside)
        check_keys(table, _KEYS)
        if "gpu" in overrides:
            overrides["gpu"] = part_catalogue.gpu(overrides["gpu"])
        elif "gpu" in table:
            table["gpu"] = part_catalogue.gpu(table["gpu"], beside=beside)
        if "nic" in table:
            nic = part_catalogue.nic(str(table.pop("nic")), beside=beside)
            table = {"nic_gbit": nic.gbit, "data_direct": nic.data_direct} | table
        if isinstance(assumed := table.get("assumed"), list):
            table["assumed"] = [line for line in assumed if str(line).partition(":")[0] not in overrides]
        if "device" not in table:
            return (HostLayout if "host" in table else Layout).parse(table | overrides)
        if fixed := sorted(overrides.keys() - Hosts.model_fields.keys()):
            raise InputError(f"cluster.{fixed[0]} cannot change a topology that lists its devices; edit those instead")
        wiring = Wiring.parse(table | overrides)
        wire_graph(wiring)  # Here its faults can still name the file.
        return wiring


def _read(path: Path, gpu: str | None) -> dict[str, Any]:
    """A topology file, or what `nvidia-smi` and its like printed."""
    text = read_text(path)
    with error_context(path):
        inventory = read_listings(unwrapped(text))
    return topology_table(inventory, gpu) if inventory else parse_table(text, path)


def _with_base(table: dict[str, Any], beside: Path) -> dict[str, Any]:
    if "base" not in table:
        return table
    return (
        read_table(part_catalogue.find(str(table.pop("base")), shipped_paths.TOPOLOGIES, "base", beside=beside)) | table
    )


def graph_of(description: Layout | Wiring, num_gpus: int) -> nx.DiGraph:
    """The graph; a layout that leaves its number of nodes open gets enough for `num_gpus`, in equal racks."""
    if isinstance(description, Wiring):
        return wire_graph(description)
    num_nodes = description.nodes or math.ceil(num_gpus / description.gpus_per_node)
    if num_nodes * max(description.gpus_per_node, description.nics_per_node) > MAX_GPUS:
        raise InputError(f"cluster.nodes = {num_nodes}: the limit is {MAX_GPUS} GPUs, and as many NICs")
    if not description.nodes:
        per_domain = _even_share(num_nodes, description.nodes_per_nvlink_domain)
        description = description.model_copy(update={"nodes_per_nvlink_domain": per_domain})
    if isinstance(description, HostLayout):
        return host_graph(description, num_nodes)
    return build_graph(description, num_nodes)


def _even_share(num_nodes: int, per_domain: int) -> int:
    """The nodes to take from each NVLink domain. Libraries want equal ones, which is worth up to twice the racks."""
    fewest = math.ceil(num_nodes / per_domain)
    even = (num_nodes // racks for racks in range(fewest, 2 * fewest + 1) if num_nodes % racks == 0)
    return next(even, per_domain) if fewest > 1 else per_domain


def cluster_graph(topology: str | PathLike[str], **settings: object) -> nx.DiGraph:
    """The graph of a preset or file, to inspect, or to edit and give to a scenario as `cluster.topology`.

    `settings` are the other keys of a scenario's `[cluster]`, such as `nodes`.
    """
    return graph_of(describe(Cluster.parse({"topology": topology, **settings}, "cluster")), num_gpus=1)
