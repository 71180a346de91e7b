"""Shortest routes between ranks over one kind of wire, as arrays."""

from collections.abc import Iterator, Sequence
from itertools import islice, pairwise

import networkx as nx
import numpy as np

from epsim._util.arrays import Ints, sequence_numbers

_MAX_EQUAL_PATHS = 64


def along(graph: nx.DiGraph, devices: Sequence[str]) -> list[int]:
    return [graph[one][other]["link"] for one, other in pairwise(devices)]


def padded(routes: Sequence[Sequence[int]]) -> Ints:
    """Hops x routes, with link 0 as padding."""
    table = np.zeros((max(map(len, routes), default=0), len(routes)), np.int64)
    for index, route in enumerate(routes):
        table[: len(route), index] = route
    return table


class Plane:
    """A route is the source's way up to its first switch, a path between switches, and the target's way down.

    Only the paths between switches are searched for, so the cost does not grow with ranks squared.
    """

    def __init__(self, graph: nx.DiGraph, ports: Sequence[str], *, hash_seed: int | None = None) -> None:
        """`ports` names the device at which each rank joins `graph`; one that is not in it reaches nobody.

        Among equally short paths each pair takes one by a hash, given a seed. Else the target's port decides, as
        static routing does, which spreads an all-to-all evenly.
        """
        stubs = {
            port: switch
            for port in dict.fromkeys(ports)
            if port in graph and len(graph[port]) == 1 and len(graph[switch := next(iter(graph[port]))]) > 1
        }
        ways_up = [[port, stubs[port]] if port in stubs else [port] for port in ports]
        self._up = padded([along(graph, way) for way in ways_up])
        self._down = padded([along(graph, way[::-1]) for way in ways_up])

        core = nx.DiGraph()
        core.add_nodes_from(device for device in graph if device not in stubs)
        core.add_edges_from(edge for edge in graph.edges(data=True) if edge[0] in core and edge[1] in core)
        numbers = {entry: number for number, entry in enumerate(dict.fromkeys(way[-1] for way in ways_up))}
        self._entry = np.array([numbers[way[-1]] for way in ways_up])
        self._port, self._hash_seed = sequence_numbers(self._entry), hash_seed
        self._first_path = np.zeros((len(numbers), len(numbers)), np.int32)
        self._num_paths = np.ones_like(self._first_path)
        paths: list[list[int]] = [[]]
        p2p_groups = np.full(len(numbers), -1)
        for source in (entry for entry in numbers if entry in core):
            predecessors = nx.predecessor(core, source)
            targets = [device for device in predecessors if device in numbers]
            p2p_groups[numbers[source]] = min(numbers[target] for target in targets)
            for target in targets:
                equal = list(islice(_walk_back(predecessors, target), _MAX_EQUAL_PATHS))
                self._first_path[numbers[source], numbers[target]] = len(paths)
                self._num_paths[numbers[source], numbers[target]] = len(equal)
                paths += [along(core, path) for path in equal]
        self._paths = padded(paths)
        alone = len(numbers) + np.arange(len(ports))
        self.island: Ints = np.where(p2p_groups[self._entry] < 0, alone, p2p_groups[self._entry])
        """Equal for the ranks that can reach each other."""

    @property
    def access(self) -> tuple[Ints, Ints]:
        """Each rank's way up to its first switch, and back down. Every route of the rank takes one of them."""
        return self._up, self._down

    def routes(self, sources: Ints, targets: Ints) -> Ints:
        """Hops x pairs."""
        entries = self._entry[sources], self._entry[targets]
        choice = self._port[targets] if self._hash_seed is None else _hash(sources, targets, self._hash_seed)
        path = self._first_path[entries] + choice % self._num_paths[entries]
        return np.vstack([self._up.take(sources, 1), self._paths.take(path, 1), self._down.take(targets, 1)])


def _hash(sources: Ints, targets: Ints, seed: int) -> Ints:
    mixed = (sources << 16 | targets).astype(np.uint64) + np.uint64(seed << 32 & 2**64 - 1)
    for _ in range(3):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(33)).astype(np.int64)


def _walk_back(predecessors: dict[str, list[str]], target: str) -> Iterator[list[str]]:
    if not predecessors[target]:
        yield [target]
    for before in predecessors[target]:
        for path in _walk_back(predecessors, before):
            yield [*path, target]
