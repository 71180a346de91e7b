"""The network: one SimPy process that shares the links between all active flows, whose state it keeps in arrays."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import count

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints, find_equal_runs, narrowed, true_indices
from epsim.engine.argument_checks import check_number
from epsim.engine.simpy_events import EPSILON_US, NETWORK_PRIORITY, TimedEvent
from epsim.fabric.flow_paths import NO_LINK, FlowPaths
from epsim.fabric.half_routes import HalfRoutes
from epsim.fabric.time_steps import TimeResolution, TimeStep, busiest_link_time, solve_step
from epsim.job.topology.rank_placement import Topology

OnSent = Callable[[Ints, Floats], None]
"""A callback that gets flows, by index within their `send`, and the times at which their last bytes leave.

Those times may be slightly in the future.
"""

_ALREADY_NOTIFIED = -1
_MIN_FLOWS_TO_SHORTEN = 3000
"""With fewer flows, the groups of links cost the solver more than the shorter paths save."""


@dataclass(frozen=True, slots=True)
class Limit:
    """A rate that one rank's transfers share in addition to the links, such as what its kernel's SMs can copy."""

    name: str
    gbytes_s: float

    def __post_init__(self) -> None:
        check_number(f"gbytes_s of the limit {self.name!r}", self.gbytes_s, positive=True)


@dataclass(slots=True)
class _ActiveFlows:
    """The state of the flows that have not finished, with one element per flow."""

    paths: FlowPaths
    remaining: Floats
    send_id: Ints
    """The `send` that started the flow, or `_ALREADY_NOTIFIED` once its callback has been called."""
    index_in_send: Ints

    def select(self, mask: Bools) -> "_ActiveFlows":
        kept = true_indices(mask)
        return _ActiveFlows(
            self.paths.select(kept), self.remaining.take(kept), self.send_id.take(kept), self.index_in_send.take(kept)
        )

    @staticmethod
    def concatenate(parts: "list[_ActiveFlows]") -> "_ActiveFlows":
        if len(parts) == 1:
            return parts[0]
        return _ActiveFlows(
            FlowPaths.concatenate([part.paths for part in parts]),
            np.concatenate([part.remaining for part in parts]),
            np.concatenate([part.send_id for part in parts]),
            np.concatenate([part.index_in_send for part in parts]),
        )


@dataclass(frozen=True, slots=True)
class NetworkTraffic:
    """The bytes that were sent during part of a run."""

    link_bytes: Floats
    """One total for each link of the topology."""
    pair_bytes: Floats
    """The totals as source ranks x target ranks."""
    nic_bytes: Floats
    """The part of `pair_bytes` that crossed NICs."""
    bottleneck: str | None
    """The name of the link or limit that was busy for longest."""


class Network:
    """Carries flows over the topology's links, and over the extra links that enforce limits and ring credits."""

    def __init__(
        self,
        env: simpy.Environment,
        topology: Topology,
        gbytes_s: Floats,
        is_cut: Bools,
        resolution: TimeResolution,
    ) -> None:
        self._env, self._resolution = env, resolution
        self.names, self.capacities = list(topology.links.names), gbytes_s * 1e3
        # Links that can never be a bottleneck are left out of the sharing, to save time.
        self._never_saturated = np.append(topology.never_full(gbytes_s), False)
        self._is_cut = is_cut if is_cut.any() else None
        self.used = np.zeros(len(is_cut), bool)
        """A mask of the topology's links that a message has crossed or tried to cross."""
        self._pair_bytes = np.zeros((2, topology.num_ranks, topology.num_ranks))
        """The bytes between each pair of ranks. Index 1 holds those that crossed NICs, and index 0 the rest."""
        self._link_bytes = np.zeros_like(self.capacities)
        self._half_routes = HalfRoutes(self._add_group_links)
        self._has_shortened = False
        """Once some active paths are short, all must be, because they are padded to the longest."""
        self._limit_links: dict[tuple[int, Limit], int] = {}
        self._callbacks: dict[int, OnSent] = {}
        self._send_ids = count()
        self._new_flows: list[_ActiveFlows] = []
        self._late_senders: list[Callable[[], None]] = []
        self._has_new_flows = env.event()
        self._max_bound_us = 0.0
        """The largest `busiest_link_time` since the network was last idle."""
        env.process(self._run())

    @property
    def coalescing_window_us(self) -> float:
        """How long new flows may be held back, so that those that start close together cost only one solve."""
        return self._resolution.slack * self._max_bound_us

    @property
    def has_cut_links(self) -> bool:
        return self._is_cut is not None

    def add_link(self, name: str, capacity: float) -> int:
        """Adds a link that is not in the topology, and returns its index."""
        link = len(self.names)
        self.names.append(name)
        self._make_room()
        self.capacities[link] = capacity
        return link

    def _add_group_links(self, num_links: int) -> Ints:
        self.names += ["a group of links"] * num_links
        self._make_room()
        return np.arange(len(self.names) - num_links, len(self.names))

    def _make_room(self) -> None:
        if (num_missing := len(self.names) - len(self.capacities)) > 0:
            num_added = num_missing + len(self.capacities) // 2
            self.capacities = np.concatenate([self.capacities, np.full(num_added, np.inf)])
            self._link_bytes = np.concatenate([self._link_bytes, np.zeros(num_added)])

    def limit_link(self, rank: int, limit: Limit | None) -> int:
        """Returns the link that enforces `limit` on this rank. The link is added on first use."""
        if limit is None:
            return NO_LINK
        if (rank, limit) not in self._limit_links:
            self._limit_links[rank, limit] = self.add_link(f"rank {rank} {limit.name}", limit.gbytes_s * 1e3)
        return self._limit_links[rank, limit]

    def record_messages(self, sources: Ints, targets: Ints, via_nic: Bools, links: Ints, size_bytes: Floats) -> Ints:
        """Counts messages between ranks, and returns for each a cut link on its route, or `NO_LINK` if there is none.

        `links` holds the routes, as hops x messages.
        """
        num_ranks = self._pair_bytes.shape[1]
        np.add.at(self._pair_bytes.ravel(), (via_nic * num_ranks + sources) * num_ranks + targets, size_bytes)
        if self._is_cut is None:
            return np.zeros(len(sources), np.int64)
        cut_links = (links * self._is_cut[links]).max(axis=0)
        self.used[cut_links] = True
        return cut_links

    def describe_cut_link(self, link: int, source: int, target: int) -> str:
        return f"the link {self.names[link]} is down, and rank {source} needs it to reach rank {target}"

    def send(self, paths: FlowPaths, size_bytes: Floats, on_sent: OnSent) -> None:
        """Starts one flow for each size, which must be above zero."""
        flows, send_id = narrowed(np.arange(len(size_bytes))), next(self._send_ids)
        self._callbacks[send_id] = on_sent
        self._new_flows.append(
            _ActiveFlows(self.shorten(paths), size_bytes, np.full(len(flows), send_id, np.int32), flows)
        )
        self._wake()

    def send_later(self, send: Callable[[], None]) -> None:
        """Calls `send` when new flows next get a share of the links, so that it can start all of its flows at once."""
        self._late_senders.append(send)
        self._wake()

    def shorten(self, paths: FlowPaths) -> FlowPaths:
        """Returns the paths in the form in which `send` keeps them, which is smaller if there are many."""
        is_worth_it = paths.links.shape[1] >= _MIN_FLOWS_TO_SHORTEN or self._has_shortened
        if is_worth_it and not paths.groups:
            paths = self._half_routes.shorten(paths)
            self._has_shortened |= bool(paths.groups)
        return paths

    def count_bytes(self, paths: FlowPaths, size_bytes: Floats) -> None:
        """Adds bytes to the links' totals without starting flows."""
        self._link_bytes += paths.load_per_link(size_bytes, len(self._link_bytes))

    def send_uncontended(self, link: int, size_bytes: float) -> float:
        """Counts bytes on a link without starting a flow, and returns their time in us at the link's full rate."""
        self._link_bytes[link] += size_bytes
        return float(size_bytes / self.capacities[link])

    def collect_traffic(self) -> NetworkTraffic:
        """Returns the traffic since the last call, and zeroes the totals."""
        link_bytes, self._link_bytes = self._link_bytes, np.zeros_like(self._link_bytes)
        pair_bytes, self._pair_bytes = self._pair_bytes, np.zeros(self._pair_bytes.shape)
        pair_bytes[0] += pair_bytes[1]
        self.used |= link_bytes[: len(self.used)] > 0
        bottleneck = self.names[(link_bytes / self.capacities).argmax()] if link_bytes.any() else None
        return NetworkTraffic(link_bytes[: len(self.used)], pair_bytes[0], pair_bytes[1], bottleneck)

    def _wake(self) -> None:
        if not self._has_new_flows.triggered:
            self._has_new_flows.succeed()

    def _run(self) -> Generator[simpy.Event, object, None]:
        """Advances the flows one time step after another. New flows end a step early."""
        env, flows = self._env, None
        while True:
            if flows is None and not self._has_new_flows.triggered:
                self._max_bound_us, self._has_shortened = 0.0, False
                self._callbacks.clear()
                yield self._has_new_flows
            yield TimedEvent(env, env.now, NETWORK_PRIORITY)
            flows = self._merge_new_flows(flows)
            start_us, step = env.now, self._solve_step(flows)
            end_us = start_us + step.duration
            if not step.is_exact:
                self._notify_senders(flows, start_us + step.finish)
            yield env.timeout(step.duration) | self._has_new_flows
            if env.now < end_us - EPSILON_US:
                yield TimedEvent(env, min(start_us + self.coalescing_window_us, end_us), NETWORK_PRIORITY)
            if env.now < end_us - EPSILON_US:
                flows.remaining = flows.remaining - step.sent * ((env.now - start_us) / step.duration)
                continue
            if step.is_exact:
                self._notify_senders(flows, start_us + step.finish)
            flows.remaining = flows.remaining - step.sent
            unfinished = np.isinf(step.finish)
            flows = flows.select(unfinished) if unfinished.any() else None

    def _merge_new_flows(self, flows: _ActiveFlows | None) -> _ActiveFlows:
        for send in self._late_senders:
            send()
        parts = [flows] if flows else []
        if self._new_flows:
            parts.append(new := _ActiveFlows.concatenate(self._new_flows))
            self.count_bytes(new.paths, new.remaining)
            new.paths = new.paths.drop_hops(self._never_saturated)
        self._late_senders, self._new_flows, self._has_new_flows = [], [], self._env.event()
        return _ActiveFlows.concatenate(parts)

    def _solve_step(self, flows: _ActiveFlows) -> TimeStep:
        capacities = self.capacities[: len(self.names)]
        bound_us = busiest_link_time(capacities, flows.paths, flows.remaining)
        self._max_bound_us = max(self._max_bound_us, bound_us)
        length_us = self._resolution.step_length(bound_us, self._max_bound_us)
        return solve_step(capacities, flows.paths, flows.remaining, length_us, self._resolution.slack)

    def _notify_senders(self, flows: _ActiveFlows, finish_us: Floats) -> None:
        """Calls the callbacks of the flows that have a finish time.

        A flow that finishes inside a step is reported when the step begins, because no event marks its end. If new
        flows then end the step early, it keeps the reported time but continues to take its share of the links.
        """
        finishing = true_indices(np.isfinite(finish_us) & (flows.send_id != _ALREADY_NOTIFIED))
        send_ids = flows.send_id.take(finishing)
        flows.send_id[finishing] = _ALREADY_NOTIFIED
        indices, times_us = flows.index_in_send.take(finishing).astype(np.int64), finish_us.take(finishing)
        starts, lengths = find_equal_runs(send_ids)
        for start, end in zip(starts.tolist(), (starts + lengths).tolist(), strict=True):
            self._callbacks[send_ids.item(start)](indices[start:end], times_us[start:end])
