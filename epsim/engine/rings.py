"""A pipeline in the fine: every ring is followed chunk by chunk and credit by credit. It is the lanes' reference."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import simpy

from epsim.engine.clock import call_at
from epsim.engine.lanes import OnEnd
from epsim.engine.network import Network
from epsim.engine.pipeline import Hop, Pipeline
from epsim.fabric.sharing import Paths


@dataclass(eq=False)
class _Mover:
    """One leg of one hop on one channel: a sender that fills a ring, or the receiver that empties it."""

    hop: Hop
    leg: int
    total: int
    started: int = 0
    sent: int = 0
    landed: int = 0
    """The ring's tail, as its consumers see it."""
    credited: int = 0
    """The ring's head, as the sender sees it."""
    feeders: list["_Mover"] = field(default_factory=list)
    consumers: list["_Mover"] = field(default_factory=list)

    @property
    def in_hand(self) -> int:
        """Tokens that it could have moved by now. Those of a leg are spread evenly through its lane."""
        return min((feeder.landed * self.total // feeder.total for feeder in self.feeders), default=self.total)

    @property
    def consumed(self) -> int:
        """The slowest consumer's progress. One with no token in the next slots skips them."""
        if not self.consumers:
            return self.landed
        return min(self.landed, *(((other.sent + 1) * self.total - 1) // other.total for other in self.consumers))

    @property
    def lacks_credit(self) -> bool:
        stage = self.hop.stage
        return not self.hop.receives and (stage.capacity or np.inf) - (self.sent - self.credited) < stage.chunk


class Rings:
    def __init__(
        self, env: simpy.Environment, network: Network, pipeline: Pipeline, hops: list[Hop], on_end: OnEnd
    ) -> None:
        self._env, self._network, self._on_end = env, network, on_end
        self._movers = [
            mover for channel in range(pipeline.channels) for mover in _wire(hops, channel, pipeline.channels)
        ]
        self._movers_left = np.bincount([mover.hop.stage.legs.lane[mover.leg] for mover in self._movers])
        for mover in self._movers:
            self._move(mover)

    def starved(self) -> Iterator[str]:
        for mover in self._movers:
            if mover.sent < mover.total and mover.lacks_credit:
                yield mover.hop.stage.starved(mover.leg, in_use=mover.sent - mover.credited)

    def _move(self, mover: _Mover) -> None:
        count = min(mover.in_hand - mover.sent, mover.hop.stage.chunk)
        if mover.hop.waits_for_full_chunk and count < min(mover.total - mover.sent, mover.hop.stage.chunk):
            return
        if count <= 0 or mover.started > mover.sent or mover.lacks_credit:
            return
        mover.started += count
        paths = Paths(mover.hop.links[:, [mover.leg]], mover.hop.token_bytes[:, np.newaxis])
        self._network.send(
            paths, np.array([float(count)]), lambda _, at_us: call_at(self._env, at_us[0], partial(self._sent, mover))
        )

    def _sent(self, mover: _Mover) -> None:
        mover.sent = mover.started
        call_at(self._env, self._env.now + mover.hop.latency_us[mover.leg], partial(self._land, mover, mover.sent))
        for feeder in mover.feeders:
            self._return_credit(feeder)
        self._move(mover)

    def _land(self, mover: _Mover, tail: int) -> None:
        mover.landed = tail
        self._return_credit(mover)
        for consumer in mover.consumers:
            self._move(consumer)
        if tail == mover.total:
            lane = mover.hop.stage.legs.lane[mover.leg]
            self._movers_left[lane] -= 1
            if not self._movers_left[lane]:
                self._on_end(np.array([lane]), np.array([self._env.now]))

    def _return_credit(self, mover: _Mover) -> None:
        def arrive(head: int) -> None:
            mover.credited = max(mover.credited, head)
            self._move(mover)

        if mover.hop.stage.capacity and not mover.hop.receives and (head := mover.consumed) > mover.credited:
            call_at(self._env, self._env.now + mover.hop.latency_us[mover.leg], partial(arrive, head))


def _wire(hops: list[Hop], channel: int, channels: int) -> list[_Mover]:
    """One channel's movers. A receiver is fed by its own leg, and a sender by all of its lane's earlier legs."""
    rows: list[list[_Mover]] = []
    for hop in hops:
        legs = hop.stage.legs
        totals = (legs.tokens + channels - 1 - channel) // channels
        row = [_Mover(hop, leg, total) for leg, total in enumerate(totals.tolist()) if total]
        earlier: dict[int, list[_Mover]] = {}
        for feeder in rows[-1] if rows else ():
            earlier.setdefault(feeder.leg if hop.receives else feeder.hop.stage.legs.lane[feeder.leg], []).append(
                feeder
            )
        for mover in row:
            mover.feeders = earlier.get(mover.leg if hop.receives else legs.lane[mover.leg], [])
            for feeder in mover.feeders:
                feeder.consumers.append(mover)
        rows.append(row)
    return [mover for row in rows for mover in row]
