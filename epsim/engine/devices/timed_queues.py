"""The NICs that serve the send queues in a timed run. They handle all the requests of one instant as arrays."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial

import numpy as np

from epsim._util.arrays import (
    Bools,
    Floats,
    Ints,
    find_equal_runs,
    narrowed,
    stable_argsort,
    true_indices,
)
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import Posting, QueuePairs
from epsim.engine.devices.requests_in_flight import (
    KEPT_ROWS,
    NewFlows,
    RequestsInFlight,
    Signals,
    land_signals,
    split_by_part,
)
from epsim.engine.devices.trace import TraceEvent
from epsim.engine.devices.unsent_requests import UnsentRequests
from epsim.engine.simpy_events import EPSILON_US, NIC_PRIORITY, call_at
from epsim.fabric.flow_paths import FlowPaths

_SIGNAL_KIND = -2
"""The kind of a signal. The kind of a transfer is twice its limit link, plus one for a get, so only gets are odd."""
_SIGNAL_BYTES = 1e-3
"""The size of a flow of signals alone where messages have a cost, since a flow needs a size above zero."""
_PAIRS_PER_BLOCK = 2**15
"""The ranks are served in blocks with this many pairs of ranks, so that the arrays stay in the CPU's cache."""
_REQUESTS_PER_BLOCK = 2**15
"""A block has fewer ranks if they would together post more requests than this at once."""


