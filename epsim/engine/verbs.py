"""What a program can do. A program is a generator that yields these, one program or a few to a rank.

Verbs take arrays, so a rank's thousand messages are one step. Where a field may be one value or an array,
the one value holds for every message.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

from epsim.arrays import Bools, Ints
from epsim.engine.ledger import Buffer, Cargo
from epsim.engine.memory import Flags
from epsim.engine.network import Limit
from epsim.engine.pipeline import Pipeline
from epsim.engine.queues import QueuePairs


@dataclass(frozen=True, slots=True)
class Deadline:
    seconds: float
    signature: Callable[[int, int], str]
    """The line that is printed when it passes, from the waiting rank and the word or peer that it lacks."""


@dataclass(slots=True)
class Post:
    """Work requests, one for each of `peers`, in program order. Posting does not wait for them to complete."""

    qps: QueuePairs
    peers: Ints
    _: KW_ONLY
    qp: Ints | int = 0
    ring: Bools | bool = True


@dataclass(slots=True)
class Transfer(Post):
    size_bytes: Ints | int
    _: KW_ONLY
    cargo: Cargo | None = None
    limit: Limit | None = None


@dataclass(slots=True)
class Put(Transfer):
    """Writes to the peers' memory."""


@dataclass(slots=True)
class Get(Transfer):
    """Reads from the peers' memory into this rank's."""


@dataclass(slots=True)
class Signal(Post):
    """Adds to a word on each peer, after all that was posted earlier on the same QP."""

    flags: Flags
    words: Ints | int
    _: KW_ONLY
    add: Ints | int = 1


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
    deadline: Deadline | None = None


@dataclass(slots=True)
class Reset:
    """Zeroes this rank's words."""

    flags: Flags


@dataclass(slots=True)
class Copy:
    """Copies or reduces within the GPU's memory. With a `source`, it reads the tokens that have landed there."""

    read_bytes: float
    written_bytes: float
    _: KW_ONLY
    source: Buffer | None = None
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
    peer_atomics: bool = False
    """It counts arrivals by atomics on peers' memory, which only NVLink carries safely."""
    deadline: Deadline | None = None


@dataclass(slots=True)
class Stream:
    """Takes part in a pipeline, until this rank's last token has passed. It starts once every rank has come."""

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


Verb = Put | Get | Signal | Ring | Flush | Wait | Reset | Copy | Compute | Barrier | Stream | Launch
Program = Iterator[Verb]
