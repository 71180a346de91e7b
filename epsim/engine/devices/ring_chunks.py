"""A pipeline in the fine: every ring is followed chunk by chunk and credit by credit. It is the lanes' reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from epsim._util.errors import InputError
from epsim.engine.devices import queue_pairs
from epsim.engine.devices.pipeline import Heads, Hop, Pipeline
from epsim.engine.devices.queue_pairs import Devices
from epsim.engine.devices.ring_flows import OnEnd
from epsim.engine.simpy_events import call_at
from epsim.fabric.max_min_fairness import Paths
from epsim.formats.result import Finding

_FIXES = {
    "ring-overrun": "Drain every QP before the barrier that precedes a reset, so that no credit is on its way.",
    "ring-not-clean": "Reset the rings before every use, and pass a barrier before any peer writes to them.",
    "tail-before-tokens": "Publish a ring's tail with an atomic, in a window with strict ordering.",
}


@dataclass(eq=False)
class _Mover:
    """One leg of one hop on one channel: a sender that fills a ring, or the receiver that empties it."""

    hop: Hop
    leg: int
    channel: int
    total: int
    started: int = 0
    sent: int = 0
    landed: int = 0
    """The ring's tail, as its consumers see it."""
    first_landed_us: float = math.inf
    visible_us: float = 0.0
    """When the tokens below that tail are really there."""
    returned: int = 0
    """The ring's head, as its consumers have reported it."""
    credited: int = 0
    """The ring's head, as the sender sees it."""
    awaits_credit: bool = False
    feeders: list["_Mover"] = field(default_factory=list)
    consumers: list["_Mover"] = field(default_factory=list)

    @cached_property
    def ends(self) -> tuple[int, int]:
        return int(self.hop.stage.legs.source[self.leg]), int(self.hop.stage.legs.target[self.leg])

    @property
    def lane(self) -> int:
        return int(self.hop.stage.legs.lane[self.leg])

    @property
    def capacity(self) -> float:
        return math.inf if self.hop.receives or self.hop.stage.capacity is None else self.hop.stage.capacity

    @property
    def in_hand(self) -> int:
        """Tokens that it could have moved by now. Those of a leg are spread evenly through its lane."""
        return min((feeder.landed * self.total // feeder.total for feeder in self.feeders), default=self.total)

    @property
    def taken(self) -> int:
        """Tokens that it has taken out of its feeders' rings. A write is staged as they come."""
        return min(self.in_hand, self.sent + self.hop.stage.chunk) if self.hop.waits_for_full_chunk else self.sent

    @property
    def consumed(self) -> int:
        """The slowest consumer's progress. One with no token in the next slots skips them."""
        if any(not other.hop.receives and other.hop.stage.workers > other.hop.stage.chunk for other in self.consumers):
            return 0
        return min([self.landed, *(((other.taken + 1) * self.total - 1) // other.total for other in self.consumers)])

    @property
    def credit_needed(self) -> float:
        return self.sent + self.hop.stage.chunk - self.capacity


class Rings:
    def __init__(self, devices: Devices, pipeline: Pipeline, hops: list[Hop], on_end: OnEnd) -> None:
        self._devices, self._env, self._channels, self._on_end = devices, devices.env, pipeline.channels, on_end
        self.spoiled: list[Finding] = []
        self._spoiled_lanes: set[int] = set()
        self._movers = [mover for channel in range(self._channels) for mover in _wire(hops, channel, self._channels)]
        self._movers_left = np.bincount([mover.lane for mover in self._movers])
        self._tails, self._joined = pipeline.tails, set[int]()

    def join(self, rank: int) -> None:
        self._joined.add(rank)
        if self._tails:
            reset_us = self._tails.clean_since_us.get(rank, 0.0)
            self._tails.clean_since_us[rank] = math.inf
            for mover in (mover for mover in self._movers if mover.ends[1] == rank):
                if math.isinf(reset_us):
                    self._spoil(mover, "ring-not-clean", "its tail still counts the last call's tokens")
                elif mover.first_landed_us < reset_us:
                    self._spoil(mover, "ring-not-clean", "its tail was written, and then reset")
        for mover in self._movers:
            if mover.ends[mover.hop.receives] == rank:
                self._move(mover)

    def starved(self) -> Iterator[str]:
        for mover in self._movers:
            if mover.sent < mover.total and mover.credited < mover.credit_needed:
                yield mover.hop.stage.starved(mover.leg, in_use=mover.sent - mover.credited)

    def _move(self, mover: _Mover) -> None:
        if mover.ends[mover.hop.receives] not in self._joined:
            return
        whole = min(mover.total - mover.sent, mover.hop.stage.chunk)
        count = min(mover.in_hand - mover.sent, whole)
        if count <= 0 or mover.started > mover.sent or (mover.hop.waits_for_full_chunk and count < whole):
            return
        if mover.credited < mover.credit_needed:
            self._await_credit(mover)
            return
        mover.started += count
        if mover.started - mover.consumed > mover.capacity:
            self._spoil(mover, "ring-overrun", "the sender holds a credit from before the reset, and overwrites a slot")
        for feeder in mover.feeders:
            if feeder.visible_us > self._env.now:
                self._spoil(feeder, "tail-before-tokens", "the reader sees the new tail, and reads slots too soon")
        paths = Paths(mover.hop.links[:, [mover.leg]], mover.hop.token_bytes[:, np.newaxis])
        self._devices.network.send(
            paths, np.array([float(count)]), lambda _, at_us: call_at(self._env, at_us[0], partial(self._sent, mover))
        )

    def _sent(self, mover: _Mover) -> None:
        mover.sent = mover.started
        call_at(self._env, self._env.now + mover.hop.latency_us[mover.leg], partial(self._land, mover, mover.sent))
        for feeder in mover.feeders:
            self._return_credit(feeder)
        self._move(mover)

    def _land(self, mover: _Mover, tail: int) -> None:
        mover.landed, schedule = tail, self._devices.schedule
        mover.first_landed_us = min(mover.first_landed_us, self._env.now)
        if schedule and not (mover.hop.receives or mover.hop.stage.in_order) and len(set(mover.ends)) > 1:
            mover.visible_us = max(mover.visible_us, self._env.now + schedule.delays_us(1)[0])
        self._return_credit(mover)
        for consumer in mover.consumers:
            self._move(consumer)
            if consumer.hop.waits_for_full_chunk:
                for feeder in consumer.feeders:
                    self._return_credit(feeder)
        if tail == mover.total:
            self._movers_left[mover.lane] -= 1
            if not self._movers_left[mover.lane]:
                self._on_end(np.array([mover.lane]), np.array([self._env.now]), mover.lane not in self._spoiled_lanes)

    def _return_credit(self, mover: _Mover) -> None:
        if math.isinf(mover.capacity):
            return
        heads, freed = mover.hop.stage.heads, mover.consumed - mover.returned
        if freed < (mover.hop.stage.chunk if heads else 1):
            return
        mover.returned += freed
        if heads:
            source, target = mover.ends
            request = queue_pairs.blank_requests(1)
            if (qp := self._channels + mover.channel) >= heads.qps.per_peer:
                raise InputError(f"a ring's credits go on QP {qp}, and there are {heads.qps.per_peer} to each peer")
            request[queue_pairs.QUEUE] = heads.qps.queues(target, source, qp)
            request[[queue_pairs.RING, queue_pairs.FLAGS, queue_pairs.AMOUNT], 0] = 1, heads.flags.number, freed
            request[queue_pairs.WORD] = self._head_word(mover, heads)
            heads.qps.post(request)
        else:
            arrival_us = self._env.now + mover.hop.latency_us[mover.leg]
            call_at(self._env, arrival_us, partial(self._credit, mover, mover.returned))

    def _await_credit(self, mover: _Mover) -> None:
        if (heads := mover.hop.stage.heads) and not mover.awaits_credit:
            mover.awaits_credit, head = True, int(mover.credit_needed)
            seen = heads.flags.wait(mover.ends[0], np.array([self._head_word(mover, heads)]), head)
            seen.callbacks.append(lambda _: self._credit(mover, head))

    def _credit(self, mover: _Mover, head: int) -> None:
        mover.credited, mover.awaits_credit = max(mover.credited, head), False
        self._move(mover)

    def _head_word(self, mover: _Mover, heads: Heads) -> int:
        return mover.channel * heads.flags.num_words // self._channels + mover.ends[1] // heads.ranks_per_peer

    def _spoil(self, mover: _Mover, name: str, what: str) -> None:
        self._spoiled_lanes.add(mover.lane)
        if not self.spoiled:
            message = "ring from rank {} to rank {}: {}".format(*mover.ends, what)
            self.spoiled.append(Finding(id=name, message=message, fix=_FIXES[name]))


def _wire(hops: list[Hop], channel: int, channels: int) -> list[_Mover]:
    """One channel's movers. A receiver is fed by its own leg, and a sender by all of its lane's earlier legs."""
    rows: list[list[_Mover]] = []
    for hop in hops:
        totals = (hop.stage.legs.tokens + channels - 1 - channel) // channels
        row = [_Mover(hop, leg, channel, total) for leg, total in enumerate(totals.tolist()) if total]
        earlier: dict[int, list[_Mover]] = {}
        for feeder in rows[-1] if rows else ():
            earlier.setdefault(feeder.leg if hop.receives else feeder.lane, []).append(feeder)
        for mover in row:
            mover.feeders = earlier.get(mover.leg if hop.receives else mover.lane, [])
            for feeder in mover.feeders:
                feeder.consumers.append(mover)
        rows.append(row)
    return [mover for row in rows for mover in row]
