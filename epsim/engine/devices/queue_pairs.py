"""The send queues of RDMA QPs. A NIC sends only what a doorbell has announced.

`TimedQueuePairs` serves them in bulk and with times. `ScheduledQueuePairs` serves them one step at a time.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Bools, Floats, Ints
from epsim._util.errors import InputError
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.counters import Counters
from epsim.engine.devices.message_costs import Ordering, Proxy
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.token_buffers import Region
from epsim.engine.devices.trace import TraceEvent


@dataclass(slots=True)
class Posting:
    """What the race checker must know about the requests of one verb."""

    event: TraceEvent
    token_tag: int
    source: Region | None = None
    target: Region | None = None
    carriers: Ints | None = None
    is_late: bool = False
    """Whether the `reorder` fault makes the data land after everything that should follow it."""
    is_relaxed: bool = False
    fences: Sequence[TraceEvent] = ()
    """The rank's fences so far, which are all that a relaxed signal follows."""
    posters: int = 1


class QueuePairs(ABC):
    """`per_peer` QPs from every rank to every rank, each `depth` requests deep. `World.queue_pairs` creates them.

    Requests on one QP take effect in order. Ranks with the same `mapped` number store directly into each other's
    memory, which keeps that order but has no doorbell and no depth. On a network that delivers in any order, only
    `ordering` keeps a signal behind its data. With a `proxy`, CPU threads post the requests that cross a NIC.

    Three arguments model defects. If `checks_credit` is False, posting does not wait for a free slot, and overwrites
    requests that are a full queue behind. If `hears_doorbells` is False, doorbells are written where the NIC does not
    read them. `wiring[peer, qp]` is the rank that a QP is really connected to, which may differ from `peer`.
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
        proxy: Proxy | None,
        ordering: Ordering,
    ) -> None:
        self._devices, self.num_ranks = devices, devices.topology.num_ranks
        self.per_peer, self.depth, self.checks_credit = per_peer, depth, checks_credit
        self._mapped, self._hears_doorbells, self._wiring = mapped, hears_doorbells, wiring
        self.proxy, self._ordering = proxy, ordering
        self._is_unordered = ordering == "network" and not devices.topology.network.ordered_delivery
        self.overtaking_line = ""
        """In a timed run, the line that reports the first signal that landed before its data."""
        self.completed = Counters(devices.env, self.num_ranks, self.num_ranks * per_peer)
        """The number of completed requests. A queue's number is its address in these counters."""
        self.polled = Counter[int]()
        """By queue, the number of completions that `Poll` has taken."""
        # Per queue, these count the requests that were posted, and those that a doorbell has announced.
        self._reserved, self.rung = np.zeros((2, self.completed.values.size), np.int64)
        # These hold the requests that were lost to a queue overrun, a miswired QP and a cut link.
        self.overwritten = self.misdelivered = self.severed = wr.to_table([])
        self.cut_lines: dict[int, str] = {}
        """For each queue that a cut link has stopped, the line that reports it."""
        self._start()

    @abstractmethod
    def post(self, requests: wr.Posted, posting: Posting | None) -> None:
        """Appends the work requests of one verb to their queues. `posting` is given only under a schedule."""

    @abstractmethod
    def ring(self, rank: int, event: TraceEvent | None) -> None:
        """Rings the doorbell for everything that the rank has posted."""

    @property
    @abstractmethod
    def unsent(self) -> Ints:
        """The work requests that were posted, and that no NIC has taken yet."""

    @abstractmethod
    def completions(self, rank: int, words: Ints, counts: Ints) -> list[TraceEvent]:
        """Returns the trace's events at which some of the rank's queues completed that many requests."""

    @abstractmethod
    def check_poll(self, queue: int, count: int) -> None:
        """Raises `InputError` if the queue's first `count` completions cannot be told from the next."""

    @abstractmethod
    def count_traffic(self) -> None:
        """Adds to the network's totals whatever was sent and is not yet in them."""

    @abstractmethod
    def _start(self) -> None:
        """Creates the state of the way in which the queues are served."""

    @property
    def adds_remotely(self) -> bool:
        """Whether a signal that crosses a NIC can be an atomic add: by the NIC, or by the peer's proxy or counter."""
        return self._devices.topology.network.atomics or bool(self.proxy) or self._ordering == "receiver"

    @property
    def max_outstanding(self) -> int:
        """The number of incomplete requests that fill a NIC's queue, or its proxy's FIFO."""
        return min(self.depth, self.proxy.fifo_depth) if self.proxy else self.depth

    @property
    def reserved(self) -> Ints:
        """The number of requests posted so far, as ranks x queues per rank."""
        return self._reserved.reshape(self.num_ranks, -1)

    def queues(self, rank: int, peers: Ints | int, qp: Ints | int) -> Ints:
        """Returns the number of the send queue from `rank` to each peer. `ends` is the inverse."""
        return np.asarray((rank * self.num_ranks + peers) * self.per_peer + qp)

    def ends(self, queues: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns the rank, the peer and the QP index of each queue."""
        pairs = queues // self.per_peer
        ranks = pairs // self.num_ranks
        return ranks, pairs - ranks * self.num_ranks, queues - pairs * self.per_peer

    def connected_to(self, queues: Ints) -> Ints:
        """Returns the rank that each queue really delivers to."""
        ranks, peers, qps = self.ends(queues)
        return peers if self._wiring is None else np.where(self.via_nic(ranks, peers), self._wiring[peers, qps], peers)

    def via_nic(self, ranks: Ints | int, peers: Ints) -> Bools:
        """Returns whether each peer is reached through a NIC, and not by stores into mapped memory."""
        return np.ones(len(peers), bool) if self._mapped is None else self._mapped[ranks] != self._mapped[peers]

    def _route(
        self, ranks: Ints, peers: Ints, via_nic: Bools, is_get: Bools, size_bytes: Floats
    ) -> tuple[Ints, Ints, dict[int, str]]:
        """Counts messages, and returns their routes, the ranks that they land on, and a line for each that is cut."""
        topology, network = self._devices.topology, self._devices.network
        if len(unreachable := np.flatnonzero(via_nic & ~topology.on_one_network(ranks, peers))):
            rank, peer = ranks[unreachable[0]], peers[unreachable[0]]
            raise InputError(f"rank {rank} sends to rank {peer}, but no network joins them")
        sources, targets = np.where(is_get, peers, ranks), np.where(is_get, ranks, peers)
        links = topology.routes(sources, targets, via_nic)
        cut_links = network.record_messages(sources, targets, via_nic, links, size_bytes)
        cut = np.flatnonzero(cut_links).tolist()
        return links, targets, {n: network.describe_cut_link(cut_links[n], sources[n], targets[n]) for n in cut}
