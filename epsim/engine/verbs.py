"""The verbs, which are the steps that a program can take. A program is a generator of verbs.

Each rank runs one program or a few concurrently. Verbs take arrays, so a thousand messages from one rank are one step.
Where a field may be one value or an array, the one value applies to every message. A verb checks its fields when it is
constructed, so that the traceback points at the line that made it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from epsim._util.arrays import Bools, Ints
from epsim.engine.argument_checks import (
    MAX_VALUE,
    check_integer,
    check_number,
    check_program,
    check_type,
    reject,
    to_int_array,
    to_int_or_array,
)
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.pipeline import Pipeline, Tails
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import Buffer, Payload


@dataclass(frozen=True, slots=True)
class Deadline:
    """A time limit on a wait. It turns the outcome of a stuck run from `hang` into `timeout`."""

    seconds: float
    signature: str | Callable[[int, int], str] = ""
    """The log line that is printed on timeout, or a function of the waiting rank and the missing word or peer."""
    masks: bool = False
    """Whether a `Wait` that times out masks the silent ranks for the rest of the run and continues, or else traps."""

    def __post_init__(self) -> None:
        check_number("Deadline's seconds", self.seconds, positive=True)
        if not (isinstance(self.signature, str) or callable(self.signature)):
            reject("Deadline's signature", self.signature, "a string, or a function of the rank and the word")

    def line(self, rank: int, lacking: int) -> str:
        """Returns the log line that `rank` prints when it times out on the word or peer `lacking`."""
        return self.signature if isinstance(self.signature, str) else self.signature(rank, lacking)


@dataclass(slots=True)
class Post:
    """The base of the verbs that post one work request for each of `peers`, in program order.

    Posting does not wait for the requests to complete.
    """

    qps: QueuePairs
    peers: Ints
    _: KW_ONLY
    qp: Ints | int = 0
    """Which of the QPs to its peer each request is posted on."""
    ring: Bools | bool = True
    """Whether each request rings the doorbell, for itself and for all earlier requests on its QP."""
    posters: int = 1
    """The number of threads that post concurrently. Under a schedule, nearby requests take their slots in any order."""

    def __post_init__(self) -> None:
        _check_qps(self)
        name = type(self).__name__
        self.peers = to_int_array(f"{name}'s peers", self.peers, below=self.qps.num_ranks)
        self.qp = to_int_or_array(f"{name}'s qp", self.qp, len(self.peers), below=self.qps.per_peer)
        self.ring = to_int_or_array(f"{name}'s ring", self.ring, len(self.peers), below=2) > 0
        check_integer(f"{name}'s posters", self.posters)


@dataclass(slots=True)
class Transfer(Post):
    """The base of the verbs that move data, `Put` and `Get`."""

    size_bytes: Ints | int
    _: KW_ONLY
    cargo: Payload | None = None
    """The tokens that the messages carry."""
    limit: Limit | None = None
    late_us: float = 0.0
    """The `reorder` fault sets this. The data lands this much later than it should, and nothing waits for it."""

    def __post_init__(self) -> None:
        Post.__post_init__(self)
        name = type(self).__name__
        self.size_bytes = to_int_or_array(f"{name}'s size_bytes", self.size_bytes, len(self.peers))
        check_type(f"{name}'s limit", self.limit, Limit, optional=True)
        check_type(f"{name}'s cargo", self.cargo, Payload, optional=True)
        if self.cargo:
            self.cargo.check_fits(len(self.peers))


@dataclass(slots=True)
class Put(Transfer):
    """Writes to the peers' memory."""


@dataclass(slots=True)
class Get(Transfer):
    """Reads from the peers' memory into this rank's memory."""

    _: KW_ONLY
    source: Buffer | None = None
    """The buffer that is read. If it is given, each peer must already have filled it in this call."""

    def __post_init__(self) -> None:
        Transfer.__post_init__(self)
        check_type("Get's source", self.source, Buffer, optional=True)


