"""The fabric as one SimPy process that owns every flow's state as arrays."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints, runs
from epsim.engine import argument_checks
from epsim.engine.seeded_schedule import Schedule
from epsim.engine.simpy_events import EPSILON_US, NETWORK, Later
from epsim.fabric.max_min_fairness import NO_LINK, Paths
from epsim.fabric.time_steps import Resolution, Step, busiest_link_time, next_step
from epsim.job.topology.rank_placement import Topology

OnSent = Callable[[Ints, Floats], None]
"""Takes flows, numbered within their `send`, and when their last bytes leave. That may be shortly ahead."""

_ANNOUNCED = -1


@dataclass(frozen=True, slots=True)
class Limit:
    """A rate that one rank's transfers share beside the links, such as what its kernel's SMs can copy."""

    name: str
    gbytes_s: float

    def __post_init__(self) -> None:
        argument_checks.amount(f"gbytes_s of the limit {self.name!r}", self.gbytes_s, positive=True)


@dataclass(slots=True)
class _Flows:
    paths: Paths
    remaining: Floats
    sender: Ints
    number: Ints

    def select(self, chosen: Bools) -> "_Flows":
        index = np.flatnonzero(chosen)
        return _Flows(self.paths.select(index), self.remaining[index], self.sender[index], self.number[index])


@dataclass(frozen=True, slots=True)
class Traffic:
    link_bytes: Floats
    pair_bytes: Floats
    bottleneck: str | None
    """The link or limit that was busy for longest."""


class Network:
    def __init__(
        self,
        env: simpy.Environment,
        topology: Topology,
        gbytes_s: Floats,
        cut: Bools,
        resolution: Resolution,
        schedule: Schedule | None,
    ) -> None:
        self._env, self._resolution, self._schedule = env, resolution, schedule
        self.names, self.capacities = list(topology.links.names), gbytes_s * 1e3
        # These are left out of the sharing, to save time.
        self._never_full = np.append(topology.never_full(gbytes_s), False)
        self._cut = cut if cut.any() else None
        self.used = np.zeros(len(cut), bool)
        """The topology's links that something has tried to cross."""
        self._pair_bytes = np.zeros((topology.num_ranks, topology.num_ranks))
        self._carried = np.zeros_like(self.capacities)
        self._limits: dict[tuple[int, Limit], int] = {}
        self._senders: dict[int, OnSent] = {}
        self._sender_ids = count()
        self._arrivals: list[_Flows] = []
        self._arrived = env.event()
        self._longest_bound_us = 0.0
        env.process(self._run())

    @property
    def patience_us(self) -> float:
        """How long work that trickles in may be held back, so that it costs one solve and not one each."""
        return self._resolution.slack * self._longest_bound_us

    def add_link(self, name: str, capacity: float) -> int:
        link = len(self.names)
        self.names.append(name)
        if link == len(self.capacities):
            self.capacities = np.concatenate([self.capacities, np.full(link, np.inf)])
            self._carried = np.concatenate([self._carried, np.zeros(link)])
        self.capacities[link] = capacity
        return link

    def limit_link(self, rank: int, limit: Limit | None) -> int:
        if limit is None:
            return NO_LINK
        if (rank, limit) not in self._limits:
            self._limits[rank, limit] = self.add_link(f"rank {rank} {limit.name}", limit.gbytes_s * 1e3)
        return self._limits[rank, limit]

    def enter(self, sources: Ints, targets: Ints, links: Ints, size_bytes: Floats) -> Ints:
        """Notes messages between ranks, by `links` (hops x messages). Gives the cut link that stops each, or 0."""
        np.add.at(self._pair_bytes.ravel(), sources * len(self._pair_bytes) + targets, size_bytes)
        if self._cut is None:
            return np.zeros(len(sources), np.int64)
        stoppers = (links * self._cut[links]).max(axis=0)
        self.used[stoppers] = True
        return stoppers

    def cut_line(self, link: int, source: int, target: int) -> str:
        return f"the link {self.names[link]} is down, and rank {source} needs it to reach rank {target}"

    def send(self, paths: Paths, size_bytes: Floats, on_sent: OnSent) -> None:
        """Starts one flow for each size, which must be above zero."""
        self._carried += paths.load(size_bytes, len(self._carried))
        flows = np.arange(len(size_bytes))
        if self._schedule:
            alone_us = (paths.on_hops(size_bytes) / self.capacities[paths.links]).max(axis=0)
            on_sent(flows, self._env.now + alone_us + self._schedule.delays_us(len(flows)))
            return
        sender = next(self._sender_ids)
        self._senders[sender] = on_sent
        self._arrivals.append(_Flows(paths.without(self._never_full), size_bytes, np.full(len(flows), sender), flows))
        if not self._arrived.triggered:
            self._arrived.succeed()

    def time_alone_us(self, link: int, size_bytes: float) -> float:
        """Carries bytes on a link that nothing else is using, with no flow."""
        self._carried[link] += size_bytes
        return float(size_bytes / self.capacities[link])

    def take_traffic(self) -> Traffic:
        """What was sent since this was last called."""
        carried, self._carried = self._carried, np.zeros_like(self._carried)
        pair_bytes, self._pair_bytes = self._pair_bytes, np.zeros_like(self._pair_bytes)
        self.used |= carried[: len(self.used)] > 0
        bottleneck = self.names[(carried / self.capacities).argmax()] if carried.any() else None
        return Traffic(carried[: len(self.used)], pair_bytes, bottleneck)

    def _run(self) -> Generator[simpy.Event, object, None]:
        env, flows = self._env, None
        while True:
            if flows is None and not self._arrivals:
                self._longest_bound_us = 0.0
                self._senders.clear()
                yield self._arrived
            yield Later(env, env.now, NETWORK)
            flows = self._admit(flows)
            start_us, step = env.now, self._plan(flows)
            end_us = start_us + step.duration
            if not step.exact:
                self._announce(flows, start_us + step.finish)
            yield env.timeout(step.duration) | self._arrived
            if env.now < end_us - EPSILON_US:
                yield Later(env, min(start_us + self.patience_us, end_us), NETWORK)
            if env.now < end_us - EPSILON_US:
                flows.remaining = flows.remaining - step.sent * ((env.now - start_us) / step.duration)
                continue
            if step.exact:
                self._announce(flows, start_us + step.finish)
            flows.remaining = flows.remaining - step.sent
            going = np.isinf(step.finish)
            flows = flows.select(going) if going.any() else None

    def _admit(self, flows: _Flows | None) -> _Flows:
        parts = [flows, *self._arrivals] if flows else self._arrivals
        self._arrivals, self._arrived = [], self._env.event()
        if len(parts) == 1:
            return parts[0]
        return _Flows(
            Paths.join([part.paths for part in parts]),
            np.concatenate([part.remaining for part in parts]),
            np.concatenate([part.sender for part in parts]),
            np.concatenate([part.number for part in parts]),
        )

    def _plan(self, flows: _Flows) -> Step:
        bound_us = busiest_link_time(self.capacities, flows.paths, flows.remaining)
        self._longest_bound_us = max(self._longest_bound_us, bound_us)
        length_us = self._resolution.step_length(bound_us, self._longest_bound_us)
        return next_step(self.capacities, flows.paths, flows.remaining, length_us, self._resolution.slack)

    def _announce(self, flows: _Flows, finish_us: Floats) -> None:
        """A flow that ends inside a step is announced when the step begins, since no event marks its end.

        If an arrival then cuts the step short, the flow keeps its time but goes on taking its share.
        """
        ending = np.flatnonzero(np.isfinite(finish_us) & (flows.sender != _ANNOUNCED))
        senders = flows.sender[ending]
        flows.sender[ending] = _ANNOUNCED
        for start, length in zip(*runs(senders), strict=True):
            own = ending[start : start + length]
            self._senders[senders[start]](flows.number[own], finish_us[own])
