"""A pipeline: tokens that pass through bounded rings, perhaps by way of a forwarding rank.

A *lane* is the tokens that move together, such as all from one rank to one node. In each *stage* a lane has one
or more *legs*, each from one rank to another: more than one where a forwarder fans tokens out, or sums them.
Every leg has a ring on each channel, and the channels split its tokens evenly.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim.engine import argument_checks
from epsim.engine.checkers.token_delivery import Cargo
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.queue_pairs import Devices, QueuePairs


@dataclass
class Legs:
    lane: Ints
    source: Ints
    target: Ints
    tokens: Ints
    """How many; above zero."""

    def __post_init__(self) -> None:
        self.lane = argument_checks.integers("Legs' lane", self.lane)
        self.source = argument_checks.integers("Legs' source", self.source)
        self.target = argument_checks.integers("Legs' target", self.target)
        self.tokens = argument_checks.integers("Legs' tokens", self.tokens, least=1)
        if not 0 < len(self.lane) == len(self.source) == len(self.target) == len(self.tokens):
            raise InputError("Legs needs a lane, a source, a target and tokens for each leg, and at least one leg")

    def reversed(self) -> "Legs":
        return Legs(self.lane, self.target, self.source, self.tokens)


@dataclass(frozen=True)
class Work:
    """What a rank's SMs do for each token, as bytes against a limit."""

    limit: Limit
    token_bytes: float

    def __post_init__(self) -> None:
        argument_checks.instance("Work's limit", self.limit, Limit)
        argument_checks.amount("Work's token_bytes", self.token_bytes, positive=True)


@dataclass(eq=False)
class Tails:
    """The rings' tails, in their receivers' memory. Each rank must `Reset` its own before every use."""

    name: str
    clean_since_us: dict[int, float] = field(default_factory=dict, init=False)
    """By rank; infinite once used."""


@dataclass(frozen=True)
class Heads:
    """Credits as atomic adds to flags on the sender, a chunk or more at a time. They may outlive the kernel.

    A peer is one of `ranks_per_peer` ranks. A ring's word is channel x peers + peer, and its QP is channels + channel.
    """

    qps: QueuePairs
    flags: Flags
    ranks_per_peer: int


@dataclass(frozen=True)
class Stage:
    legs: Legs
    token_bytes: int
    _: KW_ONLY
    chunk: int
    """Tokens sent at once. The sender waits for that many free slots."""
    capacity: int | None = None
    """Slots in each ring; None where the buffer fits the worst case, and there are no credits."""
    via_nic: bool = False
    """Else by stores into the peer's memory. A rank reaches itself without a NIC either way."""
    sender: Work | None = None
    receiver: Work | None = None
    """Empties the ring. Before another stage, that stage's sender does."""
    workers: int = 1
    """Warps of the sender that share each chunk. The stage before gets credit for the slowest of them."""
    in_order: bool = True
    """A ring's tail is never seen before its tokens."""
    heads: Heads | None = None
    """Else credits come back at once, and start from nothing in each call."""

    def __post_init__(self) -> None:
        argument_checks.instance("Stage's legs", self.legs, Legs)
        argument_checks.amount("Stage's token_bytes", self.token_bytes, positive=True)
        argument_checks.whole("a ring's chunk", self.chunk)
        argument_checks.whole("a ring's capacity", self.capacity or 0, least=0)

    def starved(self, leg: int, *, in_use: int) -> str:
        return (
            f"ring from rank {self.legs.source[leg]} to rank {self.legs.target[leg]}: the sender needs {self.chunk}"
            f" free slots, and has credit for {(self.capacity or 0) - in_use} of {self.capacity}"
        )


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str
    stages: Sequence[Stage]
    _: KW_ONLY
    channels: int
    cargo: Cargo
    """Its carriers are the last stage's legs."""
    tails: Tails | None = None

    def __post_init__(self) -> None:
        argument_checks.whole("Pipeline's channels", self.channels)
        argument_checks.instance("Pipeline's cargo", self.cargo, Cargo)
        if not (self.stages and all(isinstance(stage, Stage) for stage in self.stages)):
            argument_checks.refuse("Pipeline's stages", self.stages, "a list of one Stage or more")
        num_lanes = max(int(stage.legs.lane.max()) for stage in self.stages) + 1
        if any(
            num_lanes > len(s.legs.lane) or not np.bincount(s.legs.lane, minlength=num_lanes).all() for s in self.stages
        ):
            raise InputError(f"every stage of {self.name!r} must have a leg in each lane from 0 to {num_lanes - 1}")
        self.cargo.check_fits(len(self.stages[-1].legs.lane))


@dataclass(frozen=True)
class Hop:
    """One thing that happens to a stage's tokens, sending or receiving, as loads on links."""

    stage: Stage
    links: Ints
    """Hops x legs."""
    token_bytes: Floats
    """For each row of `links`."""
    latency_us: Floats
    receives: bool

    @property
    def waits_for_full_chunk(self) -> bool:
        """A chunk is one RDMA write. Stores go as tokens come."""
        return self.stage.via_nic and not self.receives


def hops_of(pipeline: Pipeline, devices: Devices) -> tuple[list[Hop], list[str]]:
    """The hops, and a line for each leg that a cut link stops."""
    topology, network = devices.topology, devices.network

    def limit_links(work: Work, ranks: Ints) -> Ints:
        return np.array([network.limit_link(rank, work.limit) for rank in range(topology.num_ranks)])[ranks]

    hops, cut_lines = [], []
    for stage in pipeline.stages:
        legs = stage.legs
        links = topology.routes(legs.source, legs.target, stage.via_nic & (legs.source != legs.target))
        latency_us, token_bytes = topology.links.latency_us[links].sum(axis=0), np.full(len(links), stage.token_bytes)
        stoppers = network.enter(legs.source, legs.target, links, (legs.tokens * stage.token_bytes).astype(float))
        cut_lines += [network.cut_line(stoppers[i], legs.source[i], legs.target[i]) for i in np.flatnonzero(stoppers)]
        if stage.sender:
            links = np.vstack([links, limit_links(stage.sender, legs.source)])
            token_bytes = np.append(token_bytes, stage.sender.token_bytes)
        hops.append(Hop(stage, links, token_bytes.astype(float), latency_us, receives=False))
        if stage.receiver:
            links = limit_links(stage.receiver, legs.target)[np.newaxis]
            hops.append(Hop(stage, links, np.array([stage.receiver.token_bytes]), 0 * latency_us, receives=True))
    return hops, cut_lines
