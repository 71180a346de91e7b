"""The NICs that serve the send queues in a timed run. They handle all the requests of one instant as arrays."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from epsim._util.arrays import (
    Bools,
    Floats,
    Ints,
    concatenate_ranges,
    find_equal_runs,
    sequence_numbers,
    stable_argsort,
    true_indices,
)
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.queue_pairs import Posting, QueuePairs
from epsim.engine.devices.trace import TraceEvent
from epsim.engine.simpy_events import EPSILON_US, NIC_PRIORITY, call_at
from epsim.fabric.max_min_fairness import FlowPaths

_SIGNAL_KIND = -2
"""The kind of a signal. The kind of a transfer is twice its limit link, plus one for a get, so only gets are odd."""
_SIGNAL_BYTES = 1e-3
"""The size of a flow of signals alone where messages have a cost, since a flow needs a size above zero."""


@dataclass(frozen=True, slots=True)
class _RequestsInFlight:
    """Requests that were issued together, grouped into flows. The fields from `starts` on have one element per flow."""

    requests: Ints
    order: Ints
    """The requests' indices, sorted by flow. A flow has `lengths` of them, beginning at `starts`."""
    starts: Ints
    lengths: Ints
    landing_ranks: Ints
    landing_delay_us: Floats
    round_trip_us: Floats
    signal_delay_us: Floats | None
    """The time for which the sender holds each flow's signals, if it waits for the data to complete."""


