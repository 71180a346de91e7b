"""Turns a pipeline's stages into loads on links, and defines the types that both ring models share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.pipeline import Pipeline, Stage, Work
from epsim.engine.devices.shared_devices import Devices
from epsim.fabric.max_min_fairness import NO_LINK

OnLanesFinished = Callable[[Ints, Floats, bool], None]
"""A callback that gets lanes, the times at which they finish, and whether their tokens are intact."""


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
    """The bytes per token on each row of `links`."""
    latency_us: Floats
    """The one-way latency of each leg, with its work's delay."""
    receives: bool

    @property
    def work(self) -> Work | None:
        """The work of the SMs that run the hop. Its limit is the last row of `links`, and its HBM the rows before."""
        return self.stage.receiver if self.receives else self.stage.sender

    @property
    def hbm_rows(self) -> slice:
        """The rows of `links` that hold the work's traffic in HBM."""
        num_rows = (1 if self.receives else 2) if self.work and self.work.hbm_bytes else 0
        return slice(-1 - num_rows, -1)

    @cached_property
    def ring_us(self) -> Floats:
        """For each leg, the time that one ring's warps need if no link or limit delays them."""
        return np.broadcast_to(self.work.ring_us if self.work else 0.0, self.latency_us.shape)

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
        latency_us, token_bytes = topology.links.latency_us[links].sum(axis=0), np.full(len(links), stage.token_bytes)
        leg_bytes = (legs.tokens * stage.token_bytes).astype(float)
        cut_links = network.record_messages(legs.source, legs.target, via_nic, links, leg_bytes)
        for leg in np.flatnonzero(cut_links):
            cut_lines.append(network.describe_cut_link(cut_links[leg], legs.source[leg], legs.target[leg]))
        # HBM's link counts the bytes of a copy, so a read or a write alone counts half.
        if sender := stage.sender:
            if sender.hbm_bytes:
                links = np.where(links == topology.hbm[legs.source], NO_LINK, links)
                links = np.vstack([links, topology.hbm[legs.source], topology.hbm[legs.target]])
                token_bytes = np.append(token_bytes, [sender.hbm_bytes / 2, stage.token_bytes / 2])
            links = np.vstack([links, limit_links(sender, legs.source)])
            token_bytes, latency_us = np.append(token_bytes, sender.token_bytes), latency_us + sender.delay_us
        hops.append(PipelineHop(stage, links, token_bytes.astype(float), latency_us, receives=False))
        if receiver := stage.receiver:
            links, token_bytes = limit_links(receiver, legs.target)[np.newaxis], np.array([receiver.token_bytes])
            if receiver.hbm_bytes:
                links = np.vstack([topology.hbm[legs.target], links])
                token_bytes = np.append(receiver.hbm_bytes / 2, token_bytes)
            delay_us = np.full_like(latency_us, receiver.delay_us)
            hops.append(PipelineHop(stage, links, token_bytes, delay_us, receives=True))
    return hops, cut_lines
