"""Places EP groups on a cluster's racks or nodes, in the way in which one group was simulated."""

from typing import NamedTuple

from epsim._util.units_and_rounding import ceil_div
from epsim.inputs.load_topology import choose_nodes_per_domain
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.job.topology.custom_wiring import CustomWiring

NODES_PER_RACK = 4
"""Nodes that are not sold as a rack are taken to stand this many to a rack, which then draws about 40 to 60 kW."""

ClusterDescription = ClusterLayout | CustomWiring


class GroupParts(NamedTuple):
    """An EP group has `num_parts` parts of `gpus` each, and no part can cross from one rack or node to another."""

    num_parts: int
    gpus: int


def gpus_per_unit(cluster: ClusterDescription) -> int:
    """Returns the size of what is bought whole: an NVLink rack, a node, or a copy of a cluster wired by hand."""
    if isinstance(cluster, ClusterLayout):
        return cluster.nodes_per_nvlink_domain * cluster.gpus_per_node
    return cluster.num_gpus


def has_fixed_size(cluster: ClusterDescription) -> bool:
    """Returns whether the cluster is wired by hand or states its number of nodes, so that it cannot grow."""
    return not isinstance(cluster, ClusterLayout) or bool(cluster.nodes)


def split_group(cluster: ClusterDescription, ep: int) -> GroupParts:
    if ep <= gpus_per_unit(cluster) or not isinstance(cluster, ClusterLayout):
        return GroupParts(1, ep)
    nodes = cluster.nodes_per_nvlink_domain
    if not cluster.nodes:
        nodes = choose_nodes_per_domain(ceil_div(ep, cluster.gpus_per_node), nodes)
    return GroupParts(ceil_div(ep, nodes * cluster.gpus_per_node), nodes * cluster.gpus_per_node)


def count_groups(cluster: ClusterDescription, ep: int, gpus: int) -> int:
    """Returns the number of groups that a budget of `gpus` holds, which is at least 1.

    Where crossing the spines costs time, a group that fits under one set of leaves also stays under it.
    """
    unit, parts = gpus_per_unit(cluster), split_group(cluster, ep)

    def groups_in(budget: int) -> int:
        return (budget // unit * (unit // parts.gpus) + budget % unit // parts.gpus) // parts.num_parts

    if isinstance(cluster, ClusterLayout) and (cluster.oversubscription > 1 or cluster.network_routing == "ecmp"):
        leaf_gpus = cluster.nodes_per_leaf * cluster.gpus_per_node
        if parts.num_parts > 1 and groups_in(leaf_gpus):
            return max(gpus // leaf_gpus * groups_in(leaf_gpus) + groups_in(gpus % leaf_gpus), 1)
    return max(groups_in(gpus), 1)


def count_units(cluster: ClusterDescription, *pools: tuple[int, int]) -> int:
    """Returns the racks or nodes that hold the pools, each an EP size and a number of groups. Large parts go first."""
    unit, units = gpus_per_unit(cluster), 0
    gaps: list[tuple[int, int]] = []  # Each entry is a number of free GPUs, and the number of units that have so many.
    split = [(split_group(cluster, ep), groups) for ep, groups in pools]
    for parts, groups in sorted(split, key=lambda pool: -pool[0].gpus):
        remaining = max(groups * parts.num_parts - sum(free // parts.gpus * count for free, count in gaps), 0)
        full, rest = divmod(remaining, unit // parts.gpus)
        units += full + bool(rest)
        gaps = [(unit % parts.gpus, full), (unit - rest * parts.gpus, bool(rest))]
    return units


def count_racks(cluster: ClusterDescription, units: int) -> int | None:
    """Returns the racks for that many units, or None for a cluster that is wired by hand."""
    if not isinstance(cluster, ClusterLayout):
        return None
    return units if cluster.nodes_per_nvlink_domain > 1 else ceil_div(units, NODES_PER_RACK)
