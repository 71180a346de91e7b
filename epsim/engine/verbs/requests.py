"""The verbs that post work requests, and that wait for their completion."""

from dataclasses import KW_ONLY, dataclass

from epsim._util.arrays import Bools, Ints
from epsim._util.errors import InputError
from epsim.engine.argument_checks import MAX_VALUE, check_integer, to_bool_or_array, to_int_array, to_int_or_array
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.network import Limit
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.token_buffers import Payload, Region, Slots, check_region
from epsim.engine.verbs.base import Deadline, Verb


@dataclass(slots=True)
class _QpVerb(Verb):
    qps: QueuePairs

    def _check(self) -> None:
        self._check_type("qps", QueuePairs, "from world.queue_pairs()")


@dataclass(slots=True)
class Post(_QpVerb):
    """The base of the verbs that post one work request for each of `peers`, in program order.

    Posting does not wait for the requests to complete.
    """

    peers: Ints
    _: KW_ONLY
    qp: Ints | int = 0
    """Which of the QPs to its peer each request is posted on."""
    ring: Bools | bool = True
    """Whether each request rings the doorbell, for itself and for all earlier requests on its QP."""
    posters: int = 1
    """The number of threads that post concurrently. Under a schedule, nearby requests take their slots in any order."""
    messages: Ints | int = 1
    """The messages that each request costs a proxy and a NIC: more if it stands for many, 0 if it rides in another."""

    def _check(self) -> None:
        _QpVerb._check(self)
        name, qps = type(self).__name__, self.qps
        self.peers = to_int_array(f"{name}'s peers", self.peers, below=qps.num_ranks)
        num_requests = len(self.peers)
        self.qp = to_int_or_array(f"{name}'s qp", self.qp, num_requests, below=qps.per_peer)
        self.ring = to_bool_or_array(f"{name}'s ring", self.ring, num_requests)
        check_integer(f"{name}'s posters", self.posters)
        self.messages = to_int_or_array(f"{name}'s messages", self.messages, num_requests)


@dataclass(slots=True)
class Transfer(Post):
    """The base of the verbs that move data, `Put` and `Get`. They use their memory until they are complete."""

    size_bytes: Ints | int
    _: KW_ONLY
    source: Region | None = None
    """The memory that is read: this rank's for a put, and the peers' for a get."""
    target: Region | None = None
    """The memory that is written, if the messages carry no tokens."""
    cargo: Payload | None = None
    """The tokens that the messages carry, and the memory that they are written to."""
    limit: Limit | None = None
    late_us: float = 0.0
    """The `reorder` fault sets this. The data lands this much later than it should, and nothing waits for it."""

    @property
    def carriers(self) -> Ints | None:
        return self.cargo.carriers if self.cargo else None

    @property
    def written(self) -> Region | None:
        return self.cargo.region if self.cargo else self.target

    def _check(self) -> None:
        Post._check(self)
        name = type(self).__name__
        self.size_bytes = to_int_or_array(f"{name}'s size_bytes", self.size_bytes, len(self.peers))
        self._check_type("limit", Limit, optional=True)
        self._check_type("cargo", Payload, optional=True)
        if self.cargo:
            self.cargo.check_fits(len(self.peers))
            if self.target is not None:
                raise InputError(f"{name} has both cargo and a target. The cargo's buffer is the target")
        for field, region in (("source", self.source), ("target", self.target)):
            if isinstance(region, Slots):
                region.check_fits(f"{name}'s {field}", len(self.peers), self.carriers)
            elif region is not None:
                check_region(f"{name}'s {field}", region)


@dataclass(slots=True)
class Put(Transfer):
    """Writes to the peers' memory."""


@dataclass(slots=True)
class Get(Transfer):
    """Reads from the peers' memory into this rank's. A peer must fill a `source` without slots in the same call."""


@dataclass(slots=True)
class Signal(Post):
    """Adds to a word of `flags` on each peer, after everything that was posted earlier on the same QP."""

    flags: Flags
    words: Ints | int
    _: KW_ONLY
    add: Ints | int = 1
    atomic: bool = True
    """If False, the signal is a plain write, which adaptive routing may deliver before earlier writes."""
    release: bool = True
    """If False, a signal to mapped memory is relaxed: it follows only what came before a `Fence` of this rank."""

    def _check(self) -> None:
        Post._check(self)
        self._check_type("flags", Flags, "from world.flags()")
        name, num_requests = f"Signal's words of {self.flags.name!r}", len(self.peers)
        self.words = to_int_or_array(name, self.words, num_requests, below=self.flags.num_words)
        self.add = to_int_or_array("Signal's add", self.add, num_requests, minimum=-MAX_VALUE)

    def _subject(self) -> str:
        return self.flags.name


@dataclass(slots=True)
class RingDoorbell(_QpVerb):
    """Rings the doorbell of every QP of this rank."""

    word = "ring"


@dataclass(slots=True)
class Flush(_QpVerb):
    """Waits until every request that this rank has posted is complete. It never rings the doorbell."""

    deadline: Deadline | None = None

    def _check(self) -> None:
        _QpVerb._check(self)
        self._check_type("deadline", Deadline, optional=True)


@dataclass(slots=True)
class Fence(_QpVerb):
    """Waits until this rank's accesses to mapped memory are complete, as `__threadfence_system` does.

    The rank's later relaxed signals follow everything that came before it. It does not wait for a NIC.
    """


@dataclass(slots=True)
class Poll(_QpVerb):
    """Waits for the next `count` completions of one QP, and takes them from its completion queue."""

    peer: int
    _: KW_ONLY
    qp: int = 0
    count: int = 1
    deadline: Deadline | None = None

    def _check(self) -> None:
        _QpVerb._check(self)
        check_integer("Poll's peer", self.peer, minimum=0, below=self.qps.num_ranks)
        check_integer("Poll's qp", self.qp, minimum=0, below=self.qps.per_peer)
        check_integer("Poll's count", self.count)
        self._check_type("deadline", Deadline, optional=True)
