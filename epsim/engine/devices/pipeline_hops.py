"""Turns a pipeline's stages into loads on links, and defines the types that both ring models share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.pipeline import Pipeline, Stage, Work
from epsim.engine.devices.shared_devices import Devices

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
    """The one-way latency of each leg."""
    receives: bool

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
        if stage.sender:
            links = np.vstack([links, limit_links(stage.sender, legs.source)])
            token_bytes = np.append(token_bytes, stage.sender.token_bytes)
        hops.append(PipelineHop(stage, links, token_bytes.astype(float), latency_us, receives=False))
        if stage.receiver:
            links = limit_links(stage.receiver, legs.target)[np.newaxis]
            token_bytes = np.array([stage.receiver.token_bytes])
            hops.append(PipelineHop(stage, links, token_bytes, np.zeros_like(latency_us), receives=True))
    return hops, cut_lines
