"""The fast model of a pipeline's ring buffers, in which most of each lane is one flow across all its stages.

A lane's busiest hop works all the time, and that steady state is one flow. The hops before it must first pass one
chunk (fill), and those after it are left with the last chunk (drain). Each of those is a short flow of its own.
Following the credits would take one event per chunk. In the steady state they only cap the rate at one ring's capacity
per round trip, so the model applies that cap instead.

A hop whose `Work` has a `ring_us` is also slowed by its warps. They wait for their own accesses, and those queue at the
SM and at HBM. Its flows therefore last somewhat longer than the longest of the three times.
"""

from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np

from epsim._util.arrays import Floats, Ints, find_equal_runs, sequence_numbers, stable_argsort, true_indices
from epsim.engine.devices.network import Network
from epsim.engine.devices.pipeline import Pipeline
from epsim.engine.devices.pipeline_hops import OnLanesFinished, PipelineHop, StarvedRing, with_queueing
from epsim.engine.devices.shared_devices import Devices
from epsim.engine.devices.trace import Origin, TraceEvent
from epsim.engine.known_failures import has_idle_warps
from epsim.engine.simpy_events import call_at
from epsim.fabric.flow_paths import NO_LINK, FlowPaths

_QUEUEING_FRACTION = 0.6
"""The fraction of the other rings' work that a chunk waits behind. It is chosen, not fitted.

It would be 1 if all rings ran in lockstep, and 0 if they took turns perfectly.
"""


@dataclass(frozen=True)
class _HopLoad:
    """The load and the times of one hop, per lane. Where a lane has several legs, the slowest one counts."""

    hop: PipelineHop
    links: Ints
    """The links that each lane loads, with one column per lane."""
    size_bytes: Floats
    """The lane's bytes on each element of `links`."""
    busy_us: Floats
    """The time that the hop would take if no other hop ran."""
    single_ring_us: Floats
    """The time that one ring would take if no other ring ran."""
    latency_us: Floats
    chunks_per_ring: Floats
    """This is fractional where the last chunk is not full."""
    warps_us: Floats
    """The time that the warps would take on their SMs if HBM were idle. It is 0 if the work has no `ring_us`."""
    hbm_us: Floats
    """The time that this hop's work keeps the lane's HBM busy."""
    held_slots: Floats


