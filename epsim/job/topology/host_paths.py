"""The paths inside a node: from each GPU to its NIC, and between two GPUs through shared host memory."""

from collections import Counter
from collections.abc import Sequence

import networkx as nx
import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim.job.topology.link_table import LinkTable
from epsim.job.topology.path_choice import P2pReach, PathChoice, nics_by_node
from epsim.job.topology.shortest_routes import links_along, pad_routes


def paths_to_nics(
    graph: nx.DiGraph, pcie: nx.DiGraph, gpus: Sequence[str], choice: PathChoice, *, is_staged: bool
) -> list[list[str]]:
    """Returns, for each rank, the devices from its GPU to the NIC that it chooses, or none if it can use no NIC.

    If `is_staged`, the path leads through the memory of the NIC's socket.
    """
    node_nics, ranks_per_nic = nics_by_node(graph), Counter[str]()
    usable = None if choice.stripes_over_nics else choice.usable_nics  # A striped graph has only the usable NICs.
    chosen_paths: list[list[str]] = []
    first_rank_of_node: dict[int, int] = {}
    for rank, gpu in enumerate(gpus):
        paths, node = nx.single_source_shortest_path(pcie, gpu) if gpu in pcie else {}, graph.nodes[gpu]["node"]
        nics = [
            nic
            for index, nic in enumerate(node_nics.get(node, ()))
            if nic in paths and (usable is None or index in usable)
        ]
        if not nics:
            chosen_paths.append([])
            continue
        match choice.nic_choice:
            case "nearest_least_used":
                chosen = min(nics, key=lambda nic: (len(paths[nic]), ranks_per_nic[nic]))
            case "nearest_first":
                chosen = min(nics, key=lambda nic: len(paths[nic]))
            case "by_local_rank":
                local_rank = rank - first_rank_of_node.setdefault(node, rank)
                chosen = nics[local_rank % len(nics)]
            case "first":
                chosen = nics[0]
        ranks_per_nic[chosen] += 1
        is_direct = not is_staged or any(graph.nodes[device]["kind"] == "socket" for device in paths[chosen])
        to_socket = [chosen] if is_direct else _path_to_socket(graph, pcie, chosen)
        chosen_paths.append(paths[to_socket[-1]] + to_socket[-2::-1])
    return chosen_paths


def _path_to_socket(graph: nx.DiGraph, pcie: nx.DiGraph, device: str) -> list[str]:
    """Returns the devices up to the nearest CPU socket, or the device alone if the graph shows no socket."""
    paths = nx.single_source_shortest_path(pcie, device) if device in pcie else {}
    return next((path for name, path in paths.items() if graph.nodes[name]["kind"] == "socket"), [device])


class SharedMemoryRoutes:
    """The routes through a node's shared memory, for the GPUs that are too far apart for peer-to-peer access.

    A byte goes up the sender's PCIe links and down the receiver's. All of a node's such traffic shares one more link,
    which stands for the root complexes, the memory and the link between the sockets.
    """

    def __init__(self, graph: nx.DiGraph, links: LinkTable, gpus: Sequence[str], reach: P2pReach, tree: Ints) -> None:
        """Ranks have the same label in `tree` if PCIe connects them."""
        pcie = links.wires["pcie"]
        paths = [_path_to_socket(graph, pcie, gpu) for gpu in gpus]
        self._up = pad_routes([links_along(pcie, path) for path in paths])
        self._down = pad_routes([links_along(pcie, path[::-1]) for path in paths])
        self._memory = np.array([links.shared_memory[graph.nodes[gpu]["node"]] for gpu in gpus])
        if reach in ("none", "nvlink"):
            self._p2p_group = np.unique(gpus, return_inverse=True)[1]
        elif reach == "node":
            self._p2p_group = tree
        else:
            # Without a socket in the graph, all of a PCIe tree is below the CPU.
            tops = [
                path[-2 if reach == "switch" else -1] if len(path) > 1 else str(label)
                for path, label in zip(paths, tree.tolist(), strict=True)
            ]
            self._p2p_group = np.unique(tops, return_inverse=True)[1]

    def is_beyond_p2p(self, sources: Ints, targets: Ints) -> Bools:
        return np.asarray(self._p2p_group[sources] != self._p2p_group[targets])

    def routes(self, sources: Ints, targets: Ints) -> Ints:
        """Returns the link numbers from each source rank to its target rank, as hops x pairs."""
        return np.vstack([self._up.take(sources, 1), self._memory[targets], self._down.take(targets, 1)])
