"""The scenario's cluster, with its ranks in place."""

from functools import lru_cache

from epsim.errors import InputError
from epsim.result import Finding
from epsim.scenario import MAX_RANKS, Cluster
from epsim.topology.custom import Wiring
from epsim.topology.graphs import describe, graph_of, presets
from epsim.topology.layout import Layout
from epsim.topology.placement import Topology


def place_ranks(cluster: Cluster, ep: int | None, experts: int) -> Topology:
    """Without `ep`, the widest that fits the cluster and divides the experts."""
    if cluster.topology is None:
        raise InputError(f"cluster.topology is missing. Give a file, or one of: {', '.join(presets())}.")
    description, ranks_per_gpu = describe(cluster), cluster.ranks_per_gpu or 1
    if ep is None:
        room = min(description.num_gpus * ranks_per_gpu, MAX_RANKS)
        ep = max((width for width in range(1, room + 1) if experts % width == 0), default=1)
    return _topology(description, ep, ranks_per_gpu)


def assumptions(topology: Topology) -> tuple[Finding, ...]:
    if not topology.hosts.assumed:
        return ()
    message = "; ".join(topology.hosts.assumed)
    fix = "State those keys under [cluster], or add the listings that show them with `epsim inspect -o`."
    return (Finding(id="assumed-hardware", severity="warning", message=message, fix=fix),)


@lru_cache(maxsize=32)
def _topology(description: Layout | Wiring, ep: int, ranks_per_gpu: int) -> Topology:
    return Topology(graph_of(description, -(-ep // ranks_per_gpu)), ep, ranks_per_gpu=ranks_per_gpu)
