"""Shortens each route to two hops, since the solver's time grows with the number of flows times their hops.

An all-to-all has a flow for each pair of ranks, but few different halves of routes: the first half leads from a rank
up into the network, and the second half down to a rank. Each half becomes one of the `LinkGroups`.
"""

from collections.abc import Callable

import numpy as np

from epsim._util.arrays import Ints, find_distinct_columns, true_indices
from epsim.fabric.flow_paths import NO_LINK, FlowPaths, LinkGroups


class HalfRoutes:
    """Gives each half of a route a link, and the same link whenever it sees that half again."""

    def __init__(self, add_links: Callable[[int], Ints]) -> None:
        """`add_links` returns that many new links of infinite capacity."""
        self._add_links = add_links
        self.groups = LinkGroups(np.zeros(0, np.int64), np.zeros((0, 0), np.int64))
        """All halves so far."""

    def shorten(self, paths: FlowPaths) -> FlowPaths:
        """Returns the same paths with two hops in place of the leading ones whose weights are all 1."""
        links, weights = paths.links, paths.weights
        num_hops = len(links) if weights is None else int((weights == 1).all(axis=1).cumprod().sum())
        if num_hops <= 2:
            return paths
        halves = [self._find_links(half) for half in _split_in_halves(links[:num_hops])]
        weights = None if weights is None else weights[num_hops - 2 :]
        return FlowPaths(np.array([*halves, *links[num_hops:]]), weights, self.groups)

    def _find_links(self, halves: Ints) -> Ints:
        """Returns the link of each column, and adds those that are new."""
        known, num_flows = self.groups, halves.shape[1]
        table = FlowPaths.concatenate([FlowPaths(halves), FlowPaths(known.members)]).links
        examples, example_by_column = find_distinct_columns(table)
        # An example is the last of its kind, so it is a known half if there is one.
        num_new = len(true_indices(examples < num_flows))
        links = np.concatenate([self._add_links(num_new), known.links])
        if num_new:
            self.groups = LinkGroups(links, table.take(examples, axis=1))
        return links.take(example_by_column[:num_flows])


def _split_in_halves(routes: Ints) -> list[Ints]:
    """Splits routes that are padded at their end. The second half of a short route gets its last link."""
    first, second = np.array_split(routes.copy(), 2)
    short = true_indices(second.max(axis=0) == NO_LINK)
    last_hops = len(first) - 1 - (first.take(short, axis=1)[::-1] != NO_LINK).argmax(axis=0)
    second[0, short], first[last_hops, short] = first[last_hops, short], NO_LINK
    return [first, second]
