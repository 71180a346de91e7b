"""Reads a cluster's topology from a preset, a file or a networkx graph, and builds its graph of devices and links."""

import math
from functools import cache, lru_cache
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import networkx as nx

from epsim._util import shipped_paths
from epsim._util.errors import InputError
from epsim._util.text_files import read_text
from epsim._util.toml_and_json import parse_table, read_table
from epsim.formats.scenario import Cluster
from epsim.formats.validation import check_keys, error_context, respell_keys
from epsim.job.topology import part_catalogue
from epsim.job.topology.cluster_layout import ClusterAttributes, ClusterLayout, build_layout_graph
from epsim.job.topology.custom_wiring import CustomWiring, build_custom_graph, graph_to_table
from epsim.job.topology.host_layout import HostClusterLayout, build_host_cluster_graph

MAX_GPUS = 16384
_TOPOLOGY_KEYS = {"base", "nic", *HostClusterLayout.model_fields, *CustomWiring.model_fields}


def list_topology_presets() -> dict[str, str]:
    """Returns the title of each shipped topology, by name."""
    names = part_catalogue.list_shipped_names(shipped_paths.TOPOLOGIES)
    return {name: read_table(shipped_paths.TOPOLOGIES / f"{name}.toml")["title"] for name in names}


def read_cluster_description(cluster: Cluster) -> ClusterLayout | CustomWiring:
    """Reads `cluster.topology` and applies the other keys of `[cluster]` to it as overrides.

    Returns a `CustomWiring` if the topology lists its devices one by one, and otherwise a `ClusterLayout`.
    Raises `InputError`.
    """
    is_preset = isinstance(cluster.topology, str) and cluster.topology in _preset_names()
    return (_read_preset if is_preset and not cluster.gpu else _read_description)(cluster)


@cache
def _preset_names() -> frozenset[str]:
    return frozenset(part_catalogue.list_shipped_names(shipped_paths.TOPOLOGIES))


@lru_cache(maxsize=64)
def _read_preset(cluster: Cluster) -> ClusterLayout | CustomWiring:
    """Reads a description that names no file of the user's, and so cannot change."""
    return _read_description(cluster)


def _read_description(cluster: Cluster) -> ClusterLayout | CustomWiring:
    if isinstance(cluster.topology, nx.Graph):
        source, folder, table = "the graph", Path(), graph_to_table(cluster.topology)
    elif isinstance(cluster.topology, dict):
        source, folder, table = "cluster.topology", Path(), dict(cluster.topology)
    elif isinstance(cluster.topology, str | PathLike):
        source = fspath(cluster.topology)
        path = part_catalogue.find_shipped_or_user_file(source, shipped_paths.TOPOLOGIES, "cluster.topology")
        folder, table = path.parent, _read_topology_file(path, cluster.gpu)
    else:
        raise InputError(f"cluster.topology = {cluster.topology!r:.80}: expected a preset, a file or a networkx graph")

    overrides = cluster.model_dump(exclude_none=True, exclude={"topology", "ranks_per_gpu", "ep_groups"})
    with error_context(source):
        table = respell_keys(table, _TOPOLOGY_KEYS)
        states_network = "network" in table
        table = _merge_with_base(table, folder)
        check_keys(table, _TOPOLOGY_KEYS)
        if "gpu" in overrides:
            overrides["gpu"] = part_catalogue.load_gpu(overrides["gpu"])
        elif "gpu" in table:
            table["gpu"] = part_catalogue.load_gpu(table["gpu"], beside=folder)
        if "nic" in table:
            nic = part_catalogue.load_nic(str(table.pop("nic")), beside=folder)
            table = {"nic_gbit": nic.gbit, "data_direct": nic.data_direct} | table
            if nic.network and not states_network:
                table["network"] = nic.network
            if overrides.get("network", table.get("network")) == table.get("network"):  # Another has other NICs.
                table = nic.model_dump(include={"gpu_can_post", "mlx5_queues"}, exclude_none=True) | table
        if isinstance(assumed := table.get("assumed"), list):
            # Each assumption starts with the key that overrides it.
            table["assumed"] = [line for line in assumed if str(line).partition(":")[0] not in overrides]
        if "device" not in table:
            return (HostClusterLayout if "host" in table else ClusterLayout).parse(table | overrides)
        if unchangeable := sorted(overrides.keys() - ClusterAttributes.model_fields.keys()):
            raise InputError(
                f"cluster.{unchangeable[0]} cannot change a topology that lists its devices; edit the devices instead"
            )
        wiring = CustomWiring.parse(table | overrides)
        build_custom_graph(wiring)  # Building the graph here lets a wiring error name the file.
        return wiring


def _read_topology_file(path: Path, gpu: str | None) -> dict[str, Any]:
    """Returns the keys of a topology file, or the keys that listings such as `nvidia-smi topo -m` imply."""
    if path.parent == shipped_paths.TOPOLOGIES:
        return read_table(path)
    from epsim._util.pasted_output import clean_pasted_output
    from epsim.inputs.readers.cluster_listings import read_listings
    from epsim.inputs.topology_from_listings import build_topology_table

    text = read_text(path)
    with error_context(path):
        inventory = read_listings(clean_pasted_output(text))
    return build_topology_table(inventory, gpu) if inventory else parse_table(text, path)


def _merge_with_base(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Adds the keys of the topology that `base` names, which is a preset or a file relative to `folder`."""
    if "base" not in table:
        return table
    base_path = part_catalogue.find_shipped_or_user_file(
        str(table.pop("base")), shipped_paths.TOPOLOGIES, "base", beside=folder
    )
    return respell_keys(read_table(base_path), _TOPOLOGY_KEYS) | table


def build_cluster_graph(description: ClusterLayout | CustomWiring, num_gpus: int) -> nx.DiGraph:
    """Returns the graph of devices and links.

    A layout that does not state its number of nodes gets enough for `num_gpus`, spread evenly over NVLink domains.
    """
    if isinstance(description, CustomWiring):
        return build_custom_graph(description)
    num_nodes = description.nodes or math.ceil(num_gpus / description.gpus_per_node)
    if num_nodes * max(description.gpus_per_node, description.nics_per_node) > MAX_GPUS:
        raise InputError(f"cluster.nodes = {num_nodes}: the limit is {MAX_GPUS} GPUs and {MAX_GPUS} NICs")
    if not description.nodes:
        per_domain = choose_nodes_per_domain(num_nodes, description.nodes_per_nvlink_domain)
        description = description.model_copy(update={"nodes_per_nvlink_domain": per_domain})
    if isinstance(description, HostClusterLayout):
        return build_host_cluster_graph(description, num_nodes)
    return build_layout_graph(description, num_nodes)


def choose_nodes_per_domain(num_nodes: int, max_per_domain: int) -> int:
    """Returns how many nodes to use in each NVLink domain.

    Libraries need domains of equal size, so this uses up to twice the fewest domains to get an even split.
    """
    min_domains = math.ceil(num_nodes / max_per_domain)
    even_splits = (num_nodes // count for count in range(min_domains, 2 * min_domains + 1) if num_nodes % count == 0)
    return next(even_splits, max_per_domain) if min_domains > 1 else max_per_domain


def cluster_graph(topology: str | PathLike[str], **settings: object) -> nx.DiGraph:
    """Returns the graph of a preset or a file. You can inspect it, or edit it and use it as `cluster.topology`.

    `settings` are the other keys of a scenario's `[cluster]`, such as `nodes`.
    """
    return build_cluster_graph(
        read_cluster_description(Cluster.parse({"topology": topology, **settings}, "cluster")), num_gpus=1
    )
