"""How many NICs a rank uses, and how its writes are spread over them."""

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.job.topology.path_choice import nics_by_node
from epsim.libraries.pplx.options_and_features import PplxJob


def uses_libfabric(job: PplxJob) -> bool:
    """Returns whether the NICs are driven through libfabric, as EFA's unordered ones are, and not through verbs."""
    return not job.topology.network.ordered_delivery


def supported_nic_counts(job: PplxJob) -> tuple[int, ...]:
    return (1, 2, 4) if uses_libfabric(job) else (1, 2)


def nics_per_gpu(job: PplxJob) -> int:
    """Returns the fewest NICs that any rank's GPU has to itself. GPUs never share one, so this may be 0."""
    cluster = job.topology.cluster
    nics = nics_by_node(cluster)
    gpus = np.bincount([data["node"] for _, data in cluster.nodes(data=True) if data["kind"] == "gpu"])
    return min(len(nics.get(node, ())) // int(gpus[node]) for node in set(job.topology.node.tolist()))


def nics_in_use(job: PplxJob) -> int:
    """Returns the number of NICs that a rank uses. Asking for more than its GPU has is no error."""
    return min(job.options.nets_per_gpu, nics_per_gpu(job))


def remote_peers(rank: int, num_ranks: int, node_size: int) -> Ints:
    """Returns the ranks of the other nodes in the order in which the worker lists them, from the next node on."""
    return (rank - rank % node_size + np.arange(node_size, num_ranks)) % num_ranks


def first_round_nic_multiples(tokens: Ints, node_size: int, num_nics: int) -> Floats:
    """Returns the rate of each rank's first round, as a multiple of one NIC's. `tokens` is sources x targets.

    That round cuts the list of peers into one run per NIC, and a write arrives on the NIC of the same index. All ranks
    of a node have the same list, so with two nodes a rank receives everything on one NIC. A rank's round is taken to
    last as long as the busiest NIC at either end needs.
    """
    num_ranks = len(tokens)
    sources = np.arange(num_ranks)[:, np.newaxis]
    peers = np.array([remote_peers(rank, num_ranks, node_size) for rank in range(num_ranks)])
    nics = np.arange(num_nics).repeat([len(run) for run in np.array_split(peers[0], num_nics)])
    written = tokens[sources, peers]
    sent, received = np.zeros((2, num_ranks, num_nics))
    np.add.at(sent, (sources, nics), written)
    np.add.at(received, (peers, nics), written)
    busiest = np.maximum(sent.max(axis=1), (received[peers, nics] * (written > 0)).max(axis=1, initial=0))
    return np.asarray(np.maximum(written.sum(axis=1), 1) / np.maximum(busiest, 1))