@dataclass(slots=True)
class Signal(Post):
    """Adds to a word of `flags` on each peer, after everything that was posted earlier on the same QP."""

    flags: Flags
    words: Ints | int
    _: KW_ONLY
    add: Ints | int = 1
    atomic: bool = True
    """If False, the signal is a plain write, which adaptive routing may deliver before earlier writes."""

    def __post_init__(self) -> None:
        Post.__post_init__(self)
        _check_flags(self)
        name, num_requests = f"Signal's words of {self.flags.name!r}", len(self.peers)
        self.words = to_int_or_array(name, self.words, num_requests, below=self.flags.num_words)
        self.add = to_int_or_array("Signal's add", self.add, num_requests, minimum=-MAX_VALUE)


@dataclass(slots=True)
class RingDoorbell:
    """Rings the doorbell of every QP of this rank."""

    qps: QueuePairs

    def __post_init__(self) -> None:
        _check_qps(self)


@dataclass(slots=True)
class Flush:
    """Waits until every request that this rank has posted is complete. It never rings the doorbell."""

    qps: QueuePairs
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        _check_qps(self)
        _check_deadline(self)


@dataclass(slots=True)
class Wait:
    """Waits until this rank's `words` of `flags`, by default all of them, have reached `at_least`."""

    flags: Flags
    words: Ints | None = None
    _: KW_ONLY
    at_least: Ints | int = 1
    consume: bool = False
    """Whether to subtract `at_least` afterwards. This models a kernel that expects a higher count in each call."""
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        _check_flags(self)
        _check_deadline(self)
        num_words = self.flags.num_words
        if self.words is not None:
            self.words = to_int_array(f"Wait's words of {self.flags.name!r}", self.words, below=num_words)
            num_words = len(self.words)
        self.at_least = to_int_or_array("Wait's at_least", self.at_least, num_words)


@dataclass(slots=True)
class Read:
    """Uses this rank's words as data, such as token counts. The run is corrupt unless each holds exactly one signal."""

    flags: Flags
    _: KW_ONLY
    consume: bool = False
    """Whether to subtract the signal from each word afterwards."""

    def __post_init__(self) -> None:
        _check_flags(self)


@dataclass(slots=True)
class Reset:
    """Zeroes this rank's flags or ring tails, or overwrites the tokens in its buffer."""

    memory: Flags | Tails | Buffer

    def __post_init__(self) -> None:
        if not isinstance(self.memory, Flags | Tails | Buffer):
            reject("Reset's memory", self.memory, "flags, a Buffer or Tails")


@dataclass(slots=True)
class Copy:
    """Copies or reduces data within the GPU's memory."""

    read_bytes: float
    written_bytes: float
    _: KW_ONLY
    source: Buffer | None = None
    """The buffer whose landed tokens the copy reads."""
    target: Buffer | None = None
    """The buffer that the copy fills, so that peers can `Get` from it."""
    limit: Limit | None = None
    """A cap on the rate at which bytes are read."""

    def __post_init__(self) -> None:
        check_number("Copy's read_bytes", self.read_bytes)
        check_number("Copy's written_bytes", self.written_bytes)
        check_type("Copy's source", self.source, Buffer, optional=True)
        check_type("Copy's target", self.target, Buffer, optional=True)
        check_type("Copy's limit", self.limit, Limit, optional=True)


@dataclass(slots=True)
class Consume:
    """Reads the tokens that have landed in `buffer`, and takes no time. It acts as `Copy(0, 0, source=buffer)`."""

    buffer: Buffer

    def __post_init__(self) -> None:
        check_type("Consume's buffer", self.buffer, Buffer)


@dataclass(slots=True)
class Compute:
    """Lets `time_us` pass, without using any device."""

    time_us: float

    def __post_init__(self) -> None:
        check_number("Compute's time_us", self.time_us)


@dataclass(slots=True)
class Barrier:
    """Waits until all of `ranks` have entered a barrier of the same name."""

    name: str
    ranks: Sequence[int]
    _: KW_ONLY
    cost_us: float = 0.0
    """The time that the barrier takes, in addition to the latency between its ranks."""
    communicator: str = ""
    """Barriers with the same ranks and communicator are matched in the order in which each rank enters them."""
    peer_atomics: bool = False
    """Whether the barrier counts arrivals with atomics on peer memory. Without NVLink, that is a known failure."""
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        check_type("Barrier's name", self.name, str, "a string")
        check_number("Barrier's cost_us", self.cost_us)
        _check_deadline(self)
        if not (isinstance(self.ranks, range) and self.ranks.start >= 0 and self.ranks.step > 0):
            self.ranks = _normalise_ranks(np.unique(to_int_array("Barrier's ranks", self.ranks)).tolist())


