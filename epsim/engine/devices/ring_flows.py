"""A pipeline in the coarse: the bulk of each lane is one flow over all its stages.

A lane's busiest hop works throughout. The hops before it must first pass one chunk, and those after it are left
with the last; each of those is a short flow of its own. Credits are feedback, and following them takes an event a
chunk, but in the steady state they only cap the bulk at a ring's capacity for each round trip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from epsim._util.arrays import Floats, Ints, runs, sequence_numbers, stable_order
from epsim.engine.devices.network import Network
from epsim.engine.devices.pipeline import Hop, Pipeline
from epsim.engine.devices.queue_pairs import Devices
from epsim.engine.simpy_events import call_at
from epsim.fabric.max_min_fairness import NO_LINK, Paths

OnEnd = Callable[[Ints, Floats, bool], None]
"""Takes lanes, when they end, and whether their tokens are intact."""

_BUNCHING = 0.6
"""The share of the other rings' work that a chunk waits behind: 1 in lockstep, 0 if they took turns perfectly."""


@dataclass(frozen=True)
class _Pace:
    """One hop, by lane. Where a lane has several legs, the slowest counts."""

    hop: Hop
    links: Ints
    size_bytes: Floats
    """Hops x lanes, as `links`."""
    busy_us: Floats
    """The time that the hop would take if no other hop ran."""
    own_us: Floats
    """The time that one ring would take if no other ring ran."""
    latency_us: Floats
    chunks: Floats
    """In one ring; a fraction where the last is not full."""


