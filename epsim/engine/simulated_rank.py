"""What the roles of one rank share, and what the checkers read about that rank after a run."""

from dataclasses import dataclass, field

from epsim.engine.devices.local_sync import Event, Latch, LockState, SmPool
from epsim.engine.devices.trace import Thread, TraceEvent
from epsim.engine.waits import BlockedWait


@dataclass(slots=True)
class CallTiming:
    """The times of one call on one rank."""

    call_name: str
    start_us: float
    first_kernel_start_us: float | None = None
    kernel_us: float = 0.0
    """The total duration of the call's main kernels."""
    end_us: float | None = None


@dataclass
class SimulatedRank:
    rank: int
    sms: SmPool
    timings: list[CallTiming] = field(default_factory=list)
    """One entry for each call that the rank has started."""
    calls_started: dict[str, int] = field(default_factory=dict)
    """The number of those entries, by the call's name."""
    blocked: list[BlockedWait] = field(default_factory=list)
    """The waits that have not ended."""
    overdue: list[BlockedWait] = field(default_factory=list)
    """The waits that ended, but only after their deadline."""
    masked: set[int] = field(default_factory=set)
    """The ranks that this one has stopped waiting for."""
    died_in: str | None = None
    """The call in which a fault killed the rank."""
    num_active_roles: int = 1
    """The number of its programs that have started and not ended, apart from those that wait for their kernel."""
    fences: dict[Thread, TraceEvent] = field(default_factory=dict)
    """Under a schedule, each role's last fence."""
    locks: dict[str, LockState] = field(default_factory=dict)
    events: dict[Event, Latch] = field(default_factory=dict)
    streams: dict[str, Latch] = field(default_factory=dict)
    """By name, the end of the last program that was started on each stream."""
