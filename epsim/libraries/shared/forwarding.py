"""Pieces that several libraries' programs share: a copy of each token per rank, sent directly or along the rails."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from epsim._util.arrays import Ints
from epsim.job.constants import STRAGGLE_US
from epsim.job.job import AnyJob
from epsim.job.workload.token_copies import Copies
from epsim.job.workload.token_routing import Routing
from epsim.protocol import Buffer, Cargo, Legs, Limit, Put, QueuePairs


def straggle_us(job: AnyJob) -> float:
    """Ranks never start quite together, and a kernel that hears from all of them waits for the last."""
    return job.constant(STRAGGLE_US) * math.log2(job.workload.ep)


def sm_limit(name: str, num_sms: int, token_bytes: float, *, token_us: float) -> Limit:
    """SMs that each take `token_us` to move a token."""
    return Limit(name, num_sms * token_bytes / token_us / 1e3)


def copy_us(size_bytes: float, gbytes_s: float) -> float:
    return size_bytes / gbytes_s / 1e3


def put_copies(
    qps: QueuePairs, copies: Copies, rank: int, token_bytes: int, buffer: Buffer, limit: Limit | None, *, back: bool
) -> Put:
    """All that a rank dispatches, or sends `back` in combine, as one message to each peer."""
    ids = copies.held_by[rank] if back else copies.sent_by[rank]
    counts = copies.counts[:, rank] if back else copies.counts[rank]
    cargo = Cargo(buffer, ids, (copies.source if back else copies.target)[ids])
    return Put(qps, np.arange(copies.num_ranks), counts * token_bytes, cargo=cargo, limit=limit)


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
