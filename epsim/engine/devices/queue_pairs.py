"""Send queues and the NICs that serve them. A NIC moves only what was rung."""

from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import simpy

from epsim._util.arrays import Bools, Floats, Ints, ranges, runs, sequence_numbers, stable_order
from epsim._util.errors import InputError
from epsim.engine.checkers.token_delivery import NO_TOKENS, Ledger
from epsim.engine.devices.flags import Counters, Flags, Landings
from epsim.engine.devices.network import Network
from epsim.engine.seeded_schedule import Schedule
from epsim.engine.simpy_events import EPSILON_US, NICS, call_at
from epsim.fabric.max_min_fairness import Paths
from epsim.job.topology.rank_placement import Topology

# Work requests are the columns of one integer array, so that moving a million of them is one operation.
QUEUE, INDEX, POST, BURST, RING, SIZE, IS_GET, LIMIT, SERIAL, FLAGS, WORD, PLAIN, AMOUNT = range(13)
NO_FLAGS = -1
_SIGNALS = -2
"""A kind of request. That of a transfer is twice its limit, plus one for a get."""


def blank_requests(num_requests: int) -> Ints:
    requests = np.zeros((AMOUNT + 1, num_requests), np.int64)
    requests[SERIAL], requests[FLAGS] = NO_TOKENS, NO_FLAGS
    return requests


@dataclass(frozen=True, slots=True)
class Devices:
    """The devices that others work with."""

    env: simpy.Environment
    topology: Topology
    network: Network
    ledger: Ledger
    flags: list[Flags]
    schedule: Schedule | None
    landings: Landings


@dataclass(frozen=True, slots=True)
class _Batch:
    """Requests on the wire, grouped into flows."""

    requests: Ints
    order: Ints
    starts: Ints
    lengths: Ints
    landing_ranks: Ints
    landing_delay_us: Floats
    round_trip_us: Floats


