"""What a program can do. A program is a generator that yields these, one program or a few to a rank.

Verbs take arrays, so a rank's thousand messages are one step. Where a field may be one value or an array,
the one value holds for every message. A verb checks its fields when it is made, so that the error points at its line.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim.engine import argument_checks
from epsim.engine.checkers.token_delivery import Buffer, Cargo
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Pipeline, Tails
from epsim.engine.devices.queue_pairs import QueuePairs


@dataclass(frozen=True, slots=True)
class Deadline:
    seconds: float
    signature: str | Callable[[int, int], str] = ""
    """The line that is printed when it passes, or a function of the waiting rank and the word or peer that it lacks."""
    masks: bool = False
    """A `Wait` then gives up on the silent ranks for good and goes on, where it would otherwise trap."""

    def __post_init__(self) -> None:
        argument_checks.amount("Deadline's seconds", self.seconds, positive=True)
        if not (isinstance(self.signature, str) or callable(self.signature)):
            argument_checks.refuse(
                "Deadline's signature", self.signature, "a string, or a function of the rank and the word"
            )

    def line(self, rank: int, lacking: int) -> str:
        return self.signature if isinstance(self.signature, str) else self.signature(rank, lacking)


@dataclass(slots=True)
class Post:
    """Work requests, one for each of `peers`, in program order. Posting does not wait for them to complete."""

    qps: QueuePairs
    peers: Ints
    _: KW_ONLY
    qp: Ints | int = 0
    ring: Bools | bool = True
    posters: int = 1
    """Threads that post them side by side. Under a schedule, neighbours then take their slots in any order."""

    def __post_init__(self) -> None:
        _check_qps(self)
        name = type(self).__name__
        self.peers = argument_checks.integers(f"{name}'s peers", self.peers, below=self.qps.num_ranks)
        self.qp = argument_checks.one_or_each(f"{name}'s qp", self.qp, len(self.peers), below=self.qps.per_peer)
        self.ring = argument_checks.one_or_each(f"{name}'s ring", self.ring, len(self.peers), below=2) > 0
        argument_checks.whole(f"{name}'s posters", self.posters)


@dataclass(slots=True)
class Transfer(Post):
    size_bytes: Ints | int
    _: KW_ONLY
    cargo: Cargo | None = None
    limit: Limit | None = None
    late_us: float = 0.0
    """For faults: the data lands this much later than it should, and nothing waits for it."""

    def __post_init__(self) -> None:
        Post.__post_init__(self)
        name = type(self).__name__
        self.size_bytes = argument_checks.one_or_each(f"{name}'s size_bytes", self.size_bytes, len(self.peers))
        argument_checks.instance(f"{name}'s limit", self.limit, Limit, optional=True)
        argument_checks.instance(f"{name}'s cargo", self.cargo, Cargo, optional=True)
        if self.cargo:
            self.cargo.check_fits(len(self.peers))


@dataclass(slots=True)
class Put(Transfer):
    """Writes to the peers' memory."""


@dataclass(slots=True)
class Get(Transfer):
    """Reads from the peers' memory into this rank's."""

    _: KW_ONLY
    source: Buffer | None = None
    """What it reads, where each peer must first have filled that in this call."""

    def __post_init__(self) -> None:
        Transfer.__post_init__(self)
        argument_checks.instance("Get's source", self.source, Buffer, optional=True)


@dataclass(slots=True)
class Signal(Post):
    """Adds to a word on each peer, after all that was posted earlier on the same QP."""

    flags: Flags
    words: Ints | int
    _: KW_ONLY
    add: Ints | int = 1
    atomic: bool = True
    """False is a plain write, which an adaptively routed network may deliver before earlier ones."""

    def __post_init__(self) -> None:
        Post.__post_init__(self)
        _check_flags(self)
        what, length = f"Signal's words of {self.flags.name!r}", len(self.peers)
        self.words = argument_checks.one_or_each(what, self.words, length, below=self.flags.num_words)
        self.add = argument_checks.one_or_each("Signal's add", self.add, length, least=-argument_checks.LARGEST)


@dataclass(slots=True)
class Ring:
    """Rings the doorbell of every QP of this rank."""

    qps: QueuePairs

    def __post_init__(self) -> None:
        _check_qps(self)


@dataclass(slots=True)
class Flush:
    """Waits until all that this rank has posted is complete. It never rings."""

    qps: QueuePairs
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        _check_qps(self)
        _check_deadline(self)


@dataclass(slots=True)
class Wait:
    """Waits until this rank's words, by default all of them, have reached a value."""

    flags: Flags
    words: Ints | None = None
    _: KW_ONLY
    at_least: Ints | int = 1
    consume: bool = False
    """It then takes that value off, as a kernel does that expects a higher count in each call."""
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        _check_flags(self)
        _check_deadline(self)
        length = self.flags.num_words
        if self.words is not None:
            self.words = argument_checks.integers(f"Wait's words of {self.flags.name!r}", self.words, below=length)
            length = len(self.words)
        self.at_least = argument_checks.one_or_each("Wait's at_least", self.at_least, length)


