"""An all-gather that runs along the rails and then within each NVLink domain, so that no message changes rail."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.protocol import Background, Deadline, Flags, Program, Put, QueuePairs, Read, Signal, Wait, World


class AllGather:
    """An all-gather in two halves, `start` and `finish`, between which a rank may do other work.

    Each rank contributes `size_bytes`. If that is 0, the signals themselves carry the data.
    """

    def __init__(self, world: World, qps: QueuePairs, name: str, *, domain_size: int, size_bytes: int = 0) -> None:
        self._qps, self._size_bytes, self._domain_size = qps, size_bytes, domain_size
        self._ranks_by_domain = np.arange(world.topology.num_ranks).reshape(-1, domain_size)
        self._spans_domains = len(self._ranks_by_domain) > 1
        self._from_rail = world.flags(f"{name} of the rail", writers=self._rail_ranks)
        self._from_domain = world.flags(name, writers=self._domain_ranks)

    def start(self, rank: int) -> Program:
        """Sends this rank's contribution. Across domains, forwarding continues on another CUDA stream."""
        if self._spans_domains:
            yield from self._send(self._rail_ranks(rank), self._size_bytes, self._from_rail, rank // self._domain_size)
            yield Background(self._forward(rank))
        else:
            yield from self._send_to_domain(rank)

    def finish(self, rank: int, deadline: Deadline | None = None) -> Program:
        """Waits for every rank's contribution, and reads it."""
        yield Wait(self._from_domain, deadline=deadline)
        yield Read(self._from_domain, consume=True)

    def _forward(self, rank: int) -> Program:
        yield Wait(self._from_rail)
        yield Read(self._from_rail, consume=True)
        yield from self._send_to_domain(rank)

    def _send_to_domain(self, rank: int) -> Program:
        num_domains, domain_size = self._ranks_by_domain.shape
        return self._send(
            self._domain_ranks(rank), num_domains * self._size_bytes, self._from_domain, rank % domain_size
        )

    def _send(self, peers: Ints, size_bytes: int, flags: Flags, word: int) -> Program:
        if size_bytes:
            yield Put(self._qps, peers, size_bytes)
        yield Signal(self._qps, peers, flags, word)

    def _rail_ranks(self, rank: int) -> Ints:
        return self._ranks_by_domain[:, rank % self._domain_size]

    def _domain_ranks(self, rank: int) -> Ints:
        return self._ranks_by_domain[rank // self._domain_size, :]
