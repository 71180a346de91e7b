"""The senders and receivers of a pipeline's ring buffers, for the two models that follow every chunk and credit."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, TypeVar

import numpy as np

from epsim._util.errors import InputError
from epsim.engine.devices import work_requests as wr
from epsim.engine.devices.pipeline_hops import PipelineHop, StarvedRing
from epsim.engine.known_failures import has_idle_warps


@dataclass(eq=False)
class RingEndpoint:
    """One leg of one hop on one channel: a sender that fills a ring, or a receiver that empties one.

    The counts are in tokens, from the start of the pipeline's run.
    """

    hop: PipelineHop
    leg: int
    channel: int
    num_channels: int
    total: int
    sent: int = 0
    landed: int = 0
    """The ring's tail, as its consumers see it."""
    returned: int = 0
    """The ring's head, as its consumers have reported it."""
    credited: int = 0
    """The ring's head, as the sender sees it."""
    producers: list[Self] = field(default_factory=list)
    """The endpoints of the hop before, whose rings this one reads."""
    consumers: list[Self] = field(default_factory=list)
    """The endpoints of the next hop, which read this one's ring."""

    def __post_init__(self) -> None:
        stage, leg = self.hop.stage, self.leg
        self.lane, self.held_slots = stage.legs.lane.item(leg), stage.held_slots.item(leg)
        self.source, self.target = stage.legs.source.item(leg), stage.legs.target.item(leg)
        self.rank = self.target if self.hop.receives else self.source
        """The rank that runs this endpoint."""
        self.capacity = math.inf if self.hop.receives or stage.capacity is None else stage.capacity

    @property
    def available(self) -> int:
        """The tokens that its producers have supplied so far. A leg's tokens are spread evenly through its lane."""
        total = self.total
        return min([each.landed * total // each.total for each in self.producers]) if self.producers else total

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

    @property
    def next_chunk(self) -> int:
        """The number of tokens that it could send now, if it had the credit."""
        full_chunk = min(self.total - self.sent, self.hop.stage.chunk)
        num_tokens = min(self.available - self.sent, full_chunk)
        return 0 if self.hop.waits_for_full_chunk and num_tokens < full_chunk else max(num_tokens, 0)

    @cached_property
    def head_word(self) -> int:
        """The word of the stage's `Heads` in which its credits arrive."""
        heads = self.hop.stage.heads
        assert heads
        return self.channel * heads.flags.num_words // self.num_channels + self.target // heads.ranks_per_peer

    def free_slots(self) -> int:
        """Returns the number of slots for which its consumers now return credit, and counts them as returned."""
        num_freed = 0 if math.isinf(self.capacity) else self.consumed - self.returned
        if num_freed < (self.hop.stage.chunk if self.hop.stage.heads else 1):
            return 0
        self.returned += num_freed
        return num_freed

    def credit_request(self, num_freed: int, post_id: int) -> wr.Posted:
        """Returns the work request that adds credit to the stage's `Heads`."""
        heads, qp = self.hop.stage.heads, self.num_channels + self.channel
        assert heads
        if qp >= heads.qps.per_peer:
            raise InputError(
                f"a ring's credits use QP {qp}, but there are only {heads.qps.per_peer} QPs per peer."
                " Heads needs two QPs per channel"
            )
        return {
            wr.QUEUE: heads.qps.queues(self.target, self.source, qp).reshape(1),
            wr.POST_ID: post_id,
            wr.RINGS_DOORBELL: True,
            wr.FLAGS: heads.flags.number,
            wr.WORD: self.head_word,
            wr.ADDEND: num_freed,
        }

    def as_starved(self) -> StarvedRing | None:
        is_starved = self.sent < self.total and self.credited < self.credit_needed
        return StarvedRing(self.hop.stage, self.leg, self.sent - self.credited) if is_starved else None


Endpoint = TypeVar("Endpoint", bound=RingEndpoint)


def build_endpoints(kind: type[Endpoint], hops: list[PipelineHop], num_channels: int) -> list[Endpoint]:
    """Returns the endpoints of all channels, each connected to its producers and consumers.

    A receiver's producer is the sender of its own leg. A sender's producers are all of its lane in the hop before.
    """
    endpoints: list[Endpoint] = []
    # A channel beyond the number of a leg's tokens has none.
    for channel in range(min(num_channels, max(int(hop.stage.legs.tokens.max()) for hop in hops))):
        previous_hop: list[Endpoint] = []
        for hop in hops:
            totals = (hop.stage.legs.tokens + num_channels - 1 - channel) // num_channels
            this_hop = [
                kind(hop, leg, channel, num_channels, totals.item(leg)) for leg in np.flatnonzero(totals).tolist()
            ]
            producers: dict[int, list[Endpoint]] = {}
            for producer in previous_hop:
                producers.setdefault(producer.leg if hop.receives else producer.lane, []).append(producer)
            for endpoint in this_hop:
                endpoint.producers = producers.get(endpoint.leg if hop.receives else endpoint.lane, [])
                for producer in endpoint.producers:
                    producer.consumers.append(endpoint)
            endpoints += this_hop
            previous_hop = this_hop
    return endpoints
