"""Barriers. Like all collectives they pair by position: a rank's nth on a group meets its peers' nth."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim.engine.clock import call_at
from epsim.topology.placement import Topology


@dataclass(eq=False)
class Meeting:
    ranks: range
    passed: simpy.Event
    arrivals: dict[int, str] = field(default_factory=dict)
    """The name of the barrier that each rank came to."""
    lost_update: tuple[int, int] | None = None
    """Two ranks between which an atomic was not atomic."""


class Barriers:
    def __init__(self, env: simpy.Environment, topology: Topology) -> None:
        self._env, self._topology = env, topology
        self._entered = Counter[tuple[range, int]]()
        self._meetings: dict[tuple[range, int], Meeting] = {}

    def enter(
        self, rank: int, ranks: range, name: str, cost_us: float | None, *, peer_atomics: bool = False
    ) -> Meeting:
        """All leave `cost_us` after the last one's signal could reach the farthest; with None, at once."""
        key = ranks, self._entered[ranks, rank]
        self._entered[ranks, rank] += 1
        if key not in self._meetings:
            self._meetings[key] = Meeting(ranks, self._env.event())
        meeting = self._meetings[key]
        meeting.arrivals[rank] = name
        if len(meeting.arrivals) == len(ranks) and len(set(meeting.arrivals.values())) == 1:
            del self._meetings[key]
            members, domain = np.array(ranks), self._topology.nvlink_domain
            if peer_atomics and len(over_pcie := members[domain[members] != domain[ranks[0]]]):
                meeting.lost_update = ranks[0], int(over_pcie[0])
            else:
                delay_us = 0.0 if cost_us is None else self._topology.farthest_us(rank, members) + cost_us
                call_at(self._env, self._env.now + delay_us, meeting.passed.succeed)
        return meeting
