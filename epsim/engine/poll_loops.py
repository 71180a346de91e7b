"""Recognises a role that polls in vain, so that it waits for a change instead of spinning.

Without this, a loop around `Load` or `Try` would starve the other actors under a schedule, and have no end if what it
polls never changes. A loop may also give up after some tries, so it is still run whenever nothing else can.
"""

from collections.abc import Hashable

import numpy as np
import simpy

from epsim.engine.scheduling.scheduler import Footprint
from epsim.engine.verbs import Program
from epsim.engine.waits import Condition, Probe

SCHEDULED_REPEATS, TIMED_REPEATS = 3, 10_000
"""The number of times that a loop whose variables change may poll in vain before it has to wait."""
UNINTERRUPTED_POLLS = 1_000
"""Under a schedule, such a loop may first poll this many more times while nothing else runs, so that it can give up."""
MAX_REPEATS, MAX_IDENTICAL_REPEATS = 20_000, 1_000
"""The number of polls in vain that make a livelock, if the loop's variables change and if they do not."""


class PollLoop(Condition):
    """What one role has polled since it last made progress. As a condition, it is met once the role may poll again."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self.results: dict[Hashable, tuple[Probe, Hashable]] = {}
        self._states: set[Hashable] = set()
        self.num_repeats = self._num_identical_repeats = 0
        self.uninterrupted_until = 0
        """The value of `num_repeats` up to which the role polls without letting anything else run."""
        self.is_last_resort = self._may_poll = False
        """Whether the role has been run, since its last progress, because nothing else could."""

    @property
    def may_count_its_tries(self) -> bool:
        """Whether the loop has just used up its scheduled repeats, with variables that changed every time."""
        return self.num_repeats == SCHEDULED_REPEATS + 1 and not self._num_identical_repeats

    def forget(self) -> None:
        """Says that the role has made progress."""
        if self.results:
            self.results, self._states, self.is_last_resort = {}, set(), False
            self.num_repeats = self._num_identical_repeats = self.uninterrupted_until = 0

    def forget_states(self) -> None:
        """Says that the role has done something that others may depend on, so it should not wait at once."""
        self._states.clear()

    def must_wait(self, probe: Probe, program: Program, max_repeats: int) -> bool:
        """Returns whether the role is about to poll in vain, and has done so often enough to wait instead."""
        self.next_probe, state = probe, (probe.key, _program_state(program))
        is_identical = state in self._states
        self._states.add(state)
        if probe.key not in self.results or self.results[probe.key][1] != probe.look():
            return False
        self.num_repeats += 1
        self._num_identical_repeats += is_identical
        return is_identical or self.num_repeats > max_repeats

    def record(self, probe: Probe, result: Hashable, *, has_waited: bool) -> None:
        earlier = self.results.get(probe.key)
        if (earlier and earlier[1] != result) or (has_waited and self._has_changed()):
            self.forget()
        self.results[probe.key], self._may_poll = (probe, result), False

    def allow_one_poll(self) -> bool:
        """Lets the role poll again although nothing has changed. Returns False if it has had all its tries."""
        if self.num_repeats >= MAX_REPEATS or self._num_identical_repeats >= MAX_IDENTICAL_REPEATS:
            return False
        self.is_last_resort = self._may_poll = True
        return True

    def is_met(self) -> bool:
        return self._may_poll or self._has_changed()

    def may_be_met(self) -> simpy.Event:
        if self.is_met():
            return self._env.timeout(0)
        return self._env.any_of([probe.may_have_changed() for probe, _ in self.results.values()])

    def footprint(self) -> Footprint:
        return self.next_probe.look_footprint()

    def _has_changed(self) -> bool:
        return any(probe.look() != result for probe, result in self.results.values())


def _program_state(program: object) -> Hashable:
    """Returns the position and the scalar variables of a generator, and of those that it delegates to."""
    frames = []
    while frame := getattr(program, "gi_frame", None):
        scalars = (value for value in frame.f_locals.values() if isinstance(value, int | float | str | np.generic))
        frames.append((frame.f_lasti, *scalars))
        program = getattr(program, "gi_yieldfrom", None)
    return tuple(frames)
