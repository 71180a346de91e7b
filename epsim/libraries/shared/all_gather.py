"""An all-gather along the rails and then within each domain, so that nothing crosses from one rail to another."""

import numpy as np

from epsim._util.arrays import Ints
from epsim.protocol import Background, Deadline, Flags, Program, Put, QueuePairs, Read, Signal, Wait, World


class AllGather:
    """Each rank gives `size_bytes`; with none, the signals are the data. Other work may come between the two halves."""

    def __init__(self, world: World, qps: QueuePairs, name: str, *, domain_size: int, size_bytes: int = 0) -> None:
        self._qps, self._size_bytes = qps, size_bytes
        self._grid = np.arange(world.topology.num_ranks).reshape(-1, domain_size)
        self._several = len(self._grid) > 1
        self._from_rail = world.flags(f"{name} of the rail", writers=self._rail)
        self._from_domain = world.flags(name, writers=self._domain)

    def start(self, rank: int) -> Program:
        if self._several:
            yield from self._send(self._rail(rank), self._size_bytes, self._from_rail, rank // self._grid.shape[1])
            yield Background(self._forward(rank))
        else:
            yield from self._share(rank)

    def finish(self, rank: int, deadline: Deadline | None = None) -> Program:
        yield Wait(self._from_domain, deadline=deadline)
        yield Read(self._from_domain, consume=True)

    def _forward(self, rank: int) -> Program:
        yield Wait(self._from_rail)
        yield Read(self._from_rail, consume=True)
        yield from self._share(rank)

    def _share(self, rank: int) -> Program:
        num_domains, domain_size = self._grid.shape
        return self._send(self._domain(rank), num_domains * self._size_bytes, self._from_domain, rank % domain_size)

    def _send(self, peers: Ints, size_bytes: int, flags: Flags, word: int) -> Program:
        if size_bytes:
            yield Put(self._qps, peers, size_bytes)
        yield Signal(self._qps, peers, flags, word)

    def _rail(self, rank: int) -> Ints:
        return self._grid[:, rank % self._grid.shape[1]]

    def _domain(self, rank: int) -> Ints:
        return self._grid[rank // self._grid.shape[1], :]