class QueuePairs:
    """`per_peer` queues from every rank to every rank. Requests on one queue take effect in order.

    Ranks with the same `mapped` number store straight into each other's memory: the order holds, but there
    is no doorbell and no depth. Without `checks_credit`, a poster that laps the NIC overwrites its work.
    Without `hears_doorbells`, rings go somewhere that the NIC does not look.
    `wiring[peer, qp]` is the rank that a queue is really connected to, where that is not `peer`.

    A queue sends one *burst* at a time: transfers of one kind in a row, with the signals that follow puts. The bursts
    that one post starts towards one peer share a flow, whatever their QPs, and so end together.
    """

    def __init__(
        self,
        devices: Devices,
        per_peer: int,
        depth: int,
        mapped: Ints | None,
        checks_credit: bool,
        hears_doorbells: bool,
        wiring: Ints | None,
    ) -> None:
        self._devices, self.num_ranks = devices, devices.topology.num_ranks
        self.per_peer, self.depth, self.checks_credit = per_peer, depth, checks_credit
        self._mapped, self._hears_doorbells, self._wiring = mapped, hears_doorbells, wiring
        self.completed = Counters(devices.env, self.num_ranks, self.num_ranks * per_peer)
        self._reserved, self.rung, self._issued = np.zeros((3, self.completed.values.size), np.int64)
        self._idle_from_us = np.zeros(self.completed.values.size)
        self._last_kind, self._last_burst, self._head = np.zeros((3, self.completed.values.size), np.int64)
        self._post_numbers = count()
        self._posted: list[Ints] = []
        """Not yet joined to `_unsent`, which costs a copy of all of it."""
        self._unsent = blank_requests(0)
        self.overwritten = blank_requests(0)
        self.misdelivered = blank_requests(0)
        self.severed = blank_requests(0)
        self.cut_lines: dict[int, str] = {}
        """For each queue that a cut link has stopped."""
        self._ordered_us = np.zeros(self.completed.values.size)
        self._next_service_us = np.inf

    def queues(self, rank: int, peers: Ints | int, qp: Ints | int) -> Ints:
        return np.asarray((rank * self.num_ranks + peers) * self.per_peer + qp)

    def ends(self, queues: Ints) -> tuple[Ints, Ints, Ints]:
        """The rank, peer and QP number of each queue."""
        pairs = queues // self.per_peer
        ranks = pairs // self.num_ranks
        return ranks, pairs - ranks * self.num_ranks, queues - pairs * self.per_peer

    def connected_to(self, queues: Ints) -> Ints:
        ranks, peers, qps = self.ends(queues)
        return peers if self._wiring is None else np.where(self.via_nic(ranks, peers), self._wiring[peers, qps], peers)

    def via_nic(self, ranks: Ints | int, peers: Ints) -> Bools:
        return np.ones(len(peers), bool) if self._mapped is None else self._mapped[ranks] != self._mapped[peers]

    def post(self, requests: Ints) -> None:
        """Takes the requests of one verb, so they are of one rank and one kind."""
        queues, last_kinds = requests[QUEUE], self._last_kind[requests[QUEUE]]
        if requests.item(FLAGS, 0) == NO_FLAGS:
            kind = 2 * requests.item(LIMIT, 0) + requests.item(IS_GET, 0)
            starts_burst = last_kinds != kind
        else:
            kind, starts_burst = _SIGNALS, last_kinds & 1
        requests[POST], requests[BURST] = next(self._post_numbers), self._last_burst[queues] + starts_burst
        self._last_kind[queues], self._last_burst[queues] = kind, requests[BURST]
        np.add.at(self._reserved, queues, 1)
        self._posted.append(requests)
        self._serve_at(self._devices.env.now)

    def ring(self, rank: int) -> None:
        """Announces all that a rank has posted."""
        if self._hears_doorbells:
            self.rung.reshape(self.num_ranks, -1)[rank] = self.reserved[rank]
        self._serve_at(self._devices.env.now)

    @property
    def reserved(self) -> Ints:
        """Slots handed out, as ranks x queues."""
        return self._reserved.reshape(self.num_ranks, -1)

    @property
    def unsent(self) -> Ints:
        if self._posted:
            requests, self._posted = np.concatenate([self._unsent, *self._posted], axis=1), []
            newest_first = requests[:, self._unsent.shape[1] :][:, ::-1]
            newest_first[INDEX] = self._reserved[newest_first[QUEUE]] - 1 - sequence_numbers(newest_first[QUEUE])
            self._unsent = requests
        return self._unsent

    def _serve_at(self, time_us: float) -> None:
        if time_us < self._next_service_us:
            self._next_service_us = time_us
            call_at(self._devices.env, time_us, partial(self._serve, time_us), NICS)

    def _serve(self, due_us: float) -> None:
        """On each queue that has nothing on the wire, sends what was rung of its first burst."""
        if due_us != self._next_service_us:
            return
        self._next_service_us = np.inf
        reserved, issued, requests = self._reserved, self._issued, self.unsent
        queues, index = requests[QUEUE], requests[INDEX]
        ranks, peers, _ = self.ends(queues)
        via_nic = self.via_nic(ranks, peers)
        idle = self._idle_from_us[queues] <= self._devices.env.now + EPSILON_US
        rings = (requests[RING] > 0) & self._hears_doorbells
        if self.checks_credit:
            # A request is written, and can ring, only once its slot is free.
            rings &= idle & (index < issued[queues] + self.depth)
        # A ring announces the ringer's own slot and all before it, and none after.
        np.maximum.at(self.rung, queues, (index + 1) * (rings | ~via_nic))

        first = np.flatnonzero(index == issued[queues])
        self._head[queues[first]] = first
        heads = self._head[queues]
        ready = idle & (index < self.rung[queues]) & (requests[BURST] == requests[BURST, heads])
        posts = requests[POST, heads]
        if not self.checks_credit and (lapped := ready & via_nic & (index + self.depth < reserved[queues])).any():
            self.overwritten = np.hstack([self.overwritten, requests[:, lapped]])
            requests[SERIAL, lapped], requests[FLAGS, lapped] = NO_TOKENS, NO_FLAGS
        if ready.all():
            self._unsent = blank_requests(0)
        else:
            self._serve_when_idle(self._idle_from_us[queues[~idle]])
            self._unsent, requests = requests.compress(~ready, axis=1), requests.compress(ready, axis=1)
            posts, ranks, peers, via_nic = posts[ready], ranks[ready], peers[ready], via_nic[ready]
        if requests.size:
            self._issue(requests, posts, ranks, peers, via_nic)

    def _serve_when_idle(self, idle_from_us: Floats) -> None:
        # Queues that fall idle close together are served together.
        soonest_us = self._devices.env.now + self._devices.network.patience_us
        self._serve_at(max(float(idle_from_us.min(initial=np.inf)), soonest_us))

    def _issue(self, requests: Ints, posts: Ints, ranks: Ints, peers: Ints, via_nic: Bools) -> None:
        """`posts` gives, for each request, the post that the first one on its queue came in."""
        topology, queues = self._devices.topology, requests[QUEUE]
        np.add.at(self._issued, queues, 1)
        self._idle_from_us[queues] = np.inf
        if self._wiring is not None:
            meant, peers = peers, self.connected_to(queues)
            self.misdelivered = np.hstack([self.misdelivered, requests[:, peers != meant]])

        flows = (posts * self.num_ranks + peers) * 2 + via_nic
        order = stable_order(flows)
        starts, lengths = runs(flows[order])
        first = order[starts]
        ranks, peers, via_nic = ranks[first], peers[first], via_nic[first]
        if len(cut := np.flatnonzero(via_nic & ~topology.on_one_network(ranks, peers))):
            raise InputError(f"rank {ranks[cut[0]]} sends to rank {peers[cut[0]]}, but no network joins them")
        is_get = requests[IS_GET, first] > 0
        sources, targets = np.where(is_get, peers, ranks), np.where(is_get, ranks, peers)
        links = topology.routes(sources, targets, via_nic)
        one_way_us = topology.links.latency_us[links].sum(axis=0)
        batch = _Batch(requests, order, starts, lengths, targets, one_way_us * (1 + is_get), 2 * one_way_us)

        size_bytes = np.add.reduceat(requests[SIZE, order], starts).astype(float)
        stoppers = self._devices.network.enter(sources, targets, links, size_bytes)
        for flow in np.flatnonzero(stoppers):
            lost = requests[:, order[starts[flow] : starts[flow] + lengths[flow]]]
            line = self._devices.network.cut_line(stoppers[flow], sources[flow], targets[flow])
            self.severed, size_bytes[flow] = np.hstack([self.severed, lost]), -1
            self.cut_lines |= dict.fromkeys(lost[QUEUE].tolist(), line)
        if len(empty := np.flatnonzero(size_bytes == 0)):
            self._deliver(batch, empty, np.full(len(empty), self._devices.env.now))
        if len(loaded := np.flatnonzero(size_bytes > 0)):
            paths = Paths(np.vstack([links, requests[LIMIT, first]]).take(loaded, axis=1))
            self._devices.network.send(
                paths, size_bytes[loaded], lambda flows, sent_us: self._deliver(batch, loaded[flows], sent_us)
            )

    def _deliver(self, batch: _Batch, flows: Ints, sent_us: Floats) -> None:
        lengths = batch.lengths[flows]
        chosen = batch.order[ranges(batch.starts[flows], lengths)]
        queues, serials, flag_numbers = (batch.requests[row].take(chosen) for row in (QUEUE, SERIAL, FLAGS))
        landing_ranks = batch.landing_ranks[flows].repeat(lengths)
        landing_us = (sent_us + batch.landing_delay_us[flows]).repeat(lengths)
        completed_us = (sent_us + batch.round_trip_us[flows]).repeat(lengths)
        if schedule := self._devices.schedule:
            return_us, own_us = completed_us - landing_us, landing_us + schedule.delays_us(len(chosen))
            in_order_us = self._in_order(queues, own_us)
            landing_us = np.where(self._may_overtake(batch.requests[:, chosen]), own_us, in_order_us)
            completed_us = in_order_us + return_us

        if len(data := np.flatnonzero(serials != NO_TOKENS)):
            self._devices.ledger.land(serials[data], landing_ranks[data], landing_us[data])
        for number in np.flatnonzero(np.bincount(flag_numbers + 1)[1:]):
            flags, signals = self._devices.flags[number], np.flatnonzero(flag_numbers == number)
            words, amounts = (batch.requests[row].take(chosen[signals]) for row in (WORD, AMOUNT))
            self._add(flags, landing_ranks[signals] * flags.num_words + words, amounts, landing_us[signals])
        self._add(self.completed, queues, 1, completed_us)
        self._idle_from_us[queues] = sent_us.repeat(lengths)
        if self._posted or self._unsent.size:
            self._serve_when_idle(sent_us)

    def _add(self, counters: Counters, addresses: Ints, amounts: Ints | int, times_us: Floats) -> None:
        if self._devices.schedule:
            self._devices.landings.expect(counters, addresses, amounts, times_us)
        else:
            counters.add(addresses, amounts, times_us)

    def _may_overtake(self, requests: Ints) -> Bools:
        """Stores pass each other, as do plain writes under adaptive routing. An atomic, or a release, waits."""
        ranks, peers, _ = self.ends(requests[QUEUE])
        is_data, adaptive = requests[FLAGS] == NO_FLAGS, self._devices.topology.hosts.network_routing == "adaptive"
        return np.where(self.via_nic(ranks, peers), adaptive & (is_data | (requests[PLAIN] > 0)), is_data)

    def _in_order(self, queues: Ints, own_us: Floats) -> Floats:
        """When each request, and all before it on its queue, will have landed."""
        in_order_us, latest_us = [], self._ordered_us
        for queue, time_us in zip(queues.tolist(), own_us.tolist(), strict=True):
            latest_us[queue] = time_us = max(time_us, latest_us.item(queue))
            in_order_us.append(time_us)
        return np.array(in_order_us)
