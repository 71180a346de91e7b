"""Describes a pipeline, in which tokens pass through bounded ring buffers, possibly by way of a forwarding rank.

A *lane* is a set of tokens that move together, such as all tokens from one rank to one node. In each *stage*, a lane
has one or more *legs*, each from one rank to another. It has several where a forwarder fans tokens out or sums them.
Every leg has one ring buffer per channel, and the channels split its tokens evenly.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim._util.errors import InputError
from epsim.engine.argument_checks import check_integer, check_number, check_type, reject, to_int_array
from epsim.engine.devices.barriers import normalise_ranks
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.message_costs import Ordering, Proxy, check_transport
from epsim.engine.devices.network import Limit
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import Buffer, Payload


@dataclass
class Legs:
    """The rank-to-rank transfers of one stage. Each array has one element per leg."""

    lane: Ints
    source: Ints
    target: Ints
    tokens: Ints
    """The number of tokens, which must be above zero."""

    def __post_init__(self) -> None:
        self.lane = to_int_array("Legs' lane", self.lane)
        self.source = to_int_array("Legs' source", self.source)
        self.target = to_int_array("Legs' target", self.target)
        self.tokens = to_int_array("Legs' tokens", self.tokens, minimum=1)
        if not 0 < len(self.lane) == len(self.source) == len(self.target) == len(self.tokens):
            raise InputError("Legs needs a lane, a source, a target and tokens for each leg, and at least one leg")

    def reversed(self) -> "Legs":
        """Returns the same legs with source and target swapped, as combine uses those of dispatch."""
        return Legs(self.lane, self.target, self.source, self.tokens)


@dataclass(frozen=True, eq=False)
class Work:
    """The work that a rank's SMs do per token, expressed as `token_bytes` counted against a `Limit`."""

    limit: Limit
    token_bytes: float
    _: KW_ONLY
    hbm_bytes: float = 0.0
    """The bytes per token that these SMs read and write in their own HBM, apart from a sender's write to the ring.

    If a sender has any, its write to the ring counts against the target's HBM.
    """
    ring_us: Floats | float = 0.0
    """For each leg, the time that one ring's warps need for all its tokens if no link or limit delays them."""
    delay_us: float = 0.0
    """The time that a token takes after that, while other warps carry on with the next tokens."""
    held_slots: Ints | int = 0
    """For each leg, the usual number of slots for which a receiver returns no credit until it gets more tokens."""
    peak_held_slots: Ints | int = 0
    """For each leg, the largest such number. If the rest of the ring is then less than a chunk, the ring deadlocks."""

    def __post_init__(self) -> None:
        check_number("Work's hbm_bytes", self.hbm_bytes)
        check_number("Work's ring_us", float(np.min(self.ring_us)))
        check_number("Work's delay_us", self.delay_us)
        to_int_array("Work's held_slots", np.atleast_1d(self.held_slots))
        to_int_array("Work's peak_held_slots", np.atleast_1d(self.peak_held_slots))
        check_type("Work's limit", self.limit, Limit)
        check_number("Work's token_bytes", self.token_bytes, positive=True)


class _TailWords(Buffer):
    finding_ids = dict.fromkeys(("data-race", "overwrite-before-read"), "ring-not-clean")


@dataclass(eq=False)
class Tails:
    """The tail pointers of a pipeline's rings, in the receivers' memory. Each rank must `Reset` them before a use."""

    name: str
    clean_since_us: dict[int, float] = field(default_factory=dict, init=False)
    """By rank, the time of the last reset, or infinity if the tails have been used since."""

    @cached_property
    def words(self) -> Buffer:
        """The memory that holds them, for the race checker."""
        return _TailWords(self.name)


@dataclass(frozen=True)
class Heads:
    """Returns a ring's credits as atomic adds to `flags` on the sender, for at least one chunk at a time.

    Such a credit may still be in flight when the kernel ends. Each `ranks_per_peer` consecutive ranks count as one
    peer. A ring's word is `channel * num_peers + peer`, and its QP is `channels + channel`.
    """

    qps: QueuePairs
    flags: Flags
    ranks_per_peer: int


