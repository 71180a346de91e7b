"""A role is one running program: a rank's call, a role of a kernel, or a program on another stream.

This class is how it waits and takes its turn, in a timed run and under a schedule. `steps/` carries out its verbs.
"""

from collections.abc import Callable, Generator, Iterable, Sequence
from functools import cached_property
from typing import Any

import simpy

from epsim.engine.calls import CallInstance
from epsim.engine.devices.local_sync import KernelState
from epsim.engine.devices.trace import Origin, Thread, TraceEvent
from epsim.engine.poll_loops import PollLoop
from epsim.engine.scheduling.scheduler import Footprint, Step
from epsim.engine.verbs import Deadline, Program
from epsim.engine.waits import BlockedWait, Condition, WaitTarget
from epsim.engine.world import TimelineSpan, World

Events = Generator[simpy.Event, object, Any]


class Role:
    origin: Origin
    """The step that it is taking."""

    def __init__(
        self,
        world: World,
        rank: int,
        name: str,
        instance: CallInstance,
        program: Program,
        thread: Thread | None,
        kernel: KernelState | None = None,
    ) -> None:
        self.world, self.env, self.scheduler = world, world.env, world.scheduler
        self.rank, self.rank_state, self.name, self.instance = rank, world.ranks[rank], name, instance
        self.program, self.kernel = iter(program), kernel
        self.thread = thread
        """It is None in a timed run."""
        self.has_polled = False

    @cached_property
    def polls(self) -> PollLoop:
        self.has_polled = True
        return PollLoop(self.env)

    def note_progress(self) -> None:
        if self.has_polled:
            self.polls.forget()

    def add_event(self, after: Sequence[TraceEvent] = ()) -> TraceEvent | None:
        """Under a schedule, adds the current step to the trace, as coming after these events."""
        return self.world.trace.add_event(self.thread, self.origin, after) if self.thread else None

    # In a timed run, these two return a tuple, which costs far less than a generator.

    def sleep(self, time_us: float) -> Iterable[simpy.Event]:
        return () if self.scheduler else (simpy.Timeout(self.env, time_us),)

    def take_turn(
        self, footprint: Callable[[], Footprint] = Footprint, is_enabled: Callable[[], bool] | None = None
    ) -> Iterable[simpy.Event]:
        """Under a schedule, waits until the scheduler runs the role's next step."""
        return self._wait_for_turn(footprint, is_enabled) if self.scheduler else ()

    def _wait_for_turn(self, footprint: Callable[[], Footprint], is_enabled: Callable[[], bool] | None) -> Events:
        def with_own_life() -> Footprint:
            reads, writes = footprint()
            return Footprint([*reads, (self.rank, "alive")], writes)

        assert self.scheduler
        assert self.thread
        turn, is_last_resort = simpy.Event(self.env), self.has_polled and self.polls.is_last_resort
        self.scheduler.submit(Step(self.thread, self.rank, turn.succeed, with_own_life, is_enabled, is_last_resort))
        yield turn
        if self.rank_state.died_in is not None:
            yield self.env.event()  # This event never fires, so every program of a dead rank stops.

    def wait_until(self, condition: Condition, deadline: Deadline | None = None) -> Events:
        """Returns in a step in which the condition is met."""
        wait = self.begin_wait(condition, deadline)
        if self.scheduler:
            yield from self.take_turn(condition.footprint, condition.is_met)
        else:
            # Another role may use up what both waited for, so the condition is tested again.
            while not (wait.retest and condition.is_met()):
                wait.retest = condition.may_be_met()
                yield wait.retest
        self.end_wait(wait)

    def wait_for(self, event: simpy.Event, on: WaitTarget, deadline: Deadline | None = None) -> Events:
        """Waits for something that stays true once it has happened."""
        wait = self.begin_wait(on, deadline)
        yield event
        self.end_wait(wait)

    def begin_wait(self, on: WaitTarget, deadline: Deadline | None = None) -> BlockedWait:
        self.rank_state.blocked.append(wait := BlockedWait(self.origin, self.instance, on, deadline, self.env.now))
        return wait

    def end_wait(self, wait: BlockedWait) -> None:
        self.rank_state.blocked.remove(wait)
        if (now_us := self.env.now) > wait.since_us:
            span = TimelineSpan(self.rank, self.instance.name, wait.origin.step, wait.since_us, now_us, waiting=True)
            self.world.timeline.append(span)
        if wait.deadline and not self.scheduler and now_us - wait.since_us > wait.deadline.seconds * 1e6:
            self.rank_state.overdue.append(wait)
