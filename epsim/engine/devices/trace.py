"""The trace of a run under a schedule: what each thread did, and what the hardware guarantees to have come before it.

Devices only append to it. The race checkers read it after the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import PurePath
from typing import TYPE_CHECKING, Literal

import simpy

from epsim.engine.devices.token_buffers import Buffer
from epsim.engine.scheduling.scheduler import Actor

if TYPE_CHECKING:
    from epsim.engine.devices.flags import Flags


@dataclass(slots=True)
class Origin:
    """A step of a program, with the source line that made its verb."""

    rank: int
    role: str
    call: str
    step: str
    file: str
    line: int

    @property
    def location(self) -> str:
        return f"{PurePath(self.file).name}:{self.line}"

    def __str__(self) -> str:
        return f"`{self.step}` at {self.location} ({self.role}, in {self.call})"


@dataclass(slots=True, eq=False)
class Thread(Actor):
    """An actor whose events are ordered among themselves. It has one component in each vector clock."""

    number: int = 0
    last: "TraceEvent | None" = None
    queue_ends: tuple[int, int, int] | None = None
    """If it serves a send queue, that queue's rank, peer and QP."""


@dataclass(slots=True, eq=False)
class TraceEvent:
    """One event of a thread. It comes after that thread's earlier events, and after those in `after`."""

    thread: Thread
    index: int
    """Its position in the trace. A thread's events have rising indices, so they serve as its clock."""
    previous: "TraceEvent | None"
    after: Sequence["TraceEvent"]
    origin: Origin
    step_number: float


class AccessKind(Enum):
    READ = auto()
    WRITE = auto()
    RESET = auto()
    WAIT = auto()
    """A wait for words, or a load of them. These are atomic, so they never race with a signal."""


@dataclass(slots=True, eq=False)
class BufferAccess:
    """A read or a write of one rank's copy of a buffer."""

    kind: AccessKind
    buffer: Buffer
    rank: int
    slots: frozenset[int] | None
    """None means the whole buffer, or if `is_unplaced` an unknown part of it."""
    event: TraceEvent
    """The access has ended by this event."""
    starts_after: Sequence[TraceEvent]
    token_tag: int
    is_unplaced: bool = False
    posted: TraceEvent | None = None
    """For the access of a put or a get, the event at which it was posted."""


NonAtomic = Literal["plain write", "pcie"]
"""The reason why a signal can lose another that lands in its word at the same time."""


@dataclass(slots=True, eq=False)
class WordAccess:
    """An access to some of one rank's flags. A write is the landing of a signal."""

    kind: AccessKind
    flags: "Flags"
    rank: int
    words: Sequence[int]
    event: TraceEvent
    non_atomic: NonAtomic | None = None


@dataclass(slots=True, eq=False)
class UnorderedSignal:
    """A signal that does not follow the requests that were posted before it."""

    landed: TraceEvent
    posted: TraceEvent
    queue: Thread
    is_relaxed: bool
    """Whether it is a relaxed store to mapped memory, or else a request that the network may deliver early."""
    is_on_unordered_network: bool


class Trace:
    """The events of one run in the order in which they happened, and the memory accesses among them."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env, self._name_counts = env, dict[str, int]()
        self.num_threads = 0
        self.events: list[TraceEvent] = []
        self.buffer_accesses: list[BufferAccess] = []
        self.word_accesses: list[WordAccess] = []
        self.unordered_signals: list[UnorderedSignal] = []

    def new_thread(self, name: str, *, is_role: bool = False) -> Thread:
        occurrence = self._name_counts[name] = self._name_counts.get(name, 0) + 1
        self.num_threads += 1
        return Thread(f"{name} ({occurrence})" if occurrence > 1 else name, is_role, number=self.num_threads - 1)

    def add_event(self, thread: Thread, origin: Origin, after: Sequence[TraceEvent] = ()) -> TraceEvent:
        thread.last = event = TraceEvent(thread, len(self.events), thread.last, after, origin, self._env.now)
        self.events.append(event)
        return event