@dataclass(frozen=True)
class Stage:
    """One set of ring buffers that the tokens pass through, such as the scale-out half of a dispatch."""

    legs: Legs
    token_bytes: int
    _: KW_ONLY
    chunk: int
    """The number of tokens that are sent at once. The sender waits for that many free slots."""
    capacity: int | None = None
    """The number of slots per ring. None means that the buffer fits the worst case, so there are no credits."""
    via_nic: bool = False
    """Whether tokens go by RDMA, and not by stores into the peer's memory. A rank never uses a NIC to reach itself."""
    sender: Work | None = None
    """The work of filling the ring."""
    receiver: Work | None = None
    """The work of emptying the ring. Leave it out if another stage follows, because that stage's sender does it."""
    workers: int = 1
    """The number of sender warps that share each chunk. It takes no time; more than `chunk` is a known failure."""
    in_order: bool = True
    """Whether a ring's new tail always becomes visible after its tokens."""
    heads: Heads | None = None
    """How credits return. With None, each returns after one latency without using a QP, and none outlives the call."""
    proxy: Proxy | None = None
    """The CPU threads that post the messages that cross a NIC."""
    ordering: Ordering = "network"
    """What keeps a tail that crosses a NIC behind its tokens."""
    messages_per_chunk: float = 2.0
    """The messages that one chunk costs a proxy and a NIC. By default they are one write and one update of the tail."""

    def __post_init__(self) -> None:
        check_type("Stage's legs", self.legs, Legs)
        check_number("Stage's token_bytes", self.token_bytes, positive=True)
        check_integer("a ring's chunk", self.chunk)
        check_integer("a ring's capacity", self.capacity or 0, minimum=0)
        check_transport("Stage's", self.proxy, self.ordering)
        check_number("Stage's messages_per_chunk", self.messages_per_chunk)
        for work in filter(None, (self.sender, self.receiver)):
            for name in ("ring_us", "held_slots", "peak_held_slots"):
                if np.shape(per_leg := getattr(work, name)) not in ((), self.legs.tokens.shape):
                    reject(f"Work's {name}", per_leg, f"one number, or one for each of {len(self.legs.tokens)} legs")

    @cached_property
    def held_slots(self) -> Ints:
        """For each leg, the slots that its receiver usually holds back."""
        return np.minimum(self.receiver.held_slots if self.receiver else 0, self.peak_held_slots)

    @cached_property
    def peak_held_slots(self) -> Ints:
        """For each leg, the most slots that its receiver ever holds back."""
        return np.broadcast_to(self.receiver.peak_held_slots if self.receiver else 0, self.legs.tokens.shape)

    @cached_property
    def legs_without_room(self) -> Ints:
        """The legs whose receiver holds back so many slots that the chunk that it waits for does not fit."""
        if self.capacity is None:
            return np.zeros(0, np.int64)
        return np.flatnonzero((self.peak_held_slots > 0) & (self.peak_held_slots + self.chunk > self.capacity))

    def starved(self, leg: int, *, in_use: int) -> str:
        """Returns the line that reports a sender without enough credit, when `in_use` slots of its ring are taken."""
        line = (
            f"ring from rank {self.legs.source[leg]} to rank {self.legs.target[leg]}: the sender needs {self.chunk}"
            f" free slots, and has credit for {(self.capacity or 0) - in_use} of {self.capacity}"
        )
        return line + (
            ", since the receiver holds the rest until that chunk comes" if leg in self.legs_without_room else ""
        )


@dataclass(frozen=True, eq=False)
class Pipeline:
    """The stages that a kernel's tokens pass through, in order. `RunPipeline` runs it."""

    name: str
    stages: Sequence[Stage]
    _: KW_ONLY
    channels: int
    cargo: Payload
    """The tokens that are delivered. Its `carriers` are indices of the last stage's legs."""
    tails: Tails | None = None

    def __post_init__(self) -> None:
        check_integer("Pipeline's channels", self.channels)
        check_type("Pipeline's cargo", self.cargo, Payload)
        if not (self.stages and all(isinstance(stage, Stage) for stage in self.stages)):
            reject("Pipeline's stages", self.stages, "a list of one Stage or more")
        num_lanes = max(int(stage.legs.lane.max()) for stage in self.stages) + 1
        for lanes in (stage.legs.lane for stage in self.stages):
            if num_lanes > len(lanes) or not np.bincount(lanes, minlength=num_lanes).all():
                raise InputError(f"every stage of {self.name!r} must have a leg in each lane from 0 to {num_lanes - 1}")
        self.cargo.check_fits(len(self.stages[-1].legs.lane))

    @cached_property
    def ranks(self) -> Sequence[int]:
        """The ranks that send or receive in any stage."""
        ends = [ranks for stage in self.stages for ranks in (stage.legs.source, stage.legs.target)]
        return normalise_ranks(np.flatnonzero(np.bincount(np.concatenate(ends))).tolist())
