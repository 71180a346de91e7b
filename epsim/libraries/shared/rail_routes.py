"""The routes of tokens that cross the network along a rail and are then forwarded within the node."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.workload.token_copies import TokenCopies
from epsim.job.workload.token_routing import TokenRouting
from epsim.libraries.shared.token_areas import TokenArea
from epsim.protocol import Legs, Payload


@dataclass(frozen=True, eq=False)
class RailRoutes:
    """The legs of a routing in which a token crosses the network once per destination node.

    The token goes to the rank on its sender's rail, called the forwarder, which passes it on to the ranks of that node.
    Legs point in the direction of dispatch. A lane is all the tokens that one rank sends to one node.
    """

    routing: TokenRouting
    ranks_per_node: int

    @cached_property
    def scale_out_legs(self) -> Legs:
        """The legs from each rank to its forwarder on each node."""
        counts = self.routing.node_counts(self.ranks_per_node)
        source, node = np.nonzero(counts)
        return Legs(np.arange(len(source)), source, self._forwarder(source, node), counts[source, node])

    @cached_property
    def unsummed_scale_out_legs(self) -> Legs:
        """The scale-out legs for a combine in which the forwarder returns every rank's copy without summing them."""
        copies_per_lane = np.bincount(self.scale_up_legs.lane, self.scale_up_legs.tokens).astype(np.int64)
        return replace(self.scale_out_legs, tokens=copies_per_lane)

    @cached_property
    def scale_up_legs(self) -> Legs:
        """The legs from each forwarder to the ranks of its node."""
        counts = self.routing.per_rank.counts
        source, target = np.nonzero(counts)
        node = target // self.ranks_per_node
        lanes = _nonzero_indices(self.routing.node_counts(self.ranks_per_node))
        return Legs(lanes[source, node], self._forwarder(source, node), target, counts[source, target])

    def dispatch_payload(self, area: TokenArea, copies: TokenCopies) -> Payload:
        """Returns the payload of dispatch, in which each copy arrives on its scale-up leg."""
        return area.payload(copies.ids, _scale_up_legs_of(copies))

    def combine_payload(self, area: TokenArea, copies: TokenCopies) -> Payload:
        """Returns the payload of combine, in which a node's copies of a token return as one sum on a scale-out leg."""
        return area.payload(copies.ids, self.scale_up_legs.lane[_scale_up_legs_of(copies)])

    def _forwarder(self, source: Ints, node: Ints) -> Ints:
        return node * self.ranks_per_node + source % self.ranks_per_node


@lru_cache(maxsize=2)
def forwarded_routes(routing: TokenRouting, ranks_per_node: int) -> RailRoutes:
    """Returns the routes with forwarding. They are cached, because dispatch and combine use the same ones."""
    return RailRoutes(routing, ranks_per_node)


def direct_routes(routing: TokenRouting) -> RailRoutes:
    """Returns routes with no forwarding. Each rank counts as a node, so the scale-out legs go straight to it."""
    return forwarded_routes(routing, 1)


def _scale_up_legs_of(copies: TokenCopies) -> Ints:
    return _nonzero_indices(copies.counts)[copies.source, copies.target]


def _nonzero_indices(counts: Ints) -> Ints:
    """Returns, for each nonzero element of `counts`, its index among the nonzero elements."""
    return np.cumsum(counts > 0).reshape(counts.shape) - 1
