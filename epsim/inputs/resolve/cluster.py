"""Resolves a scenario's `[cluster]` table: reads the topology, lists the possible EP sizes and places the ranks."""

from functools import lru_cache

from epsim._util.errors import InputError
from epsim._util.units_and_rounding import ceil_div
from epsim.formats.result import Finding
from epsim.formats.scenario import MAX_RANKS, Cluster
from epsim.inputs.load_topology import build_cluster_graph, list_topology_presets, read_cluster_description
from epsim.job.topology.cluster_layout import ClusterLayout
from epsim.job.topology.custom_wiring import CustomWiring
from epsim.job.topology.rank_placement import Topology


def resolve_cluster(cluster: Cluster) -> ClusterLayout | CustomWiring:
    """Returns the cluster's description. Raises `InputError`, with the presets' names if no topology is given."""
    if cluster.topology is None:
        raise InputError(f"cluster.topology is missing. Give a file, or one of: {', '.join(list_topology_presets())}.")
    return read_cluster_description(cluster)


def candidate_ep_sizes(max_ranks: int, num_experts: int) -> list[int]:
    """Returns the EP sizes up to `max_ranks` that divide `num_experts`, largest first.

    With no experts, as in Engram mode, it returns `max_ranks` and then the powers of two below it.
    EP1 communicates nothing, so it is a candidate only if there is no other.
    """
    max_ranks = min(max_ranks, MAX_RANKS)
    if not num_experts:
        return [max_ranks, *(1 << power for power in range((max_ranks - 1).bit_length() - 1, 0, -1))]
    return [ep for ep in range(max_ranks, 1, -1) if num_experts % ep == 0] or [1]


def warn_of_assumed_hardware(topology: Topology) -> tuple[Finding, ...]:
    """Returns one warning that lists the topology's assumptions, or none if it has none."""
    if not topology.hosts.assumed:
        return ()
    message = "; ".join(topology.hosts.assumed)
    fix = "Set those keys under [cluster], or use `epsim inspect -o` to add the listings that show them."
    return (Finding(id="assumed-hardware", severity="warning", message=message, fix=fix),)


@lru_cache(maxsize=48)
def place_ranks(description: ClusterLayout | CustomWiring, ep: int, ranks_per_gpu: int, ep_groups: int = 1) -> Topology:
    """Builds the cluster's graph and places `ep` ranks on its GPUs."""
    num_gpus = ceil_div(ep, ranks_per_gpu)
    if ep_groups > 1:
        description = _share_of_one_group(description, num_gpus, ep_groups)
    return Topology(build_cluster_graph(description, num_gpus), ep, ranks_per_gpu=ranks_per_gpu)


def _share_of_one_group(description: ClusterLayout | CustomWiring, num_gpus: int, ep_groups: int) -> ClusterLayout:
    """Returns the first group's nodes, with the part of their leaves' uplinks that the other groups leave them.

    All groups send the same traffic at once, so each busy node gets an equal part. A layout without a number of nodes
    already has the uplinks of a leaf whose nodes are all busy.
    """
    if not isinstance(description, ClusterLayout):
        raise InputError("cluster.ep_groups needs a topology of identical nodes, and this one lists its devices")
    own_nodes = ceil_div(num_gpus, description.gpus_per_node)
    if not description.nodes or own_nodes > description.nodes:
        return description
    nodes_per_leaf = min(description.nodes, description.nodes_per_leaf)
    busy_share = min(own_nodes * ep_groups / nodes_per_leaf, 1)
    oversubscription = max(description.oversubscription * busy_share, 1)
    return description.model_copy(update={"nodes": own_nodes, "oversubscription": oversubscription})
