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
def place_ranks(description: ClusterLayout | CustomWiring, ep: int, ranks_per_gpu: int) -> Topology:
    """Builds the cluster's graph and places `ep` ranks on its GPUs."""
    return Topology(build_cluster_graph(description, ceil_div(ep, ranks_per_gpu)), ep, ranks_per_gpu=ranks_per_gpu)
