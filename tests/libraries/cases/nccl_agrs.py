"""What the tests that hold for every library need to know about nccl-agrs."""

from tests.libraries.cases.nccl import KNOWN_BUG_BOUNDARIES, TRANSPORT_BOUNDARIES
from tests.libraries.rule_boundaries import EXPERTS_DIVIDE, boundary, cluster
from tests.libraries.token_counts import ProgramCase


def one_ring(job, phase):
    """With one NIC per node, each rank sends the tokens of all other ranks but one to its neighbour.

    The ring enters the nodes at GPU 0 and GPU 1 in turn, and leaves each at the other.
    """
    ep = job.workload.ep
    orders = [0, *range(7, 0, -1)], [*range(1, 8), 0]
    ring = [8 * node + gpu for node in range(ep // 8) for gpu in orders[node % 2]] if ep > 8 else range(ep)
    for source, target in zip(ring, [*ring[1:], ring[0]], strict=True):
        yield from [(source, target, source // 8 != target // 8)] * ((ep - 1) * job.workload.tokens)


def _case(**keys):
    return ProgramCase({"mode": "normal", "nics_per_node": 1, "env": {"NCCL_PROTO": "Simple"}} | keys, one_ring)


def _no_lower_bound(job, phase):
    return ()


def _case_of_many_rings(**keys):
    """`test_nccl_agrs.py` checks how the rings share the bytes. Here they only must not exceed LL's."""
    return ProgramCase(
        {"mode": "normal", **keys},
        _no_lower_bound,
        extra_call_bytes=lambda shape: 2 * (shape.ep - 1) * shape.tokens * (2 * shape.hidden + 8 * shape.topk),
    )


PROGRAMS = {
    "agrs": _case(),
    "agrs-shared-memory": _case(topology="l40s-pcie"),
    "agrs-tcp": _case(topology="h100-no-nic", nics_per_node=0),
    "agrs-efa": _case_of_many_rings(topology="aws-p5en"),
    "agrs-amd": _case_of_many_rings(topology="mi300x-roce"),
}

SMALL_JOBS = {"agrs": {"ep": 4, "tokens": 8}}

_ONLY_TIME = "it stands for the latency of the steps in a timed run, and orders nothing that the FIFOs do not"
EQUIVALENT = {
    ("agrs",): {"dispatch: barrier all_gather #1": _ONLY_TIME, "combine: barrier reduce_scatter #1": _ONLY_TIME}
}


def _without_spines(*, swapped_rails):
    """Returns two nodes, of which the second may have its NICs plugged into the leaves in the opposite order."""
    graph = cluster(nodes=2, without=["spine"])
    names = {f"node1/nic{rail}": f"node1/nic{7 - rail}" for rail in range(8 if swapped_rails else 0)}
    for nic, other in names.items():
        link = graph[nic][leaf := f"leaf{nic[-1]}"]
        graph.remove_edges_from([(nic, leaf), (leaf, nic)])
        graph.add_edges_from([(nic, f"leaf{other[-1]}", link), (f"leaf{other[-1]}", nic, link)])
    return graph


BOUNDARIES = {
    ("Transports",): TRANSPORT_BOUNDARIES,
    ("Calls",): [
        boundary(
            "no-route-to-peer",
            "topology",
            _without_spines(swapped_rails=False),
            _without_spines(swapped_rails=True),
            ep=16,
        ),
        EXPERTS_DIVIDE,
        # Each of 8 ranks' tokens takes 14400 bytes as gathered and 14336 as a partial sum, and its own takes 14336.
        boundary("out-of-gpu-memory", "tokens", 351723, 351724),
    ],
    ("Known bugs",): KNOWN_BUG_BOUNDARIES,
}
