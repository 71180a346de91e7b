"""The scenario's cluster, with its ranks in place."""

from functools import lru_cache

from epsim._util.errors import InputError
from epsim.formats.result import Finding
from epsim.formats.scenario import MAX_RANKS, Cluster
from epsim.inputs.cluster_graph import describe, graph_of, presets
from epsim.job.topology.cluster_layout import Layout
from epsim.job.topology.custom_wiring import Wiring
from epsim.job.topology.rank_placement import Topology


def describe_cluster(cluster: Cluster) -> Layout | Wiring:
    if cluster.topology is None:
        raise InputError(f"cluster.topology is missing. Give a file, or one of: {', '.join(presets())}.")
    return describe(cluster)


def widths_to_try(room: int, experts: int) -> list[int]:
    """Those of at most `room` ranks that divide the experts, widest first. One rank alone is no way out."""
    room = min(room, MAX_RANKS)
    if not experts:
        return [room, *(1 << power for power in range((room - 1).bit_length() - 1, 0, -1))]
    return [width for width in range(room, 1, -1) if experts % width == 0] or [1]


def assumptions(topology: Topology) -> tuple[Finding, ...]:
    if not topology.hosts.assumed:
        return ()
    message = "; ".join(topology.hosts.assumed)
    fix = "State those keys under [cluster], or add the listings that show them with `epsim inspect -o`."
    return (Finding(id="assumed-hardware", severity="warning", message=message, fix=fix),)


@lru_cache(maxsize=32)
def place_ranks(description: Layout | Wiring, ep: int, ranks_per_gpu: int) -> Topology:
    return Topology(graph_of(description, -(-ep // ranks_per_gpu)), ep, ranks_per_gpu=ranks_per_gpu)