class Lanes:
    def __init__(self, devices: Devices, pipeline: Pipeline, hops: list[Hop], on_end: OnEnd) -> None:
        self._env, self._network, self._on_end = devices.env, (network := devices.network), on_end
        self._absent, self._stuck = devices.topology.num_ranks, _starved(pipeline)
        if self._stuck:
            return
        self._paces = paces = [_pace(hop, network, pipeline.channels) for hop in hops]
        # Lanes share fairly in tokens.
        self._tokens = np.min([np.bincount(hop.stage.legs.lane, hop.stage.legs.tokens) for hop in hops], axis=0)
        busy_us = np.array([pace.busy_us for pace in paces])
        self._busiest = busy_us.argmax(axis=0)
        self._end_shares = _end_shares(paces, self._busiest)

        credit_us = np.max([_credit_bound_us(*pair) for pair in zip_longest(paces, paces[1:])], axis=0)
        capped = np.flatnonzero(credit_us > busy_us.max(axis=0))
        bulk_us = credit_us - (self._end_shares * busy_us).sum(axis=0)
        self._caps = np.full(len(self._tokens), NO_LINK)
        self._caps[capped] = [
            network.add_link(f"{pipeline.name} ring credits", 1 / max(us, 1e-3)) for us in bulk_us[capped]
        ]

    def join(self, rank: int) -> None:
        self._absent -= 1
        if not (self._absent or self._stuck):
            self._start(0, np.arange(len(self._tokens)))

    def starved(self) -> list[str]:
        return self._stuck

    def _start(self, step: int, lanes: Ints) -> None:
        """A lane takes a step for each hop. That of its busiest hop is the bulk."""
        is_bulk, end_shares = self._busiest[lanes] == step, self._end_shares[:, lanes]
        shares = is_bulk * (1 - end_shares)
        shares[step] = np.where(is_bulk, 1, end_shares[step])
        links, size_bytes = [self._caps[np.newaxis, lanes] * is_bulk], [np.ones((1, len(lanes)))]
        for pace, share in zip(self._paces, shares, strict=True):
            if share.any():
                links.append(pace.links[:, lanes] * (share > 0))
                size_bytes.append(pace.size_bytes[:, lanes] * np.where(share > 0, share, 1))
        tokens = self._tokens[lanes] * shares[step]
        paths = Paths(np.vstack(links), np.vstack(size_bytes) / tokens)
        self._network.send(paths, tokens, lambda flows, sent_us: self._sent(step, lanes[flows], sent_us))

    def _sent(self, step: int, lanes: Ints, sent_us: Floats) -> None:
        landed_us = sent_us + self._paces[step].latency_us[lanes]
        if step + 1 == len(self._paces):
            self._on_end(lanes, landed_us, True)
            return
        # Lanes that land close together go on together.
        order = np.argsort(landed_us)
        lanes, landed_us = lanes[order], landed_us[order]
        grain_us = max(self._network.patience_us, 1e-9)
        for start, length in zip(*runs(((landed_us - landed_us[0]) // grain_us).astype(np.int64)), strict=True):
            own = slice(start, start + length)
            call_at(self._env, landed_us[own][-1], partial(self._start, step + 1, lanes[own]))


def _starved(pipeline: Pipeline) -> list[str]:
    """Rings that are smaller than a chunk, or that fill up behind a worker that never gets a token."""
    lines = []
    for stage, after in zip_longest(pipeline.stages, pipeline.stages[1:]):
        if stage.capacity is not None and (stage.chunk > stage.capacity or (after and after.workers > after.chunk)):
            room = stage.capacity // stage.chunk * stage.chunk
            full = np.flatnonzero(stage.legs.tokens > room * pipeline.channels)
            lines += [stage.starved(leg, in_use=room) for leg in full.tolist()]
    return lines


def _pace(hop: Hop, network: Network, channels: int) -> _Pace:
    legs, capacities = hop.stage.legs, network.capacities
    num_lanes = int(legs.lane.max()) + 1

    def slowest(of_each_leg: Floats) -> Floats:
        of_each_lane = np.zeros(num_lanes)
        np.maximum.at(of_each_lane, legs.lane, of_each_leg)
        return of_each_lane

    load = hop.token_bytes[:, np.newaxis] * legs.tokens
    link_us = np.bincount(hop.links.ravel(), load.ravel(), len(capacities)) / capacities
    ring_tokens = np.ceil(legs.tokens / channels)
    return _Pace(
        hop,
        *_by_lane(hop.links, load, legs.lane, num_lanes),
        busy_us=slowest(link_us[hop.links].max(axis=0)),
        own_us=slowest((load / capacities[hop.links]).max(axis=0) * ring_tokens / legs.tokens),
        latency_us=slowest(hop.latency_us),
        chunks=slowest(ring_tokens) / hop.stage.chunk,
    )


def _by_lane(links: Ints, size_bytes: Floats, lane_of_leg: Ints, num_lanes: int) -> tuple[Ints, Floats]:
    """From hops x legs to hops x lanes, in which a lane has each link once, with all its bytes."""
    used = links != NO_LINK
    keys = (links * num_lanes + lane_of_leg)[used]
    order = stable_order(keys)
    starts, _ = runs(keys[order])
    links, lanes = np.divmod(keys[order[starts]], num_lanes)
    rows = sequence_numbers(lanes)
    table, loads = np.full((rows.max() + 1, num_lanes), NO_LINK), np.ones((rows.max() + 1, num_lanes))
    table[rows, lanes], loads[rows, lanes] = links, np.add.reduceat(size_bytes[used][order], starts)
    return table, loads


def _end_shares(paces: list[_Pace], busiest: Ints) -> Floats:
    """Hops x lanes: the share of a hop's work that comes before the bulk, or after it."""
    pieces = [np.minimum(1 / paces[0].chunks, 1)]
    for pace in paces[1:]:
        own = np.minimum(1 / pace.chunks, 1)
        pieces.append(own if pace.hop.waits_for_full_chunk else np.minimum(own, pieces[-1]))
    # A hop takes in the pieces that the one before it sends, and must feed the one after it a whole piece.
    first = np.maximum(pieces, [*pieces[1:], pieces[-1]])
    last = np.maximum(pieces, [pieces[0], *pieces[:-1]])
    hop = np.arange(len(paces))[:, np.newaxis]
    return np.where(hop < busiest, first, last) * (hop != busiest)


def _credit_bound_us(sender: _Pace, consumer: _Pace | None) -> Floats:
    """The least time in which a ring's slots can go round often enough.

    A slot is taken while it is sent, crosses, is emptied and is reported free.
    """
    stage, ends = sender.hop.stage, [sender, consumer] if consumer else [sender]
    if not stage.capacity or sender.hop.receives:
        return np.zeros_like(sender.busy_us)
    window = max(stage.capacity // stage.chunk, 1)
    crossing_us = 2 * sender.latency_us * (np.ceil(sender.chunks / window) - 1)
    serving_us = np.sum([end.own_us + _BUNCHING * (end.busy_us - end.own_us) for end in ends], axis=0)
    return (crossing_us + serving_us / window) * (sender.chunks > window)
