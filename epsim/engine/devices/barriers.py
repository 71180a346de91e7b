"""Barriers. Like all collectives they are matched by order: a rank's nth barrier on a group meets its peers' nth."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np
import simpy

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.trace import TraceEvent
from epsim.engine.known_failures import PEER_ATOMIC_LOST, KnownFailure, describe_lost_peer_atomic
from epsim.engine.simpy_events import call_at
from epsim.fabric.flow_paths import FlowPaths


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
    """By rank, the name and size of the barrier that it entered. The barrier passes only if all are the same."""
    entries: list[TraceEvent] = field(default_factory=list)
    """Under a schedule, the events at which the ranks entered."""
    failure: DeviceFailure | None = None


def normalise_ranks(ranks: list[int]) -> Sequence[int]:
    """Returns sorted ranks as a range if they are evenly spaced, and else as a tuple, so that equal groups match."""
    if not ranks:
        return range(0)
    as_range = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return as_range if len(as_range) == len(ranks) and list(as_range) == ranks else tuple(ranks)


class Barriers:
    """Matches the barriers that the ranks of one run enter."""

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._num_entered = Counter[tuple[Sequence[int], Hashable, int]]()
        """By group, communicator and rank, the number of barriers entered."""
        self._open: dict[tuple[Sequence[int], Hashable, int], BarrierState] = {}
        """By group, communicator and sequence number, the barriers that still wait for a matching rank."""

    def enter(
        self,
        rank: int,
        ranks: Sequence[int],
        name: str,
        cost_us: float | None,
        *,
        communicator: Hashable = "",
        size_bytes: int = 0,
        peer_atomics: bool = False,
    ) -> BarrierState:
        """Adds `rank` to its next barrier on the group `ranks`, and returns that barrier.

        Once the last rank has entered, each sends `size_bytes` to every other. All leave `cost_us` after a signal
        could then reach the farthest one. If `cost_us` is None, nothing is signalled, and they leave at once.
        """
        key = ranks, communicator, self._num_entered[ranks, communicator, rank]
        if rank not in ranks:
            raise InputError(f"rank {rank} enters the barrier {name!r}, whose ranks are {ranks}")
        if ranks[-1] >= (num_ranks := self._devices.topology.num_ranks):
            raise InputError(f"the barrier {name!r} is for rank {ranks[-1]}, but the ranks are 0 to {num_ranks - 1}")
        self._num_entered[ranks, communicator, rank] += 1
        if key not in self._open:
            self._open[key] = BarrierState(ranks, self._devices.env.event())
        barrier = self._open[key]
        barrier.arrivals[rank] = f"{name} of {size_bytes:,} bytes" if size_bytes else name
        if len(barrier.arrivals) == len(ranks) and len(set(barrier.arrivals.values())) == 1:
            del self._open[key]
            if cost_us is None:
                barrier.passed.succeed()
            else:
                self._complete(barrier, rank, cost_us, size_bytes, peer_atomics)
        return barrier

    def _complete(self, barrier: BarrierState, last: int, cost_us: float, size_bytes: int, peer_atomics: bool) -> None:
        """Lets the ranks leave, or records why they cannot."""
        env, topology, network = self._devices.env, self._devices.topology, self._devices.network
        ranks, is_timed = np.array(barrier.ranks), not self._devices.scheduler
        if is_timed or size_bytes or network.has_cut_links:
            links = self._route(barrier, ranks, last, size_bytes)
        if peer_atomics and (reason := describe_lost_peer_atomic(topology, barrier.arrivals[last], ranks)):
            barrier.failure = barrier.failure or DeviceFailure("peer-atomic-lost", [reason], PEER_ATOMIC_LOST)
        if barrier.failure:
            return
        if not is_timed:
            barrier.passed.succeed()
            return
        delay_us = cost_us + float(topology.links.latency_us[links].sum(axis=0).max())
        if not size_bytes or len(ranks) == 1:
            call_at(env, env.now + delay_us, barrier.passed.succeed)
            return
        sent_us: list[float] = []

        def on_sent(_: Ints, times_us: Floats) -> None:
            sent_us.extend(times_us.tolist())
            if len(sent_us) == links.shape[1]:
                call_at(env, max(sent_us) + delay_us, barrier.passed.succeed)

        network.send(FlowPaths(links), np.full(links.shape[1], float(size_bytes)), on_sent)

    def _route(self, barrier: BarrierState, ranks: Ints, last_rank: int, size_bytes: int) -> Ints:
        """Counts the barrier's messages and returns their routes. If a link is cut, it records that failure."""
        topology, network = self._devices.topology, self._devices.network
        if size_bytes and len(ranks) > 1:
            sources, targets = ranks[np.argwhere(~np.eye(len(ranks), dtype=bool)).T]
        else:
            last, size_bytes = np.full(len(ranks), last_rank), 0
            sources, targets = np.concatenate([last, ranks]), np.concatenate([ranks, last])
        via_nic = topology.peer_domain[sources] != topology.peer_domain[targets]
        links = topology.routes(sources, targets, via_nic)
        sizes = np.full(len(sources), float(size_bytes))
        cut_links = network.record_messages(sources, targets, via_nic, links, sizes)
        if size_bytes and self._devices.scheduler:
            network.count_bytes(FlowPaths(links), sizes)
        if cut_links.any():
            pair = cut_links.argmax()
            line = network.describe_cut_link(cut_links[pair], sources[pair], targets[pair])
            barrier.failure = DeviceFailure("link-cut", [line])
        return links
