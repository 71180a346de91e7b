"""What a role can wait for, and the record of a wait that has not ended."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import simpy

from epsim._util.arrays import Ints
from epsim.engine.calls import CallInstance
from epsim.engine.devices.barriers import BarrierState
from epsim.engine.devices.flags import Flags
from epsim.engine.devices.local_sync import Event, KernelState, LockState, RoleBarrier
from epsim.engine.devices.pipeline_runner import PipelineState
from epsim.engine.devices.queue_pairs import QueuePairs
from epsim.engine.devices.trace import Origin
from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.verbs import Deadline


class Condition(ABC):
    """Something that may hold now and not later, so that a wait for it must test it in the step that acts on it."""

    @abstractmethod
    def is_met(self) -> bool: ...

    @abstractmethod
    def may_be_met(self) -> simpy.Event:
        """In a timed run, returns an event that fires no later than the condition is met."""

    @abstractmethod
    def footprint(self) -> Footprint:
        """Returns the footprint of the step that ends a wait for it."""


class Probe(ABC):
    """Something that a program can look at without waiting."""

    @property
    @abstractmethod
    def key(self) -> Hashable:
        """Equal for two probes that look at the same thing."""

    @abstractmethod
    def look(self) -> Hashable: ...

    @abstractmethod
    def may_have_changed(self) -> simpy.Event: ...

    @abstractmethod
    def look_footprint(self) -> Footprint: ...


class Testable(Condition, Probe):
    """A condition that `Try` and `WaitAny` take."""

    def look(self) -> Hashable:
        return self.is_met()


@dataclass(slots=True)
class _Words:
    flags: Flags
    rank: int
    words: Ints | slice

    @property
    def word_list(self) -> Sequence[int]:
        return range(self.flags.num_words) if isinstance(self.words, slice) else self.words.tolist()

    def may_have_changed(self) -> simpy.Event:
        return self.flags.next_change(self.rank)

    def _all_keys(self) -> list[Hashable]:
        return self.flags.sum_keys(self.rank, self.word_list) + self.flags.drop_keys(self.rank, self.word_list)


@dataclass(slots=True)
class LoadedWords(_Words, Probe):
    """The words that a `Load` reads."""

    @property
    def key(self) -> Hashable:
        return self.flags, *self.word_list

    def look(self) -> tuple[int, ...]:
        return tuple(self.flags.landed_values(self.rank)[self.words].tolist())

    def look_footprint(self) -> Footprint:
        return Footprint(self._all_keys())


@dataclass(slots=True)
class FlagWait(_Words, Testable):
    """A wait for words of `flags` to reach a value."""

    at_least: Ints | int
    consume: bool

    @property
    def key(self) -> Hashable:
        return self.flags, *self.word_list, np.asarray(self.at_least).tobytes()

    def missing_words(self) -> Ints:
        """Returns the awaited words that are still below their value."""
        is_below = self.flags.short_of(self.rank, self.words, self.at_least)
        return np.arange(self.flags.num_words)[self.words][is_below]

    def is_met(self) -> bool:
        return self.flags.have_reached(self.rank, self.words, self.at_least)

    def may_be_met(self) -> simpy.Event:
        return self.flags.wait(self.rank, self.words, self.at_least)

    def footprint(self) -> Footprint:
        # A wait that can end is not changed by further signals, so it commutes with them.
        keys = self.flags.drop_keys(self.rank, self.word_list)
        return Footprint(keys, keys if self.consume else ())

    def look_footprint(self) -> Footprint:
        return Footprint(self._all_keys(), self.footprint().writes)


@dataclass(slots=True)
class PollWait(Testable):
    """A wait for the next completions of one send queue."""

    qps: QueuePairs
    queue: int
    count: int

    @property
    def key(self) -> Hashable:
        return self.qps, self.queue, self.count

    @property
    def as_completion_wait(self) -> "CompletionWait":
        rank, word = divmod(self.queue, self.qps.completed.num_words)
        return CompletionWait(self.qps, rank, np.array([word]), np.array([self.qps.polled[self.queue] + self.count]))

    def is_met(self) -> bool:
        return self.qps.completed.have_reached(*self.as_completion_wait[1:])

    def may_be_met(self) -> simpy.Event:
        return self.qps.completed.wait(*self.as_completion_wait[1:])

    def may_have_changed(self) -> simpy.Event:
        return self.qps.completed.next_change(self.as_completion_wait.rank)

    def footprint(self) -> Footprint:
        return Footprint(writes=[(self.qps, self.queue, "polled")])

    def look_footprint(self) -> Footprint:
        return Footprint([(self.qps, self.queue, "completed")], self.footprint().writes)


@dataclass(slots=True)
class LockWait(Testable):
    env: simpy.Environment
    lock: LockState

    @property
    def key(self) -> Hashable:
        return self.lock

    def is_met(self) -> bool:
        return self.lock.holder is None

    def may_be_met(self) -> simpy.Event:
        return self.env.timeout(0) if self.is_met() else self.may_have_changed()

    def may_have_changed(self) -> simpy.Event:
        self.lock.waiters.append(event := self.env.event())
        return event

    def footprint(self) -> Footprint:
        return Footprint(writes=[self.lock])

    def look_footprint(self) -> Footprint:
        return Footprint([(self.lock, "released")], [self.lock])


@dataclass(slots=True)
class AnyWait(Condition):
    env: simpy.Environment
    conditions: Sequence[Testable]

    def is_met(self) -> bool:
        return any(each.is_met() for each in self.conditions)

    def may_be_met(self) -> simpy.Event:
        return self.env.timeout(0) if self.is_met() else self.env.any_of([c.may_be_met() for c in self.conditions])

    def footprint(self) -> Footprint:
        parts = [each.look_footprint() for each in self.conditions]
        return Footprint([key for part in parts for key in part.reads], [key for part in parts for key in part.writes])


class CompletionWait(NamedTuple):
    """A wait for QPs to complete a number of requests. `words` indexes the rank's row of `qps.completed`."""

    qps: QueuePairs
    rank: int
    words: Ints
    at_least: Ints


class SmWait(NamedTuple):
    """A kernel's wait for free SMs."""

    kernel: str
    num_sms: int


class RoleWait(NamedTuple):
    """A wait for the other roles of a kernel."""

    kernel: KernelState
    barrier: RoleBarrier


class StreamWait(NamedTuple):
    """A program's wait for the one before it on its stream."""

    stream: str


class EndlessProgram(NamedTuple):
    """Stands for a wait in a program that was stopped after so many steps."""

    num_steps: int


WaitTarget = (
    Condition | CompletionWait | BarrierState | PipelineState | SmWait | RoleWait | Event | StreamWait | EndlessProgram
)


@dataclass(slots=True, eq=False)
class BlockedWait:
    """A verb that is waiting. If the run gets stuck, the wait-for graph works out which ranks it depends on."""

    origin: Origin
    instance: CallInstance
    on: WaitTarget
    deadline: Deadline | None
    since_us: float
    retest: simpy.Event | None = None
    """In a timed run, the event on which a wait for a `Condition` tests it again."""

    @property
    def rank(self) -> int:
        return self.origin.rank
