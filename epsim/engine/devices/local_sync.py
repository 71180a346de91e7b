"""What the roles and streams of one rank synchronise with: SMs, locks, events and barriers within a kernel."""

from collections import deque
from dataclasses import dataclass, field

import simpy

from epsim.engine.devices.trace import Origin, TraceEvent


@dataclass(frozen=True, eq=False)
class Event:
    """A CUDA event, which one program of a rank records and others of that rank wait for. Use a new one each time."""

    name: str


@dataclass(eq=False)
class Latch:
    """A point that programs wait for, and that is reached once."""

    reached: simpy.Event
    after: list[TraceEvent] = field(default_factory=list)
    """Under a schedule, the events that a waiting program comes after."""

    def arrive(self, event: TraceEvent | None) -> None:
        if event:
            self.after.append(event)


@dataclass(eq=False)
class RoleBarrier(Latch):
    """One `SyncRoles` that at least one role has reached."""

    arrivals: list[str] = field(default_factory=list)


@dataclass(eq=False)
class KernelState:
    """The roles of one running kernel, by name."""

    roles: list[str]
    ended: list[str] = field(default_factory=list)
    barriers: dict[str, RoleBarrier] = field(default_factory=dict)


class SmPool:
    """One rank's SMs. Kernels get them in the order in which they ask."""

    def __init__(self, env: simpy.Environment, num_sms: int) -> None:
        self._env, self.num_free = env, num_sms
        self._waiters = deque[tuple[int, simpy.Event]]()

    def take(self, num_sms: int) -> simpy.Event:
        """Returns an event that fires once the kernel has its SMs."""
        self._waiters.append((num_sms, granted := simpy.Event(self._env)))
        self.give_back(0)
        return granted

    def give_back(self, num_sms: int) -> None:
        self.num_free += num_sms
        while self._waiters and self._waiters[0][0] <= self.num_free:
            num_taken, granted = self._waiters.popleft()
            self.num_free -= num_taken
            granted.succeed()


@dataclass(eq=False)
class LockState:
    """One lock of one rank."""

    name: str
    holder: Origin | None = None
    """The step that took the lock, or None if it is free."""
    last_release: TraceEvent | None = None
    waiters: list[simpy.Event] = field(default_factory=list)

    def release(self, event: TraceEvent | None) -> None:
        self.holder, self.last_release, waiters, self.waiters = None, event, self.waiters, []
        for waiter in waiters:
            waiter.succeed()
