"""Finds the shortest routes between ranks over one kind of link, and stores them as arrays of link numbers."""

from collections.abc import Iterator, Sequence
from copy import copy
from itertools import islice, pairwise, zip_longest
from typing import Self

import networkx as nx
import numpy as np

from epsim._util.arrays import Ints, sequence_numbers

_MAX_EQUAL_COST_PATHS = 64


def links_along(graph: nx.DiGraph, devices: Sequence[str]) -> list[int]:
    """Returns the numbers of the links that lead through `devices` in order."""
    return [graph.get_edge_data(source, target)["link"] for source, target in pairwise(devices)]


def pad_routes(routes: Sequence[Sequence[int]]) -> Ints:
    """Returns the routes as an array of hops x routes, in which the shorter routes are padded with link 0."""
    hops = list(zip_longest(*routes, fillvalue=0))
    return np.array(hops, np.int64).reshape(len(hops), len(routes))


def replace_routes(table: Ints, columns: Ints, routes: Ints) -> Ints:
    """Writes `routes` into these columns of `table`, and returns it, or a copy with more hops if they need more."""
    if len(routes) > len(table):
        table = np.concatenate([table, np.zeros((len(routes) - len(table), table.shape[1]), np.int64)])
    table[: len(routes), columns] = routes
    table[len(routes) :, columns] = 0
    return table


class RouteTable:
    """The shortest routes between all ranks over NVLink, PCIe or the network.

    A route has three parts: the source's uplink to its edge switch, a path between edge switches, and the target's
    downlink. Only the paths between edge switches are searched for, so the cost does not grow with the square of the
    number of ranks. An endpoint that is not attached to exactly one switch counts as its own edge switch.
    """

    def __init__(self, graph: nx.DiGraph, endpoints: Sequence[str], *, ecmp_seed: int | None = None) -> None:
        """`endpoints` names each rank's GPU or NIC. A rank whose endpoint is not in `graph` reaches no other rank.

        With `ecmp_seed`, a hash of the two ranks chooses among equally short paths. Without it, the target's port on
        its edge switch chooses, as in static routing, which spreads an all-to-all evenly.
        """
        neighbours = dict(graph.adjacency())
        switch_of_endpoint = {
            endpoint: switch
            for endpoint in dict.fromkeys(endpoints)
            if len(neighbours.get(endpoint, ())) == 1
            and len(neighbours[switch := next(iter(neighbours[endpoint]))]) > 1
        }
        paths_up = [[name, switch_of_endpoint[name]] if name in switch_of_endpoint else [name] for name in endpoints]
        self.uplinks = pad_routes([links_along(graph, path) for path in paths_up])
        """Each rank's link to its edge switch, as hops x ranks. Every route from the rank starts with it."""
        self.downlinks = pad_routes([links_along(graph, path[::-1]) for path in paths_up])
        """Each rank's link from its edge switch, as hops x ranks. Every route to the rank ends with it."""

        core = nx.DiGraph()
        core.add_nodes_from(device for device in graph if device not in switch_of_endpoint)
        core.add_edges_from(
            [(one, other) for one in core for other in neighbours[one] if other not in switch_of_endpoint]
        )
        switch_index = {name: index for index, name in enumerate(dict.fromkeys(path[-1] for path in paths_up))}
        self._edge_switch = np.array([switch_index[path[-1]] for path in paths_up])
        self._port, self._ecmp_seed = sequence_numbers(self._edge_switch), ecmp_seed

        # The paths between two edge switches are `_num_paths` consecutive columns of `_paths`, from `_first_path`.
        self._first_path = np.zeros((len(switch_index), len(switch_index)), np.int64)
        self._num_paths = np.ones_like(self._first_path)
        paths: list[list[int]] = [[]]
        switch_component = np.full(len(switch_index), -1)
        for source in (name for name in switch_index if name in core):
            predecessors = nx.predecessor(core, source)
            targets = [device for device in predecessors if device in switch_index]
            switch_component[switch_index[source]] = min(switch_index[target] for target in targets)
            for target in targets:
                equal_cost = list(islice(_shortest_paths_to(predecessors, target), _MAX_EQUAL_COST_PATHS))
                self._first_path[switch_index[source], switch_index[target]] = len(paths)
                self._num_paths[switch_index[source], switch_index[target]] = len(equal_cost)
                paths += [links_along(graph, path) for path in equal_cost]
        self._paths = pad_routes(paths)
        self._has_equal_cost_paths = bool((self._num_paths > 1).any())

        component = switch_component[self._edge_switch]
        unique_labels = len(switch_index) + np.arange(len(endpoints))
        self.component: Ints = np.where(component < 0, unique_labels, component)
        """A label for each rank's connected component. Ranks with the same label can reach each other."""

    def extended(self, before: Ints, after: Ints) -> Self:
        """Returns a table whose routes start with `before` of the source and end with `after` of the target.

        Both are hops x ranks.
        """
        table = copy(self)
        table.uplinks, table.downlinks = np.vstack([before, self.uplinks]), np.vstack([self.downlinks, after])
        return table

    def routes(self, sources: Ints, targets: Ints) -> Ints:
        """Returns the link numbers from each source rank to its target rank, as hops x pairs."""
        first_inner, first_down = len(self.uplinks), len(self.uplinks) + len(self._paths)
        table = np.empty((first_down + len(self.downlinks), len(sources)), np.int64)
        # In its default mode, `take` writes to a temporary array and copies that to `out`.
        self.uplinks.take(sources, 1, table[:first_inner], "clip")
        if len(self._paths):
            self._paths.take(self._choose_paths(sources, targets), 1, table[first_inner:first_down], "clip")
        self.downlinks.take(targets, 1, table[first_down:], "clip")
        return table

    def _choose_paths(self, sources: Ints, targets: Ints) -> Ints:
        """Returns the column of `_paths` that leads from each source's edge switch to its target's."""
        switch_pairs = self._edge_switch[sources]
        switch_pairs *= len(self._first_path)
        switch_pairs += self._edge_switch[targets]
        paths = self._first_path.take(switch_pairs)
        if self._has_equal_cost_paths:
            choice = self._port[targets] if self._ecmp_seed is None else _ecmp_hash(sources, targets, self._ecmp_seed)
            paths += choice % self._num_paths.take(switch_pairs)
        return paths


def _ecmp_hash(sources: Ints, targets: Ints, seed: int) -> Ints:
    mixed = (sources << 16 | targets).astype(np.uint64) + np.uint64(seed << 32 & 2**64 - 1)
    for _ in range(3):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(33)).astype(np.int64)


def _shortest_paths_to(predecessors: dict[str, list[str]], target: str) -> Iterator[list[str]]:
    """Yields every shortest path to `target` from the source that `nx.predecessor` searched from."""
    if not predecessors[target]:
        yield [target]
    for previous in predecessors[target]:
        for path in _shortest_paths_to(predecessors, previous):
            yield [*path, target]
