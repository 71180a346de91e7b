"""The detailed model of a pipeline's ring buffers, which follows every chunk and every credit.

Schedules use this model, and it is the reference that the flow model is tested against.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from epsim._util.arrays import Floats
from epsim._util.errors import InputError
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.pipeline import Heads, Pipeline
from epsim.engine.devices.pipeline_hops import OnLanesFinished, PipelineHop, StarvedRing, with_queueing
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.known_failures import has_idle_warps
from epsim.engine.simpy_events import call_at
from epsim.fabric.max_min_fairness import FlowPaths
from epsim.formats.result import Finding

_FIXES = {
    "ring-overrun": "Drain every QP before the barrier that precedes a reset, so that no credit is still in flight.",
    "ring-not-clean": "Reset the rings before every use, and pass a barrier before any peer writes to them.",
    "tail-before-tokens": "Publish a ring's tail with an atomic, in a memory window with strict ordering.",
}


@dataclass(eq=False)
class _RingEndpoint:
    """One leg of one hop on one channel: a sender that fills a ring, or a receiver that empties one.

    The counts are in tokens, from the start of the pipeline's run.
    """

    hop: PipelineHop
    leg: int
    channel: int
    total: int
    least_us: float
    """The time that its warps need for all its tokens."""
    started: int = 0
    sent: int = 0
    landed: int = 0
    """The ring's tail, as its consumers see it."""
    first_landed_us: float = math.inf
    visible_us: float = 0.0
    """The time at which the tokens below that tail are really in memory."""
    returned: int = 0
    """The ring's head, as its consumers have reported it."""
    credited: int = 0
    """The ring's head, as the sender sees it."""
    awaits_credit: bool = False
    producers: list["_RingEndpoint"] = field(default_factory=list)
    """The endpoints of the hop before, whose rings this one reads."""
    consumers: list["_RingEndpoint"] = field(default_factory=list)
    """The endpoints of the next hop, which read this one's ring."""

    @cached_property
    def source(self) -> int:
        return int(self.hop.stage.legs.source[self.leg])

    @cached_property
    def target(self) -> int:
        return int(self.hop.stage.legs.target[self.leg])

    @cached_property
    def rank(self) -> int:
        """The rank that runs this endpoint."""
        return self.target if self.hop.receives else self.source

    @cached_property
    def held_slots(self) -> int:
        return int(self.hop.stage.held_slots[self.leg])

    @property
    def lane(self) -> int:
        return int(self.hop.stage.legs.lane[self.leg])

    @property
    def capacity(self) -> float:
        return math.inf if self.hop.receives or self.hop.stage.capacity is None else self.hop.stage.capacity

    @property
    def available(self) -> int:
        """The tokens that its producers have supplied so far. A leg's tokens are spread evenly through its lane."""
        return min((each.landed * self.total // each.total for each in self.producers), default=self.total)

    @property
    def taken(self) -> int:
        """The tokens that it has taken from its producers' rings. An RDMA sender stages a chunk as tokens arrive."""
        return min(self.available, self.sent + self.hop.stage.chunk) if self.hop.waits_for_full_chunk else self.sent

    @property
    def consumed(self) -> int:
        """The progress of the slowest consumer of its ring. A consumer skips the slots that hold no token for it."""
        if any(not each.hop.receives and has_idle_warps(each.hop.stage) for each in self.consumers):
            return 0
        taken = min([self.landed, *(((each.taken + 1) * self.total - 1) // each.total for each in self.consumers)])
        return max(taken - self.held_slots, 0)

    @property
    def credit_needed(self) -> float:
        """The head that the sender must see before it has room for another chunk."""
        return self.sent + self.hop.stage.chunk - self.capacity


class RingChunkModel:
    """Moves one pipeline's tokens chunk by chunk. Each rank's endpoints start when that rank joins."""

    def __init__(
        self, devices: Devices, pipeline: Pipeline, hops: list[PipelineHop], on_finished: OnLanesFinished
    ) -> None:
        self._devices, self._env, self._on_finished = devices, devices.env, on_finished
        self._num_channels, self._tails, self._joined = pipeline.channels, pipeline.tails, set[int]()
        self.corruption: Finding | None = None
        """The first reason why tokens were corrupted."""
        self._corrupt_lanes: set[int] = set()
        least_us = [_least_us(hop, devices.network.capacities) for hop in hops]
        self._endpoints = [
            endpoint
            for channel in range(self._num_channels)
            for endpoint in _build_endpoints(hops, least_us, channel, self._num_channels)
        ]
        self._num_endpoints_left = np.bincount([endpoint.lane for endpoint in self._endpoints])

    def join(self, rank: int) -> None:
        self._joined.add(rank)
        if self._tails:
            reset_us = self._tails.clean_since_us.get(rank, 0.0)
            self._tails.clean_since_us[rank] = math.inf
            for endpoint in (endpoint for endpoint in self._endpoints if endpoint.target == rank):
                if math.isinf(reset_us):
                    self._mark_corrupt(endpoint, "ring-not-clean", "its tail still counts the last call's tokens")
                elif endpoint.first_landed_us < reset_us:
                    self._mark_corrupt(endpoint, "ring-not-clean", "its tail was written, and then reset")
        for endpoint in self._endpoints:
            if endpoint.rank == rank:
                self._try_to_send(endpoint)

    def starved_rings(self) -> list[StarvedRing]:
        return [
            StarvedRing(endpoint.hop.stage, endpoint.leg, endpoint.sent - endpoint.credited)
            for endpoint in self._endpoints
            if endpoint.sent < endpoint.total and endpoint.credited < endpoint.credit_needed
        ]

    def _try_to_send(self, endpoint: _RingEndpoint) -> None:
        """Starts the endpoint's next transfer if it is idle, and has both tokens and credit."""
        if endpoint.rank not in self._joined:
            return
        hop = endpoint.hop
        full_chunk = min(endpoint.total - endpoint.sent, hop.stage.chunk)
        num_tokens = min(endpoint.available - endpoint.sent, full_chunk)
        is_busy = endpoint.started > endpoint.sent
        if num_tokens <= 0 or is_busy or (hop.waits_for_full_chunk and num_tokens < full_chunk):
            return
        if endpoint.credited < endpoint.credit_needed:
            self._wait_for_credit(endpoint)
            return
        endpoint.started += num_tokens
        if endpoint.started - endpoint.consumed > endpoint.capacity:
            reason = "the sender holds a credit from before the reset, and overwrites a slot"
            self._mark_corrupt(endpoint, "ring-overrun", reason)
        for producer in endpoint.producers:
            if producer.visible_us > self._env.now:
                reason = "the reader sees the new tail, and reads slots too soon"
                self._mark_corrupt(producer, "tail-before-tokens", reason)
        earliest_us = self._env.now + endpoint.least_us * num_tokens / endpoint.total
        self._devices.network.send(
            FlowPaths(hop.links[:, [endpoint.leg]], hop.token_bytes[:, np.newaxis]),
            np.array([float(num_tokens)]),
            lambda _, sent_us: call_at(self._env, max(sent_us[0], earliest_us), partial(self._on_sent, endpoint)),
        )

    def _on_sent(self, endpoint: _RingEndpoint) -> None:
        endpoint.sent = endpoint.started
        landing_us = self._env.now + endpoint.hop.latency_us[endpoint.leg]
        call_at(self._env, landing_us, partial(self._on_landed, endpoint, endpoint.sent))
        for producer in endpoint.producers:
            self._return_credit(producer)
        self._try_to_send(endpoint)

    def _on_landed(self, endpoint: _RingEndpoint, tail: int) -> None:
        endpoint.landed, schedule, hop = tail, self._devices.schedule, endpoint.hop
        endpoint.first_landed_us = min(endpoint.first_landed_us, self._env.now)
        if schedule and not (hop.receives or hop.stage.in_order) and endpoint.source != endpoint.target:
            endpoint.visible_us = max(endpoint.visible_us, self._env.now + schedule.delays_us(1)[0])
        self._return_credit(endpoint)
        for consumer in endpoint.consumers:
            self._try_to_send(consumer)
            if consumer.hop.waits_for_full_chunk:  # Staging a token frees its slot before the chunk is sent.
                for producer in consumer.producers:
                    self._return_credit(producer)
        if tail == endpoint.total:
            lane = endpoint.lane
            self._num_endpoints_left[lane] -= 1
            if not self._num_endpoints_left[lane]:
                self._on_finished(np.array([lane]), np.array([self._env.now]), lane not in self._corrupt_lanes)

    def _return_credit(self, sender: _RingEndpoint) -> None:
        """Tells a ring's sender about the slots that its consumers have freed."""
        if math.isinf(sender.capacity):
            return
        heads, num_freed = sender.hop.stage.heads, sender.consumed - sender.returned
        if num_freed < (sender.hop.stage.chunk if heads else 1):
            return
        sender.returned += num_freed
        if heads:
            if (qp := self._num_channels + sender.channel) >= heads.qps.per_peer:
                raise InputError(
                    f"a ring's credits use QP {qp}, but there are only {heads.qps.per_peer} QPs per peer."
                    " Heads needs two QPs per channel"
                )
            request = wr.allocate(1)
            request[wr.QUEUE] = heads.qps.queues(sender.target, sender.source, qp)
            request[[wr.RINGS_DOORBELL, wr.FLAGS, wr.ADDEND], 0] = 1, heads.flags.number, num_freed
            request[wr.WORD] = self._head_word(sender, heads)
            heads.qps.post(request)
        else:
            arrival_us = self._env.now + sender.hop.latency_us[sender.leg]
            call_at(self._env, arrival_us, partial(self._on_credit, sender, sender.returned))

    def _wait_for_credit(self, sender: _RingEndpoint) -> None:
        # Without `Heads` there is no flag to wait on, because `_return_credit` calls the sender itself.
        if (heads := sender.hop.stage.heads) and not sender.awaits_credit:
            sender.awaits_credit, head = True, int(sender.credit_needed)
            reached = heads.flags.wait(sender.source, np.array([self._head_word(sender, heads)]), head)
            reached.callbacks.append(lambda _: self._on_credit(sender, head))

    def _on_credit(self, sender: _RingEndpoint, head: int) -> None:
        sender.credited, sender.awaits_credit = max(sender.credited, head), False
        self._try_to_send(sender)

    def _head_word(self, sender: _RingEndpoint, heads: Heads) -> int:
        return sender.channel * heads.flags.num_words // self._num_channels + sender.target // heads.ranks_per_peer

    def _mark_corrupt(self, endpoint: _RingEndpoint, finding_id: str, reason: str) -> None:
        self._corrupt_lanes.add(endpoint.lane)
        if self.corruption is None:
            message = f"ring from rank {endpoint.source} to rank {endpoint.target}: {reason}"
            self.corruption = Finding(id=finding_id, message=message, fix=_FIXES[finding_id])


def _least_us(hop: PipelineHop, capacities: Floats) -> Floats:
    """Returns the time that each leg's warps need. This model does not follow their accesses either."""
    if not hop.has_warps:
        return np.zeros_like(hop.latency_us)
    return with_queueing(*hop.warps_and_hbm_us(hop.link_us(capacities)))


def _build_endpoints(
    hops: list[PipelineHop], least_us: list[Floats], channel: int, num_channels: int
) -> list[_RingEndpoint]:
    """Returns one channel's endpoints, each connected to its producers and consumers.

    A receiver's producer is the sender of its own leg. A sender's producers are all of its lane in the hop before.
    """
    endpoints: list[_RingEndpoint] = []
    previous_hop: list[_RingEndpoint] = []
    for hop, hop_us in zip(hops, least_us, strict=True):
        totals = (hop.stage.legs.tokens + num_channels - 1 - channel) // num_channels
        this_hop = [
            _RingEndpoint(hop, leg, channel, total, hop_us[leg]) for leg, total in enumerate(totals.tolist()) if total
        ]
        producers: dict[int, list[_RingEndpoint]] = {}
        for producer in previous_hop:
            producers.setdefault(producer.leg if hop.receives else producer.lane, []).append(producer)
        for endpoint in this_hop:
            endpoint.producers = producers.get(endpoint.leg if hop.receives else endpoint.lane, [])
            for producer in endpoint.producers:
                producer.consumers.append(endpoint)
        endpoints += this_hop
        previous_hop = this_hop
    return endpoints
