"""Barriers. Like all collectives they are matched by order: a rank's nth barrier on a group meets its peers' nth."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.errors import InputError
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.known_failures import PEER_ATOMIC_LOST, KnownFailure, describe_lost_peer_atomic
from epsim.engine.simpy_events import call_at


@dataclass(frozen=True, slots=True)
class DeviceFailure:
    """The reason why a barrier or a pipeline cannot finish, although every rank has joined it."""

    finding_id: str
    lines: Sequence[str]
    """The lines of the finding's message."""
    known_failure: KnownFailure | None = None
    """This is set if the failure was looked up and not simulated."""


@dataclass(eq=False)
class BarrierState:
    """One barrier that at least one rank has entered."""

    ranks: Sequence[int]
    passed: simpy.Event
    arrivals: dict[int, str] = field(default_factory=dict)
    """By rank, the name of the barrier that it entered. The barrier passes only if all names are the same."""
    failure: DeviceFailure | None = None


class Barriers:
    """Matches the barriers that the ranks of one run enter."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._num_entered = Counter[tuple[Sequence[int], str, int]]()
        """By group, communicator and rank, the number of barriers entered."""
        self._open: dict[tuple[Sequence[int], str, int], BarrierState] = {}
        """By group, communicator and sequence number, the barriers that still wait for a matching rank."""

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
        """Adds `rank` to its next barrier on the group `ranks`, and returns that barrier.

        All ranks leave `cost_us` after a signal from the last one to enter could reach the farthest one. If `cost_us`
        is None, nothing is signalled, and they leave as soon as the last one enters.
        """
        env, key = self._devices.env, (ranks, communicator, self._num_entered[ranks, communicator, rank])
        if rank not in ranks:
            raise InputError(f"rank {rank} enters the barrier {name!r}, whose ranks are {ranks}")
        if ranks[-1] >= (num_ranks := self._devices.topology.num_ranks):
            raise InputError(f"the barrier {name!r} is for rank {ranks[-1]}, but the ranks are 0 to {num_ranks - 1}")
        self._num_entered[ranks, communicator, rank] += 1
        if key not in self._open:
            self._open[key] = BarrierState(ranks, env.event())
        barrier = self._open[key]
        barrier.arrivals[rank] = name
        if len(barrier.arrivals) == len(ranks) and len(set(barrier.arrivals.values())) == 1:
            del self._open[key]
            delay_us = 0.0 if cost_us is None else cost_us + self._exchange_signals(barrier, rank, peer_atomics)
            if not barrier.failure:
                call_at(env, env.now + delay_us, barrier.passed.succeed)
        return barrier

    def _exchange_signals(self, barrier: BarrierState, last_rank: int, peer_atomics: bool) -> float:
        """Returns the longest latency in us between `last_rank` and the others, and records a failure if any."""
        topology, network, ranks = self._devices.topology, self._devices.network, np.array(barrier.ranks)
        sources = np.concatenate([np.full(len(ranks), last_rank), ranks])
        targets = np.roll(sources, len(ranks))
        via_nic = topology.peer_domain[sources] != topology.peer_domain[targets]
        links = topology.routes(sources, targets, via_nic)
        cut_links = network.record_messages(sources, targets, via_nic, links, np.zeros(len(sources)))
        if cut_links.any():
            pair = cut_links.argmax()
            line = network.describe_cut_link(cut_links[pair], sources[pair], targets[pair])
            barrier.failure = DeviceFailure("link-cut", [line])
        elif peer_atomics and (reason := describe_lost_peer_atomic(topology, barrier.arrivals[last_rank], ranks)):
            barrier.failure = DeviceFailure("peer-atomic-lost", [reason], PEER_ATOMIC_LOST)
        return float(topology.links.latency_us[links].sum(axis=0).max())
