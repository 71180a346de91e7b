"""Barriers. Like all collectives they pair by position: a rank's nth on a group meets its peers' nth."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.errors import InputError
from epsim.engine.devices.queue_pairs import Devices
from epsim.engine.simpy_events import call_at


@dataclass(eq=False)
class BarrierState:
    ranks: Sequence[int]
    passed: simpy.Event
    arrivals: dict[int, str] = field(default_factory=dict)
    """The name of the barrier that each rank came to."""
    failure: tuple[str, str] | None = None
    """Why it cannot pass though all have come: a finding's id and line."""


class Barriers:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._entered = Counter[tuple[Sequence[int], str, int]]()
        self._barriers: dict[tuple[Sequence[int], str, int], BarrierState] = {}

    def enter(
        self,
        rank: int,
        ranks: Sequence[int],
        name: str,
        cost_us: float | None,
        *,
        communicator: str = "",
        peer_atomics: bool = False,
    ) -> BarrierState:
        """All leave `cost_us` after the last one's signal could reach the farthest; with None, at once."""
        env, key = self._devices.env, (ranks, communicator, self._entered[ranks, communicator, rank])
        if rank not in ranks:
            raise InputError(f"rank {rank} enters the barrier {name!r}, whose ranks are {ranks}")
        if ranks[-1] >= (num_ranks := self._devices.topology.num_ranks):
            raise InputError(f"the barrier {name!r} is for rank {ranks[-1]}, and the ranks are 0 to {num_ranks - 1}")
        self._entered[ranks, communicator, rank] += 1
        if key not in self._barriers:
            self._barriers[key] = BarrierState(ranks, env.event())
        barrier = self._barriers[key]
        barrier.arrivals[rank] = name
        if len(barrier.arrivals) == len(ranks) and len(set(barrier.arrivals.values())) == 1:
            del self._barriers[key]
            delay_us = 0.0 if cost_us is None else cost_us + self._signal_all(barrier, rank, peer_atomics)
            if not barrier.failure:
                call_at(env, env.now + delay_us, barrier.passed.succeed)
        return barrier

    def _signal_all(self, barrier: BarrierState, last: int, peer_atomics: bool) -> float:
        """The longest latency between the `last` rank to come and the others."""
        topology, network, members = self._devices.topology, self._devices.network, np.array(barrier.ranks)
        sources = np.concatenate([np.full(len(members), last), members])
        targets = np.roll(sources, len(members))
        links = topology.routes(sources, targets, topology.peer_domain[sources] != topology.peer_domain[targets])
        stoppers = network.enter(sources, targets, links, np.zeros(len(sources)))
        over_pcie = members[topology.nvlink_domain[members] != topology.nvlink_domain[members[0]]]
        if stoppers.any():
            first = stoppers.argmax()
            barrier.failure = "link-cut", network.cut_line(stoppers[first], sources[first], targets[first])
        elif peer_atomics and len(over_pcie):
            barrier.failure = (
                "peer-atomic-lost",
                f"{barrier.arrivals[last]} adds to peers' memory atomically, but ranks {members[0]} and {over_pcie[0]}"
                " are joined by PCIe, which has no native atomics. Sooner or later an update is lost, and the count"
                " never completes",
            )
        return float(topology.links.latency_us[links].sum(axis=0).max())