@dataclass(slots=True)
class Read:
    """Uses this rank's words as data, such as counts. Each must hold just one signal by now, or the run is corrupt."""

    flags: Flags
    _: KW_ONLY
    consume: bool = False

    def __post_init__(self) -> None:
        _check_flags(self)


@dataclass(slots=True)
class Reset:
    """Zeroes this rank's flags or tails, or overwrites the tokens in its buffer."""

    memory: Flags | Tails | Buffer

    def __post_init__(self) -> None:
        if not isinstance(self.memory, Flags | Tails | Buffer):
            argument_checks.refuse("Reset's memory", self.memory, "flags, a Buffer or Tails")


@dataclass(slots=True)
class Copy:
    """Copies or reduces within the GPU's memory. With a `source`, it reads the tokens that have landed there."""

    read_bytes: float
    written_bytes: float
    _: KW_ONLY
    source: Buffer | None = None
    target: Buffer | None = None
    """What it fills for peers to get."""
    limit: Limit | None = None
    """Applies to the bytes read."""

    def __post_init__(self) -> None:
        argument_checks.amount("Copy's read_bytes", self.read_bytes)
        argument_checks.amount("Copy's written_bytes", self.written_bytes)
        argument_checks.instance("Copy's source", self.source, Buffer, optional=True)
        argument_checks.instance("Copy's target", self.target, Buffer, optional=True)
        argument_checks.instance("Copy's limit", self.limit, Limit, optional=True)


@dataclass(slots=True)
class Compute:
    """Spends time."""

    time_us: float

    def __post_init__(self) -> None:
        argument_checks.amount("Compute's time_us", self.time_us)


@dataclass(slots=True)
class Barrier:
    name: str
    ranks: Sequence[int]
    _: KW_ONLY
    cost_us: float = 0.0
    communicator: str = ""
    """Collectives pair by position among those with the same ranks and communicator."""
    peer_atomics: bool = False
    """It counts arrivals by atomics on peers' memory, which only NVLink carries safely."""
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        argument_checks.instance("Barrier's name", self.name, str, "a string")
        argument_checks.amount("Barrier's cost_us", self.cost_us)
        _check_deadline(self)
        if not (isinstance(self.ranks, range) and self.ranks.start >= 0 and self.ranks.step > 0):
            self.ranks = _group(np.unique(argument_checks.integers("Barrier's ranks", self.ranks)).tolist())


@dataclass(slots=True)
class Stream:
    """Takes part in a pipeline, until this rank's last token has passed. As flows, it starts once all have come."""

    pipeline: Pipeline
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        argument_checks.instance("Stream's pipeline", self.pipeline, Pipeline)
        _check_deadline(self)


@dataclass(slots=True)
class Launch:
    """Runs a kernel, whose `roles` go side by side. It starts when all its SMs are free, and holds them."""

    name: str
    roles: Sequence["Program"]
    _: KW_ONLY
    num_sms: int = 1
    main: bool = False
    """Its time is the call's `kernel_us`."""

    def __post_init__(self) -> None:
        argument_checks.instance("Launch's name", self.name, str, "a string")
        argument_checks.instance("Launch's roles", self.roles, Sequence, "a list of generators")
        argument_checks.whole("Launch's num_sms", self.num_sms)
        for role in self.roles:
            argument_checks.program("a role of Launch", role)


@dataclass(slots=True)
class Background:
    """Starts a program on another CUDA stream, and goes on without waiting for it."""

    program: "Program"

    def __post_init__(self) -> None:
        argument_checks.program("Background's program", self.program)


@dataclass(slots=True)
class Spin:
    """For faults: the actor never goes on, and nothing is wrong with that."""


@dataclass(slots=True)
class Die:
    """The rank stops for good. What it has rung is still sent."""


Posting = Put | Get | Signal | Ring | Flush
Verb = Posting | Wait | Read | Reset | Copy | Compute | Barrier | Stream | Launch | Background | Spin | Die
Program = Iterator[Verb]


def label(verb: Verb) -> str:
    """A step as faults and timelines name it, such as "wait the notify counts"."""
    match verb:
        case Signal(flags=named) | Wait(flags=named) | Read(flags=named) | Reset(memory=named) | Stream(pipeline=named):
            name = named.name
        case Barrier(name=name) | Launch(name=name):
            pass
        case _:
            name = ""
    return f"{type(verb).__name__.lower()} {name}".strip()


def _check_qps(verb: Post | Ring | Flush) -> None:
    argument_checks.instance(f"{type(verb).__name__}'s qps", verb.qps, QueuePairs, "from world.queue_pairs()")


def _check_flags(verb: Signal | Wait | Read) -> None:
    argument_checks.instance(f"{type(verb).__name__}'s flags", verb.flags, Flags, "from world.flags()")


def _check_deadline(verb: Flush | Wait | Barrier | Stream) -> None:
    argument_checks.instance(f"{type(verb).__name__}'s deadline", verb.deadline, Deadline, optional=True)


def _group(ranks: list[int]) -> Sequence[int]:
    """Sorted ranks in one hashable form, so that a list meets the range of the same ranks."""
    if not ranks:
        return range(0)
    evenly = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return evenly if len(evenly) == len(ranks) and list(evenly) == ranks else tuple(ranks)
