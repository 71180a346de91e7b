"""The routes of tokens that cross the network along a rail and are then forwarded within the node."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.workload.token_routing import Routing
from epsim.protocol import Buffer, Cargo, Legs


@dataclass(frozen=True, eq=False)
class Rails:
    """A token crosses the network once for each node, to the rank on its own rail, which hands it on to each rank.

    Legs point as in dispatch. A lane is all that one rank sends to one node.
    """

    routing: Routing
    ranks_per_node: int

    @cached_property
    def scale_out_legs(self) -> Legs:
        """From each rank to its forwarder on each node."""
        counts = self.routing.node_counts(self.ranks_per_node)
        source, node = np.nonzero(counts)
        return Legs(np.arange(len(source)), source, self._forwarder(source, node), counts[source, node])

    @cached_property
    def unsummed_scale_out_legs(self) -> Legs:
        """The trunks, carrying every rank's copy of a token."""
        return replace(
            self.scale_out_legs, tokens=np.bincount(self.scale_up_legs.lane, self.scale_up_legs.tokens).astype(np.int64)
        )

    @cached_property
    def scale_up_legs(self) -> Legs:
        """From each forwarder to the ranks of its node."""
        counts = self.routing.per_rank.counts
        source, target = np.nonzero(counts)
        node = target // self.ranks_per_node
        lanes = _numbered(self.routing.node_counts(self.ranks_per_node))
        return Legs(lanes[source, node], self._forwarder(source, node), target, counts[source, target])

    def dispatched(self, buffer: Buffer) -> Cargo:
        return Cargo(buffer, self.routing.per_rank.ids, self._branch_of_copy)

    def combined(self, buffer: Buffer) -> Cargo:
        """A node's copies of a token come home as one sum."""
        return Cargo(buffer, self.routing.per_rank.ids, self._trunk_of_copy)

    @cached_property
    def _branch_of_copy(self) -> Ints:
        return self.routing.per_rank.look_up(_numbered(self.routing.per_rank.counts))

    @cached_property
    def _trunk_of_copy(self) -> Ints:
        return self.scale_up_legs.lane[self._branch_of_copy]

    def _forwarder(self, source: Ints, node: Ints) -> Ints:
        return node * self.ranks_per_node + source % self.ranks_per_node


@lru_cache(maxsize=2)
def rails(routing: Routing, ranks_per_node: int) -> Rails:
    return Rails(routing, ranks_per_node)


def direct(routing: Routing) -> Rails:
    """With one rank to a node, the trunks go straight to each rank, and there is nothing to forward."""
    return rails(routing, 1)


def _numbered(counts: Ints) -> Ints:
    """The index of each element among those that are not zero."""
    return np.cumsum(counts > 0).reshape(counts.shape) - 1
