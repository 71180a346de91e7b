"""Scheduling helpers that SimPy lacks."""

from collections.abc import Callable

import simpy
from simpy.events import EventPriority

EPSILON_US = 1e-6
"""Times this close are the same instant."""

# After every actor (SimPy's NORMAL is 1), so that a device sees all that was asked of it in one instant.
NICS = EventPriority(2)
NETWORK = EventPriority(3)


class Later(simpy.Event):
    """Fires at `time_us`, after all other events of that instant with a lower `priority`."""

    def __init__(self, env: simpy.Environment, time_us: float, priority: EventPriority) -> None:
        super().__init__(env)
        self._ok, self._value = True, None
        env.schedule(self, priority, max(time_us - env.now, 0.0))


def call_at(
    env: simpy.Environment,
    time_us: float,
    action: Callable[[], object],
    priority: EventPriority = simpy.events.NORMAL,
) -> None:
    def act(_: simpy.Event) -> None:
        action()

    Later(env, time_us, priority).callbacks.append(act)
