"""SimPy events and callbacks at an absolute time and with a priority, which SimPy itself does not offer."""

from collections.abc import Callable

import simpy
from simpy.events import EventPriority

EPSILON_US = 1e-6
"""Two times that differ by no more than this are the same instant."""

# Devices run after every program (SimPy's NORMAL is 1), so that they see all the requests of one instant together.
NIC_PRIORITY = EventPriority(2)
NETWORK_PRIORITY = EventPriority(3)


class Environment(simpy.Environment):
    """SimPy's environment, whose clock can also move on without an event."""

    def __init__(self) -> None:
        super().__init__(0.0)

    def tick_if_idle(self) -> bool:
        """If no event is left, does what a timeout of 1 would do and returns True."""
        if self._queue:
            return False
        self._now += 1
        return True


class TimedEvent(simpy.Event):
    """An event that fires at `time_us`, after all other events of that instant with a smaller `priority` number."""

    def __init__(self, env: simpy.Environment, time_us: float, priority: EventPriority) -> None:
        # These lines replace the base class's constructor, as in SimPy's own `Timeout`, because a run makes so many.
        self.env, self.callbacks, self._ok, self._value = env, [], True, None
        delay_us = time_us - env.now
        env.schedule(self, priority, delay_us if delay_us > 0 else 0.0)


def call_at(
    env: simpy.Environment,
    time_us: float,
    action: Callable[[], object],
    priority: EventPriority = simpy.events.NORMAL,
) -> None:
    """Calls `action` at `time_us`, or in the current instant if that time has passed."""

    def callback(_: simpy.Event) -> None:
        action()

    TimedEvent(env, time_us, priority).callbacks.append(callback)