class TimedQueuePairs(QueuePairs):
    """Serves the send queues with flows on the network.

    A QP sends one *burst* at a time: consecutive transfers of one kind, and the signals that follow puts. The bursts
    that one verb starts towards one peer share a flow, whatever their QPs, and so finish together.
    """

    def _start(self) -> None:
        num_queues = len(self.rung)
        self._issued, self._last_kind, self._last_burst, self._first_unsent = np.zeros((4, num_queues), np.int64)
        self._idle_from_us = np.zeros(num_queues)
        self._newly_posted: list[Ints] = []
        """Requests that are appended to `_unsent` only when it is read, because appending copies all of it."""
        self._unsent = wr.allocate(0)
        self._next_service_us = np.inf

    def post(self, requests: Ints, posting: Posting | None) -> None:
        queues = requests[wr.QUEUE]
        last_kinds = self._last_kind[queues]
        if requests.item(wr.FLAGS, 0) == wr.NO_FLAGS:
            kind = 2 * requests.item(wr.LIMIT_LINK, 0) + requests.item(wr.IS_GET, 0)
            starts_burst = last_kinds != kind
        else:
            # A signal cannot share the flow of a get, whose data travels in the other direction.
            kind, starts_burst = _SIGNAL_KIND, last_kinds & 1
        requests[wr.BURST] = self._last_burst[queues] + starts_burst
        self._last_kind[queues], self._last_burst[queues] = kind, requests[wr.BURST]
        np.add.at(self._reserved, queues, 1)
        self._newly_posted.append(requests)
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
        if self._newly_posted:
            requests, self._newly_posted = np.concatenate([self._unsent, *self._newly_posted], axis=1), []
            newest_first = requests[:, self._unsent.shape[1] :][:, ::-1]
            queues = newest_first[wr.QUEUE]
            newest_first[wr.INDEX] = self._reserved[queues] - 1 - sequence_numbers(queues)
            self._unsent = requests
        return self._unsent

    def _serve_at(self, time_us: float) -> None:
        if time_us < self._next_service_us:
            self._next_service_us = time_us
            call_at(self._devices.env, time_us, partial(self._serve, time_us), NIC_PRIORITY)

    def _serve(self, due_us: float) -> None:
        """On each idle queue, issues the requests of the first burst that a doorbell has announced."""
        if due_us != self._next_service_us:  # An earlier service has replaced this one.
            return
        self._next_service_us = np.inf
        reserved, issued, requests = self._reserved, self._issued, self.unsent
        queues, index = requests[wr.QUEUE], requests[wr.INDEX]
        ranks, peers, _ = self.ends(queues)
        via_nic = self.via_nic(ranks, peers)
        idle = self._idle_from_us[queues] <= self._devices.env.now + EPSILON_US
        rings_doorbell = (requests[wr.RINGS_DOORBELL] > 0) & self._hears_doorbells
        if self.checks_credit:
            # A request is written, and can ring the doorbell, only once its slot is free.
            rings_doorbell &= idle & (index < issued[queues] + self.depth)
        # A doorbell announces the request that rings it and all earlier ones, but no later ones.
        np.maximum.at(self.rung, queues, (index + 1) * (rings_doorbell | ~via_nic))

        first = true_indices(index == issued[queues])
        self._first_unsent[queues[first]] = first
        first_on_queue = self._first_unsent[queues]
        ready = idle & (index < self.rung[queues]) & (requests[wr.BURST] == requests[wr.BURST, first_on_queue])
        post_ids = requests[wr.POST_ID, first_on_queue]
        if not self.checks_credit and (overrun := ready & via_nic & (index + self.depth < reserved[queues])).any():
            self.overwritten = np.hstack([self.overwritten, requests[:, overrun]])
            requests[wr.MESSAGE_ID, overrun], requests[wr.FLAGS, overrun] = wr.NO_TOKENS, wr.NO_FLAGS
        if ready.all():
            self._unsent = wr.allocate(0)
        else:
            self._serve_when_idle(self._idle_from_us[queues[~idle]])
            self._unsent, requests = requests.compress(~ready, axis=1), requests.compress(ready, axis=1)
            post_ids, ranks, peers, via_nic = post_ids[ready], ranks[ready], peers[ready], via_nic[ready]
        if requests.size:
            self._issue(requests, post_ids, ranks, peers, via_nic)

    def _serve_when_idle(self, idle_from_us: Floats) -> None:
        # Queues that become idle at nearly the same time are served together, which saves solves.
        earliest_us = self._devices.env.now + self._devices.network.coalescing_window_us
        self._serve_at(max(float(idle_from_us.min(initial=np.inf)), earliest_us))

    def _issue(self, requests: Ints, post_ids: Ints, ranks: Ints, peers: Ints, via_nic: Bools) -> None:
        """Groups the requests into flows and starts them.

        `post_ids` holds, for each request, the post id of the first request of its burst that was still unsent.
        """
        topology, network, queues = self._devices.topology, self._devices.network, requests[wr.QUEUE]
        np.add.at(self._issued, queues, 1)
        self._idle_from_us[queues] = np.inf
        if self._wiring is not None:
            intended_peers, peers = peers, self.connected_to(queues)
            self.misdelivered = np.hstack([self.misdelivered, requests[:, peers != intended_peers]])

        flow_keys = (post_ids * self.num_ranks + peers) * 2 + via_nic
        order = stable_argsort(flow_keys)
        starts, lengths = find_equal_runs(flow_keys[order])
        first = order[starts]
        ranks, peers, via_nic = ranks[first], peers[first], via_nic[first]
        is_get = requests[wr.IS_GET, first] > 0
        size_bytes = np.add.reduceat(requests[wr.SIZE_BYTES, order], starts).astype(float)
        links, targets, cut_lines = self._route(ranks, peers, via_nic, is_get, size_bytes)
        one_way_us = topology.links.latency_us[links].sum(axis=0)
        proxy_us = via_nic * self.proxy.latency_us if self.proxy else 0.0
        landing_us, round_trip_us = one_way_us * (1 + is_get) + proxy_us, 2 * one_way_us + proxy_us
        held_us = 2 * one_way_us * (via_nic & (size_bytes > 0)) if self._ordering == "sender" else None
        issued = _RequestsInFlight(requests, order, starts, lengths, targets, landing_us, round_trip_us, held_us)
        if self._is_unordered:
            self._land_signals_first(issued, true_indices(via_nic & (size_bytes > 0)))
        paths = FlowPaths(np.vstack([links, requests[wr.LIMIT_LINK, first]]))
        if via_nic.any() and not (costs := self._devices.message_costs).are_free(self.proxy, self.per_peer):
            extra_links, loads = costs.loads(
                ranks,
                peers,
                via_nic,
                messages=np.add.reduceat(requests[wr.MESSAGES, order], starts).astype(float),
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
            size_bytes[flow] = -1  # A negative size keeps the flow from being delivered or sent below.
        if len(empty := true_indices(size_bytes == 0)):
            self._deliver(issued, empty, np.full(len(empty), self._devices.env.now))
        if len(with_data := true_indices(size_bytes > 0)):
            network.send(
                paths.select(with_data),
                size_bytes[with_data],
                lambda flows, sent_us: self._deliver(issued, with_data[flows], sent_us),
            )

    def _land_signals_first(self, issued: _RequestsInFlight, flows: Ints) -> None:
        """Lands the signals of these flows after one latency. Nothing holds them behind the slower data."""
        requests, lengths = issued.requests, issued.lengths[flows]
        columns = issued.order[concatenate_ranges(issued.starts[flows], lengths)]
        if not len(signals := true_indices(requests[wr.FLAGS, columns] != wr.NO_FLAGS)):
            return
        origin = self._devices.posts[requests.item(wr.POST_ID, columns[signals[0]])]
        self.overtaking_line = self.overtaking_line or (
            f"{origin} landed before the data that was posted ahead of it, since this network delivers in any order"
        )
        landing_us = (self._devices.env.now + issued.landing_delay_us[flows]).repeat(lengths)
        self._land_signals(requests, columns, issued.landing_ranks[flows].repeat(lengths), landing_us)
        requests[wr.FLAGS, columns] = wr.NO_FLAGS

    def _land_signals(self, requests: Ints, columns: Ints, landing_ranks: Ints, landing_us: Floats) -> None:
        flag_numbers = requests[wr.FLAGS].take(columns)
        for number in true_indices(np.bincount(flag_numbers + 1)[1:]):
            flags, signals = self._devices.flags[number], true_indices(flag_numbers == number)
            signal_columns = columns[signals]
            words, addends, post_ids = (requests[row].take(signal_columns) for row in (wr.WORD, wr.ADDEND, wr.POST_ID))
            flags.add_signals(landing_ranks[signals] * flags.num_words + words, addends, post_ids, landing_us[signals])

    def _deliver(self, issued: _RequestsInFlight, flows: Ints, sent_us: Floats) -> None:
        """Lands the data and signals of the flows whose last bytes leave at `sent_us`, and completes their requests."""
        requests, lengths = issued.requests, issued.lengths[flows]
        columns = issued.order[concatenate_ranges(issued.starts[flows], lengths)]
        queues, message_ids = (requests[row].take(columns) for row in (wr.QUEUE, wr.MESSAGE_ID))
        landing_ranks = issued.landing_ranks[flows].repeat(lengths)
        landing_us = (sent_us + issued.landing_delay_us[flows]).repeat(lengths)
        completed_us = (sent_us + issued.round_trip_us[flows]).repeat(lengths)

        if len(data := true_indices(message_ids != wr.NO_TOKENS)):
            self._devices.ledger.record_landing(message_ids[data], landing_ranks[data], landing_us[data])
        if issued.signal_delay_us is not None:
            landing_us = landing_us + issued.signal_delay_us[flows].repeat(lengths)
        self._land_signals(requests, columns, landing_ranks, landing_us)
        self.completed.add(queues, 1, completed_us)
        self._idle_from_us[queues] = sent_us.repeat(lengths)
        if self._newly_posted or self._unsent.size:
            self._serve_when_idle(sent_us)