class TimedQueuePairs(QueuePairs):
    """Serves the send queues with flows on the network.

    A QP sends one *burst* at a time: consecutive transfers of one kind, and the signals that follow puts. The bursts
    that one verb starts towards one peer share a flow, whatever their QPs, and so finish together.
    """

    def _start(self) -> None:
        num_queues = len(self.rung)
        self._issued, self._last_kind, self._last_burst, self._first_unsent = np.zeros((4, num_queues), np.int32)
        self._idle_from_us = np.zeros(num_queues)
        self._queues_per_block = num_queues
        """A *block* is a range of ranks that are served together. Its size changes only while nothing is unsent."""
        self._unsent = defaultdict[int, UnsentRequests](
            partial(UnsentRequests, self._reserved, self.depth, self._send_limit)
        )
        """By block, for the blocks that have unsent requests."""
        self._unstarted: list[NewFlows] = []
        self._next_service_us = np.inf

    def post(self, requests: wr.Posted, posting: Posting | None) -> None:
        queues = requests[wr.QUEUE]
        last_kinds = self._last_kind[queues]
        if wr.FLAGS in requests:
            # A signal cannot share the flow of a get, whose data travels in the other direction.
            kind, starts_burst = _SIGNAL_KIND, last_kinds & 1
        else:
            kind = 2 * requests[wr.LIMIT_LINK] + requests[wr.IS_GET]
            starts_burst = last_kinds != kind
        requests = wr.stored(requests, len(self.rung))
        requests[wr.BURST] = bursts = self._last_burst[queues] + starts_burst
        self._last_kind[queues], self._last_burst[queues] = kind, bursts
        np.add.at(self._reserved, queues, 1)
        if not self._unsent:
            num_ranks = max(min(_PAIRS_PER_BLOCK // self.num_ranks, _REQUESTS_PER_BLOCK // len(queues)), 1)
            self._queues_per_block = num_ranks * self.num_ranks * self.per_peer
        self._unsent[queues.item(0) // self._queues_per_block].append(requests)
        self._serve_at(self._devices.env.now)

    def ring(self, rank: int, event: TraceEvent | None) -> None:
        if self._hears_doorbells:
            self.rung.reshape(self.num_ranks, -1)[rank] = self.reserved[rank]
        self._serve_at(self._devices.env.now)

    def completions(self, rank: int, words: Ints, counts: Ints) -> list[TraceEvent]:
        return []

    def check_poll(self, queue: int, count: int) -> None:
        """A timed run does not judge what a completion orders."""

    def count_traffic(self) -> None:
        """Each flow is counted when it starts."""

    @property
    def unsent(self) -> Ints:
        return np.hstack([wr.to_table([]), *(each.read_all() for each in self._unsent.values())])

    def _send_limit(self, queues: Ints) -> Ints:
        """Returns the index of each queue's first request that has no slot yet.

        A request needs none if a doorbell has announced it or its queue has no depth.
        """
        has_depth = self.via_nic(*self.ends(queues)[:2]) & self.checks_credit
        limits = np.maximum(self._issued.take(queues) + self.depth, self.rung.take(queues))
        return np.where(has_depth, limits, self._reserved.take(queues))

    def _serve_at(self, time_us: float) -> None:
        if time_us < self._next_service_us:
            self._next_service_us = time_us
            call_at(self._devices.env, time_us, partial(self._serve, time_us), NIC_PRIORITY)

    def _serve_when_idle(self, idle_from_us: Floats) -> None:
        # Queues that become idle at nearly the same time are served together, which saves solves.
        earliest_us = self._devices.env.now + self._devices.network.coalescing_window_us
        self._serve_at(max(float(idle_from_us.min(initial=np.inf)), earliest_us))

    def _serve(self, due_us: float) -> None:
        """On each idle queue, issues the requests of the first burst that a doorbell has announced."""
        if due_us != self._next_service_us:  # An earlier service has replaced this one.
            return
        self._next_service_us, now_us = np.inf, self._devices.env.now
        parts = [part for block in sorted(self._unsent) if (part := self._serve_block(block))]
        empty = [(each.in_flight, each.empty, np.full(len(each.empty), now_us)) for each in parts if len(each.empty)]
        self._deliver(empty)
        for part in (each for each in parts if len(each.with_data)):
            if not self._unstarted:
                self._devices.network.send_later(self._start_flows)
            self._unstarted.append(part)

    def _start_flows(self) -> None:
        """Starts the flows that were issued since the network last took any. Those that end together land together."""
        parts, self._unstarted = self._unstarted, []
        num_requests = sum(len(part.in_flight.rows[wr.QUEUE]) for part in parts)
        if sum(len(part.with_data) for part in parts) <= _PAIRS_PER_BLOCK and num_requests <= 4 * _REQUESTS_PER_BLOCK:
            parts = [NewFlows.concatenate(parts)]
        in_flight, ends = [part.in_flight for part in parts], np.cumsum([len(part.with_data) for part in parts])
        flow_in_part = np.concatenate([part.with_data for part in parts])
        self._devices.network.send(
            FlowPaths.concatenate([part.paths for part in parts]),
            np.concatenate([part.size_bytes for part in parts]),
            lambda flows, sent_us: self._deliver(
                (in_flight[part], flow_in_part.take(flows[own]).astype(np.int64), sent_us[own])
                for part, own in split_by_part(flows, ends)
            ),
        )

    def _serve_block(self, block: int) -> NewFlows | None:
        """Issues the requests of one block of ranks that are ready, if there are any."""
        requests = self._unsent[block].read()
        queues, index = requests[wr.QUEUE], requests[wr.INDEX]
        ranks, peers, _ = self.ends(queues)
        via_nic, num_issued = self.via_nic(ranks, peers), self._issued.take(queues).astype(np.int64)
        idle = self._idle_from_us.take(queues) <= self._devices.env.now + EPSILON_US
        rings_doorbell = (requests[wr.RINGS_DOORBELL] > 0) & self._hears_doorbells
        if self.checks_credit:
            # A request is written, and can ring the doorbell, only once its slot is free.
            rings_doorbell &= idle & (index < num_issued + self.depth)
        # A doorbell announces the request that rings it and all earlier ones, but no later ones.
        np.maximum.at(self.rung, queues, (index + 1) * (rings_doorbell | ~via_nic))

        first = true_indices(index == num_issued)
        self._first_unsent[queues.take(first)] = first
        first_on_queue = self._first_unsent.take(queues).astype(np.int64)
        bursts, post_ids = requests[wr.BURST], requests[wr.POST_ID].take(first_on_queue)
        ready = idle & (index < self.rung.take(queues)) & (bursts == bursts.take(first_on_queue))
        if not self.checks_credit:
            self._lose_overwritten(requests, ready & via_nic & (index + self.depth < self._reserved[queues]))
        if ready.all() and not self._unsent[block].parked:
            del self._unsent[block]
        else:
            self._serve_when_idle(self._idle_from_us[queues[~idle]])
            if not ready.any():
                return None
            self._unsent[block].keep(requests.compress(~ready, axis=1))
            requests = requests.compress(ready, axis=1)
            post_ids, ranks, peers, via_nic = post_ids[ready], ranks[ready], peers[ready], via_nic[ready]
        return self._issue(requests, post_ids, ranks, peers, via_nic)

    def _lose_overwritten(self, requests: Ints, is_overwritten: Bools) -> None:
        if is_overwritten.any():
            self.overwritten = np.hstack([self.overwritten, requests[:, is_overwritten]])
            requests[wr.MESSAGE_ID, is_overwritten], requests[wr.FLAGS, is_overwritten] = wr.NO_TOKENS, wr.NO_FLAGS

    def _issue(self, requests: Ints, post_ids: Ints, ranks: Ints, peers: Ints, via_nic: Bools) -> NewFlows:
        """Groups the requests into flows.

        `post_ids` holds, for each request, the post id of the first request of its burst that was still unsent.
        """
        topology, queues = self._devices.topology, requests[wr.QUEUE]
        np.add.at(self._issued, queues, np.int32(1))
        self._idle_from_us[queues] = np.inf
        if self._wiring is not None:
            intended_peers, peers = peers, self.connected_to(queues)
            self.misdelivered = np.hstack([self.misdelivered, requests[:, peers != intended_peers]])

        flow_keys = (post_ids * self.num_ranks + peers) * 2 + via_nic
        order = stable_argsort(flow_keys)
        starts, lengths = find_equal_runs(flow_keys.take(order))
        first = order.take(starts)

        def sum_per_flow(row: int) -> Floats:
            return np.add.reduceat(requests[row].take(order), starts).astype(float)

        ranks, peers, via_nic = ranks.take(first), peers.take(first), via_nic.take(first)
        is_get, size_bytes = requests[wr.IS_GET].take(first) > 0, sum_per_flow(wr.SIZE_BYTES)
        links, targets, cut_lines = self._route(ranks, peers, via_nic, is_get, size_bytes)
        one_way_us = topology.links.latency_us.take(links).sum(axis=0)
        proxy_us = via_nic * self.proxy.latency_us if self.proxy else 0.0
        landing_us, round_trip_us = one_way_us * (1 + is_get) + proxy_us, 2 * one_way_us + proxy_us
        held_us = 2 * one_way_us * (via_nic & (size_bytes > 0)) if self._ordering == "sender" else None
        rows = {row: narrowed(requests[row]).take(order) for row in KEPT_ROWS}
        in_flight = RequestsInFlight(
            rows, narrowed(starts), narrowed(lengths), narrowed(targets), landing_us, round_trip_us, held_us
        )
        if self._is_unordered:
            self._land_signals_first(in_flight, true_indices(via_nic & (size_bytes > 0)))
        paths = FlowPaths(np.vstack([requests[wr.LIMIT_LINK].take(first), links]))
        if via_nic.any() and not (costs := self._devices.message_costs).are_free(self.proxy, self.per_peer):
            extra_links, loads = costs.loads(
                ranks,
                peers,
                via_nic,
                messages=sum_per_flow(wr.MESSAGES),
                size_bytes=size_bytes,
                latency_us=one_way_us,
                proxy=self.proxy,
                num_qps=self.per_peer,
            )
            size_bytes = np.maximum(size_bytes, _SIGNAL_BYTES * via_nic)
            weights = np.vstack([np.ones(paths.links.shape), loads / np.maximum(size_bytes, _SIGNAL_BYTES)])
            paths = FlowPaths(np.vstack([paths.links, extra_links]), weights)

        for flow, line in cut_lines.items():
            lost = requests[:, order[starts[flow] : starts[flow] + lengths[flow]]]
            self.severed = np.hstack([self.severed, lost])
            self.cut_lines |= dict.fromkeys(lost[wr.QUEUE].tolist(), line)
            size_bytes[flow] = -1  # A negative size keeps the flow from being delivered or sent.
        with_data = true_indices(size_bytes > 0)
        paths = paths if len(with_data) == len(size_bytes) else paths.select(with_data)
        if self._queues_per_block < len(self.rung):  # The whole routes of all blocks would take much memory.
            paths = self._devices.network.shorten(paths)
        empty = true_indices(size_bytes == 0)
        return NewFlows(in_flight, empty, narrowed(with_data), paths, size_bytes.take(with_data))

    def _land_signals_first(self, in_flight: RequestsInFlight, flows: Ints) -> None:
        """Lands the signals of these flows after one latency. Nothing holds them behind the slower data."""
        requests, devices = in_flight.select(flows), self._devices
        if (post_id := requests.first_signal_post_id()) is None:
            return
        self.overtaking_line = self.overtaking_line or (
            f"{devices.posts[post_id]} landed before the data that was posted ahead of it, since this network delivers"
            " in any order"
        )
        landing_us = devices.env.now + in_flight.landing_delay_us[flows]
        land_signals(devices.flags, [*requests.signals(devices.flags, landing_us)])
        requests.forget_signals()

    def _deliver(self, parts: Iterable[tuple[RequestsInFlight, Ints, Floats]]) -> None:
        """Lands the data and signals of flows, and completes their requests. A part says when its flows' bytes left."""
        devices, signals, completions = self._devices, list[Signals](), []
        for in_flight, flows, sent_us in parts:
            requests, landing_us = in_flight.select(flows), sent_us + in_flight.landing_delay_us.take(flows)
            if len((data := requests.data(landing_us))[0]):
                devices.ledger.record_landing(*data)
            if in_flight.signal_delay_us is not None:
                landing_us = landing_us + in_flight.signal_delay_us.take(flows)
            signals += requests.signals(devices.flags, landing_us)
            queues, completed_us = requests.queues, sent_us + in_flight.round_trip_us.take(flows)
            completions.append((queues, completed_us.take(requests.flow_by_request)))
            self._idle_from_us[queues] = sent_us.take(requests.flow_by_request)
            if self._unsent:
                self._serve_when_idle(sent_us)
        land_signals(devices.flags, signals)
        for queues, completed_us in completions:
            self.completed.add(queues, 1, completed_us)