@dataclass(slots=True)
class RunPipeline:
    """Does this rank's part of a pipeline, and waits until every lane that the rank takes part in has finished.

    Every rank must run every pipeline, in the same order. Outside a schedule, no token moves until all have joined.
    """

    pipeline: Pipeline
    deadline: Deadline | None = None

    def __post_init__(self) -> None:
        check_type("RunPipeline's pipeline", self.pipeline, Pipeline)
        _check_deadline(self)


@dataclass(slots=True)
class Launch:
    """Runs a kernel and waits for it. The kernel starts once `num_sms` SMs are free, and holds them until it ends."""

    name: str
    roles: Sequence["Program"]
    """The programs that run concurrently within the kernel, such as its senders and its receivers."""
    _: KW_ONLY
    num_sms: int = 1
    main: bool = False
    """Whether the kernel's time counts towards the call's `kernel_us`."""

    def __post_init__(self) -> None:
        check_type("Launch's name", self.name, str, "a string")
        check_type("Launch's roles", self.roles, Sequence, "a list of generators")
        check_integer("Launch's num_sms", self.num_sms)
        for role in self.roles:
            check_program("a role of Launch", role)


@dataclass(slots=True)
class Background:
    """Starts a program on another CUDA stream, and continues without waiting for it."""

    program: "Program"

    def __post_init__(self) -> None:
        check_program("Background's program", self.program)


@dataclass(slots=True)
class Spin:
    """Never returns, and does not count as a blocked wait. A fault uses it for a kernel that keeps its SMs."""


@dataclass(slots=True)
class Die:
    """Stops the rank permanently, for a fault. Requests whose doorbell was already rung are still sent."""


# These names were released, so users' protocols import them.
Ring = RingDoorbell
Stream = RunPipeline

_QpVerb = Put | Get | Signal | RingDoorbell | Flush
_MemoryVerb = Wait | Read | Reset | Copy | Consume
Verb = _QpVerb | _MemoryVerb | Compute | Barrier | RunPipeline | Launch | Background | Spin | Die
Program = Iterator[Verb]

# Users' faults select steps by these words, so they cannot follow the class names.
_LABEL_WORDS: dict[type, str] = {RingDoorbell: "ring", RunPipeline: "stream", Consume: "copy"}


def label(verb: Verb) -> str:
    """Returns the name by which faults and timelines refer to a step, such as "wait the notify counts"."""
    match verb:
        case Signal(flags=named) | Wait(flags=named) | Read(flags=named) | Reset(memory=named):
            name = named.name
        case RunPipeline(pipeline):
            name = pipeline.name
        case Barrier(name=name) | Launch(name=name):
            pass
        case _:
            name = ""
    word = _LABEL_WORDS.get(type(verb)) or type(verb).__name__.lower()
    return f"{word} {name}".strip()


def _check_qps(verb: Post | RingDoorbell | Flush) -> None:
    check_type(f"{type(verb).__name__}'s qps", verb.qps, QueuePairs, "from world.queue_pairs()")


def _check_flags(verb: Signal | Wait | Read) -> None:
    check_type(f"{type(verb).__name__}'s flags", verb.flags, Flags, "from world.flags()")


def _check_deadline(verb: Flush | Wait | Barrier | RunPipeline) -> None:
    check_type(f"{type(verb).__name__}'s deadline", verb.deadline, Deadline, optional=True)


def _normalise_ranks(ranks: list[int]) -> Sequence[int]:
    """Returns sorted ranks as a range if they are evenly spaced, and else as a tuple, so that equal groups match."""
    if not ranks:
        return range(0)
    as_range = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return as_range if len(as_range) == len(ranks) and list(as_range) == ranks else tuple(ranks)
