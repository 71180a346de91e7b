"""What a program can do. A program is a generator that yields these, one program or a few to a rank.

Verbs take arrays, so a rank's thousand messages are one step. Where a field may be one value or an array,
the one value holds for every message.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from epsim.arrays import Bools, Ints
from epsim.engine.ledger import Buffer, Cargo
from epsim.engine.memory import Flags
from epsim.engine.network import Limit
from epsim.engine.pipeline import Pipeline, Tails
from epsim.engine.queues import QueuePairs


@dataclass(frozen=True, slots=True)
class Deadline:
    seconds: float
    signature: Callable[[int, int], str]
    """The line that is printed when it passes, from the waiting rank and the word or peer that it lacks."""
    masks: bool = False
    """A `Wait` then gives up on the silent ranks for good and goes on, where it would otherwise trap."""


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
        self.peers = np.atleast_1d(np.asarray(self.peers, np.int64))


@dataclass(slots=True)
class Transfer(Post):
    size_bytes: Ints | int
    _: KW_ONLY
    cargo: Cargo | None = None
    limit: Limit | None = None
    late_us: float = 0.0
    """For faults: the data lands this much later than it should, and nothing waits for it."""


@dataclass(slots=True)
class Put(Transfer):
    """Writes to the peers' memory."""


@dataclass(slots=True)
class Get(Transfer):
    """Reads from the peers' memory into this rank's."""

    _: KW_ONLY
    source: Buffer | None = None
    """What it reads, where each peer must first have filled that in this call."""


@dataclass(slots=True)
class Signal(Post):
    """Adds to a word on each peer, after all that was posted earlier on the same QP."""

    flags: Flags
    words: Ints | int
    _: KW_ONLY
    add: Ints | int = 1
    atomic: bool = True
    """False is a plain write, which an adaptively routed network may deliver before earlier ones."""


@dataclass(slots=True)
class Ring:
    """Rings the doorbell of every QP of this rank."""

    qps: QueuePairs


@dataclass(slots=True)
class Flush:
    """Waits until all that this rank has posted is complete. It never rings."""

    qps: QueuePairs
    deadline: Deadline | None = None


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


@dataclass(slots=True)
class Read:
    """Uses this rank's words as data, such as counts. Each must hold just one signal by now, or the run is corrupt."""

    flags: Flags
    _: KW_ONLY
    consume: bool = False


@dataclass(slots=True)
class Reset:
    """Zeroes this rank's flags or tails, or overwrites the tokens in its buffer."""

    memory: Flags | Tails | Buffer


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


@dataclass(slots=True)
class Compute:
    """Spends time."""

    time_us: float


@dataclass(slots=True)
class Barrier:
    name: str
    ranks: range
    _: KW_ONLY
    cost_us: float = 0.0
    communicator: str = ""
    """Collectives pair by position among those with the same ranks and communicator."""
    peer_atomics: bool = False
    """It counts arrivals by atomics on peers' memory, which only NVLink carries safely."""
    deadline: Deadline | None = None


@dataclass(slots=True)
class Stream:
    """Takes part in a pipeline, until this rank's last token has passed. As flows, it starts once all have come."""

    pipeline: Pipeline
    deadline: Deadline | None = None


@dataclass(slots=True)
class Launch:
    """Runs a kernel, whose `roles` go side by side. It starts when all its SMs are free, and holds them."""

    name: str
    roles: Sequence["Program"]
    _: KW_ONLY
    num_sms: int = 1
    main: bool = False
    """Its time is the call's `kernel_us`."""


@dataclass(slots=True)
class Background:
    """Starts a program on another CUDA stream, and goes on without waiting for it."""

    program: "Program"


@dataclass(slots=True)
class Die:
    """The rank stops for good. What it has rung is still sent."""


Posting = Put | Get | Signal | Ring | Flush
Verb = Posting | Wait | Read | Reset | Copy | Compute | Barrier | Stream | Launch | Background | Die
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