class RingFlowModel:
    """Moves one pipeline's lanes as flows, starting when the last of its ranks has joined."""

    def __init__(
        self, devices: Devices, pipeline: Pipeline, hops: list[PipelineHop], on_finished: OnLanesFinished
    ) -> None:
        self._env, self._network, self._on_finished = devices.env, devices.network, on_finished
        self._num_ranks_missing, self._starved_rings = len(pipeline.ranks), _find_starved_rings(pipeline)
        if self._starved_rings:
            return
        self._loads = loads = [_compute_hop_load(hop, self._network, pipeline.channels) for hop in hops]
        # Flows are sized in tokens, so that lanes share a link fairly in tokens and not in bytes.
        self._lane_tokens = np.min([np.bincount(hop.stage.legs.lane, hop.stage.legs.tokens) for hop in hops], axis=0)
        alone_us = np.array([with_queueing(load.warps_us, load.hbm_us) for load in loads])
        busy_us = np.maximum([load.busy_us for load in loads], alone_us)
        self._busiest_hop = busy_us.argmax(axis=0)
        self._fill_drain_fractions = _fill_drain_fractions(loads, self._busiest_hop)

        credit_us = np.max([_credit_bound_us(*pair) for pair in zip_longest(loads, loads[1:])], axis=0)
        self._least_us = self._fill_drain_fractions * alone_us
        """As hops x lanes, the least time that the warps need for each flow."""
        steady_us = credit_us - (self._fill_drain_fractions * busy_us).sum(axis=0)
        if any(hop.has_warps for hop in hops):
            self._slow_steady_states(steady_us)
        credit_limited = true_indices(credit_us > busy_us.max(axis=0))
        self._credit_links = np.full(len(self._lane_tokens), NO_LINK)
        """For each lane that credits limit, a link that makes its steady state last `steady_us`."""
        self._credit_links[credit_limited] = [
            self._network.add_link(f"{pipeline.name} ring credits", 1 / max(time_us, 1e-3))
            for time_us in steady_us[credit_limited]
        ]

    def _slow_steady_states(self, credit_us: Floats) -> None:
        """Sets the least time of each steady state, during which all hops use HBM together."""
        loads, fractions = self._loads, 1 - self._fill_drain_fractions
        hbm_us = sum(fraction * load.hbm_us for fraction, load in zip(fractions, loads, strict=True))
        warps_us = np.max([fraction * load.warps_us for fraction, load in zip(fractions, loads, strict=True)], axis=0)
        steady_us = with_queueing(np.maximum(warps_us, credit_us), np.asarray(hbm_us))
        self._least_us[self._busiest_hop, np.arange(len(steady_us))] = steady_us

    def join(self, origin: Origin, event: TraceEvent | None, token_tag: int) -> None:
        self._num_ranks_missing -= 1
        if not (self._num_ranks_missing or self._starved_rings):
            self._start_flows(0, np.arange(len(self._lane_tokens)))

    def starved_rings(self) -> list[StarvedRing]:
        return self._starved_rings

    def _start_flows(self, hop_index: int, lanes: Ints) -> None:
        """Starts each lane's flow for this hop: the steady state if it is the busiest hop, and else a fill or drain."""
        is_steady, fill_drain = self._busiest_hop[lanes] == hop_index, self._fill_drain_fractions[:, lanes]
        fractions = is_steady * (1 - fill_drain)
        fractions[hop_index] = np.where(is_steady, 1, fill_drain[hop_index])
        links, size_bytes = [self._credit_links[np.newaxis, lanes] * is_steady], [np.ones((1, len(lanes)))]
        for load, fraction in zip(self._loads, fractions, strict=True):
            if np.count_nonzero(fraction):
                links.append(load.links[:, lanes] * (fraction > 0))
                size_bytes.append(load.size_bytes[:, lanes] * np.where(fraction > 0, fraction, 1))
        tokens = self._lane_tokens[lanes] * fractions[hop_index]
        paths = FlowPaths(np.concatenate(links), np.concatenate(size_bytes) / tokens)
        start_us = self._env.now
        self._network.send(
            paths, tokens, lambda flows, sent_us: self._on_sent(hop_index, lanes[flows], start_us, sent_us)
        )

    def _on_sent(self, hop_index: int, lanes: Ints, start_us: float, sent_us: Floats) -> None:
        sent_us = np.maximum(sent_us, start_us + self._least_us[hop_index, lanes])
        landed_us = sent_us + self._loads[hop_index].latency_us[lanes]
        if hop_index + 1 == len(self._loads):
            self._on_finished(lanes, landed_us)
            return
        # Lanes that land at nearly the same time start their next hop together, which saves solves.
        order = landed_us.argsort()
        lanes, landed_us = lanes[order], landed_us[order]
        window_us = max(self._network.coalescing_window_us, 1e-9)
        for start, length in zip(
            *find_equal_runs(((landed_us - landed_us[0]) // window_us).astype(np.int64)), strict=True
        ):
            group = slice(start, start + length)
            call_at(self._env, landed_us[group][-1], partial(self._start_flows, hop_index + 1, lanes[group]))


def _find_starved_rings(pipeline: Pipeline) -> list[StarvedRing]:
    """Returns the rings that have no room for a chunk, and those that fill up because of the next stage's idle warps.

    This model follows no credits, so it works out from the sizes where the chunk model would stop.
    """
    rings = []
    for stage, next_stage in zip_longest(pipeline.stages, pipeline.stages[1:]):
        if stage.capacity is not None and (stage.chunk > stage.capacity or (next_stage and has_idle_warps(next_stage))):
            usable_slots = stage.capacity // stage.chunk * stage.chunk
            full_legs = true_indices(stage.legs.tokens > usable_slots * pipeline.channels)
            rings += [StarvedRing(stage, leg, usable_slots) for leg in full_legs.tolist()]
        elif stage.capacity is not None:
            held_slots = np.minimum(stage.peak_held_slots, stage.capacity).tolist()
            rings += [StarvedRing(stage, leg, held_slots[leg]) for leg in stage.legs_without_room.tolist()]
    return rings


def _compute_hop_load(hop: PipelineHop, network: Network, num_channels: int) -> _HopLoad:
    legs, capacities = hop.stage.legs, network.capacities
    num_lanes = int(legs.lane.max()) + 1

    def max_per_lane(per_leg: Floats) -> Floats:
        per_lane = np.zeros(num_lanes)
        np.maximum.at(per_lane, legs.lane, per_leg)
        return per_lane

    size_bytes = hop.token_bytes * legs.tokens
    link_us = hop.link_us(capacities)
    ring_tokens = np.ceil(legs.tokens / num_channels)
    warps_us = hbm_us = held_slots = np.zeros(num_lanes)
    if hop.has_warps:
        warps_us, hbm_us = map(max_per_lane, hop.warps_and_hbm_us(link_us))
    if hop.stage.held_slots.any():
        held_slots = max_per_lane(hop.stage.held_slots.astype(float))
    return _HopLoad(
        hop,
        *_merge_legs_by_lane(hop.links, size_bytes, legs.lane, num_lanes),
        busy_us=max_per_lane(link_us[hop.links].max(axis=0)),
        single_ring_us=max_per_lane((size_bytes / capacities[hop.links]).max(axis=0) * ring_tokens / legs.tokens),
        latency_us=max_per_lane(hop.latency_us),
        chunks_per_ring=max_per_lane(ring_tokens) / hop.stage.chunk,
        warps_us=warps_us,
        hbm_us=hbm_us,
        held_slots=held_slots,
    )


def _merge_legs_by_lane(links: Ints, size_bytes: Floats, leg_lanes: Ints, num_lanes: int) -> tuple[Ints, Floats]:
    """Turns one column per leg into one column per lane, which lists each link once, with the sum of its bytes."""
    used = links != NO_LINK
    keys = (links * num_lanes + leg_lanes)[used]
    order = stable_argsort(keys)
    starts, _ = find_equal_runs(keys[order])
    links, lanes = np.divmod(keys[order[starts]], num_lanes)
    rows = sequence_numbers(lanes)
    lane_links, lane_bytes = np.full((rows.max() + 1, num_lanes), NO_LINK), np.ones((rows.max() + 1, num_lanes))
    lane_links[rows, lanes], lane_bytes[rows, lanes] = links, np.add.reduceat(size_bytes[used][order], starts)
    return lane_links, lane_bytes


def _fill_drain_fractions(loads: list[_HopLoad], busiest_hop: Ints) -> Floats:
    """Returns, as hops x lanes, the fraction of each hop's work that comes before or after the steady state."""
    # A piece is the fraction of a lane that a hop passes on at once.
    pieces = [np.minimum(1 / loads[0].chunks_per_ring, 1)]
    for load in loads[1:]:
        one_chunk = np.minimum(1 / load.chunks_per_ring, 1)
        pieces.append(one_chunk if load.hop.waits_for_full_chunk else np.minimum(one_chunk, pieces[-1]))
    # A hop must feed the next hop a whole piece, and it receives whole pieces from the hop before.
    fill = np.maximum(pieces, [*pieces[1:], pieces[-1]])
    drain = np.maximum(pieces, [pieces[0], *pieces[:-1]])
    hop = np.arange(len(loads))[:, np.newaxis]
    return np.where(hop < busiest_hop, fill, drain) * (hop != busiest_hop)


def _credit_bound_us(sender: _HopLoad, consumer: _HopLoad | None) -> Floats:
    """Returns, per lane, the least time in which a ring's slots can be reused often enough to carry all its chunks.

    A slot is occupied while its token is sent, crosses the link and is consumed, and until its credit has returned.
    """
    stage, loads = sender.hop.stage, [sender, consumer] if consumer else [sender]
    if not stage.capacity or sender.hop.receives:
        return np.zeros_like(sender.busy_us)
    whole_chunks = max(stage.capacity // stage.chunk, 1)
    # The number of held slots varies, so on average half a chunk's room goes unused.
    free_chunks = np.maximum((stage.capacity - sender.held_slots) / stage.chunk - 0.5, 1)
    window_chunks = np.where(sender.held_slots > 0, free_chunks, whole_chunks)
    round_trip_us = 2 * sender.latency_us
    if consumer and consumer.hop.receives and consumer.latency_us.any():
        # A receiver with a delay takes a chunk's tokens side by side, so the delay is all that the chunk waits.
        round_trip_us, loads = round_trip_us + consumer.latency_us, [sender]
    round_trips_us = round_trip_us * (np.ceil(sender.chunks_per_ring / window_chunks) - 1)
    service_us = np.sum([_service_us(load) for load in loads], axis=0)
    return np.asarray((round_trips_us + service_us / window_chunks) * (sender.chunks_per_ring > whole_chunks))


def _service_us(load: _HopLoad) -> Floats:
    """Returns the time that one ring's chunks spend in the hop."""
    return np.maximum(load.single_ring_us + _QUEUEING_FRACTION * (load.busy_us - load.single_ring_us), load.warps_us)
