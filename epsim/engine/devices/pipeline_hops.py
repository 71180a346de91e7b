"""Turns a pipeline's stages into loads on links, and defines the types that the ring models share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.pipeline import Pipeline, Stage, Work
from epsim.engine.devices.shared_devices import Devices
from epsim.fabric.flow_paths import NO_LINK

OnLanesFinished = Callable[[Ints, Floats], None]
"""A callback that gets lanes, and the times at which they finish."""

_QUEUEING_EXPONENT = 2.5
"""Times that delay each other add up as a norm with this exponent. It was chosen on measurements of DeepEP.

With 1 they would follow each other, and with infinity the longest would hide the others.
"""


def with_queueing(first_us: Floats | float, second_us: Floats) -> Floats:
    """Returns the time of work that needs two resources for these times, and queues at both."""
    return np.asarray((first_us**_QUEUEING_EXPONENT + second_us**_QUEUEING_EXPONENT) ** (1 / _QUEUEING_EXPONENT))


@dataclass(frozen=True, slots=True)
class StarvedRing:
    """A ring whose sender waits for credit that never comes."""

    stage: Stage
    leg: int
    slots_in_use: int


@dataclass(frozen=True)
class PipelineHop:
    """The sending or the receiving of one stage's tokens, as loads on links."""

    stage: Stage
    links: Ints
    """The links that each leg loads, with one column per leg."""
    token_bytes: Floats
    """The load per token on each element of `links`, which is bytes on a wire."""
    latency_us: Floats
    """The one-way latency of each leg, with its work's delay."""
    receives: bool
    has_unordered_tail: bool = False
    """Whether the network may deliver a ring's new tail before its tokens."""

    @property
    def work(self) -> Work | None:
        """The work of the SMs that run the hop. Its limit is the last row of `links`, and its HBM the rows before."""
        return self.stage.receiver if self.receives else self.stage.sender

    @property
    def has_warps(self) -> bool:
        """Whether the work says how long its warps take."""
        return bool(self.work and (np.any(self.work.ring_us) or self.work.delay_us))

    def link_us(self, capacities: Floats) -> Floats:
        """Returns the time for which this hop keeps each link busy."""
        size_bytes = self.token_bytes * self.stage.legs.tokens
        return np.bincount(self.links.ravel(), size_bytes.ravel(), len(capacities)) / capacities

    def warps_and_hbm_us(self, link_us: Floats) -> tuple[Floats, Floats]:
        """Returns, for each leg, the time that its warps take on their busy SM, and the time that its HBM is busy."""
        assert self.work
        num_hbm_rows = (1 if self.receives else 2) if self.work.hbm_bytes else 0
        hbm_us = link_us[self.links[-1 - num_hbm_rows : -1]].max(axis=0, initial=0)
        return with_queueing(self.work.ring_us, link_us[self.links[-1]]), hbm_us

    @property
    def waits_for_full_chunk(self) -> bool:
        """Whether a chunk is one RDMA write, which cannot start until it is full. Stores go out as tokens arrive."""
        return self.stage.via_nic and not self.receives


def build_hops(pipeline: Pipeline, devices: Devices) -> tuple[list[PipelineHop], list[str]]:
    """Returns the pipeline's hops in order, and a message line for each leg that a cut link stops."""
    topology, network = devices.topology, devices.network

    def limit_links(work: Work, ranks: Ints) -> Ints:
        return np.array([network.limit_link(rank, work.limit) for rank in range(topology.num_ranks)])[ranks]

    hops, cut_lines = [], []
    for stage in pipeline.stages:
        legs = stage.legs
        via_nic = stage.via_nic & (legs.source != legs.target)
        links = topology.routes(legs.source, legs.target, via_nic)
        latency_us = topology.links.latency_us[links].sum(axis=0)
        leg_bytes = (legs.tokens * stage.token_bytes).astype(float)
        cut_links = network.record_messages(legs.source, legs.target, via_nic, links, leg_bytes)
        for leg in np.flatnonzero(cut_links):
            cut_lines.append(network.describe_cut_link(cut_links[leg], legs.source[leg], legs.target[leg]))
        token_bytes, is_unordered = _per_leg(stage, *[stage.token_bytes] * len(links)), False
        if via_nic.any():
            is_unordered = stage.ordering == "network" and not topology.network.ordered_delivery
            links, token_bytes, latency_us = _add_message_costs(
                devices, pipeline, stage, links, token_bytes, latency_us
            )
        # HBM's link counts the bytes of a copy, so a read or a write alone counts half.
        if sender := stage.sender:
            if sender.hbm_bytes:
                links = np.where(links == topology.hbm[legs.source], NO_LINK, links)
                links = np.vstack([links, topology.hbm[legs.source], topology.hbm[legs.target]])
                token_bytes = np.vstack([token_bytes, _per_leg(stage, sender.hbm_bytes / 2, stage.token_bytes / 2)])
            links = np.vstack([links, limit_links(sender, legs.source)])
            token_bytes = np.vstack([token_bytes, _per_leg(stage, sender.token_bytes)])
            latency_us = latency_us + sender.delay_us
        hops.append(PipelineHop(stage, links, token_bytes, latency_us, False, is_unordered))
        if receiver := stage.receiver:
            links, token_bytes = limit_links(receiver, legs.target)[np.newaxis], _per_leg(stage, receiver.token_bytes)
            if receiver.hbm_bytes:
                links = np.vstack([topology.hbm[legs.target], links])
                token_bytes = _per_leg(stage, receiver.hbm_bytes / 2, receiver.token_bytes)
            delay_us = np.full_like(latency_us, receiver.delay_us)
            hops.append(PipelineHop(stage, links, token_bytes, delay_us, receives=True))
    return hops, cut_lines


def _per_leg(stage: Stage, *token_bytes: float) -> Floats:
    """Returns one row for each of `token_bytes`, which holds it for every leg."""
    return np.broadcast_to(np.array(token_bytes, float)[:, np.newaxis], (len(token_bytes), len(stage.legs.tokens)))


def _add_message_costs(
    devices: Devices, pipeline: Pipeline, stage: Stage, links: Ints, token_bytes: Floats, latency_us: Floats
) -> tuple[Ints, Floats, Floats]:
    """Returns the links, loads and latencies of a stage that crosses NICs, with what its messages cost."""
    legs, via_nic = stage.legs, stage.legs.source != stage.legs.target
    if not devices.message_costs.are_free(stage.proxy, pipeline.channels):
        num_rings = np.minimum(legs.tokens, pipeline.channels)
        chunks = num_rings * np.ceil(legs.tokens / num_rings / stage.chunk)
        extra_links, loads = devices.message_costs.loads(
            legs.source,
            legs.target,
            via_nic,
            messages=chunks * stage.messages_per_chunk,
            size_bytes=(legs.tokens * stage.token_bytes).astype(float),
            latency_us=latency_us,
            proxy=stage.proxy,
            num_qps=pipeline.channels,
        )
        links, token_bytes = np.vstack([links, extra_links]), np.vstack([token_bytes, loads / legs.tokens])
    held_us = 2 * latency_us if stage.ordering == "sender" else 0.0
    return links, token_bytes, latency_us + via_nic * (held_us + (stage.proxy.latency_us if stage.proxy else 0.0))
