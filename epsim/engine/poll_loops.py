"""Recognises a role that polls in vain, so that it waits for a change instead of spinning.

Without this, a loop around `Load` or `Try` would starve the other actors under a schedule, and have no end if what it
polls never changes. A loop may also give up after some tries, so it is still run whenever nothing else can.
"""

import gc
from collections.abc import Generator, Hashable, Iterator, Sized
from itertools import count
from operator import length_hint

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

_SCALARS = (int, float, str, np.generic)
_MAX_ARRAY_SIZE = 256


class PollLoop(Condition):
    """What one role has polled since it last made progress. As a condition, it is met once the role may poll again."""

    next_probe: Probe

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self.results: dict[Hashable, tuple[Probe, Hashable]] = {}
        """By key, each probe with what it last saw."""
        self._sites: set[Hashable] = set()
        self._states: set[Hashable] = set()
        self.num_repeats = self._num_identical_repeats = 0
        self.is_identical = False
        """Whether the role is in exactly the state of an earlier poll, so that polling again would change nothing."""
        self.is_last_resort = False
        """Whether the role has been run, since its last progress, because nothing else could."""
        self._allowed_repeats = 0
        """The value of `num_repeats` up to which the role may poll although nothing has changed."""

    @property
    def may_run_on(self) -> bool:
        return self.num_repeats <= self._allowed_repeats

    def forget(self) -> None:
        """Says that the role has made progress."""
        self.results, self._sites, self._states, self.is_last_resort = {}, set(), set(), False
        self.num_repeats = self._num_identical_repeats = self._allowed_repeats = 0

    def forget_states(self) -> None:
        """Says that the role has done something that others may depend on, so it should not wait at once."""
        self._states.clear()

    def begin_poll(self, probe: Probe, program: Program, max_repeats: int) -> bool:
        """Counts the role's next poll, and returns whether it has polled in vain so often that it should wait."""
        site, variables = _program_state(program)
        self.next_probe, self.is_identical = probe, (probe.key, site, variables) in self._states
        self._states.add((probe.key, site, variables))
        if site not in self._sites:  # The role has left any loop that it was in.
            self._sites.add(site)
            self.num_repeats = self._allowed_repeats = 0
            self.is_last_resort = False
            return False
        if probe.key not in self.results or self.results[probe.key][1] != probe.look():
            return False
        self.num_repeats += 1
        self._num_identical_repeats += self.is_identical
        return self.is_identical or self.num_repeats > max_repeats

    def end_poll(self, probe: Probe, result: Hashable, *, has_waited: bool) -> None:
        earlier = self.results.get(probe.key)
        if (earlier and earlier[1] != result) or (has_waited and self._has_changed()):
            sites = self._sites
            self.forget()
            self._sites = sites
        self.results[probe.key] = probe, result

    def allow_polls(self, num_polls: int) -> bool:
        """Lets the role poll although nothing has changed. Returns False if it has had all its tries."""
        if self.num_repeats >= MAX_REPEATS or self._num_identical_repeats >= MAX_IDENTICAL_REPEATS:
            return False
        self._allowed_repeats = self.num_repeats + num_polls - 1
        return True

    def is_met(self) -> bool:
        return self.may_run_on or self._has_changed()

    def may_be_met(self) -> simpy.Event:
        if self.is_met():
            return self._env.timeout(0)
        return self._env.any_of([probe.may_have_changed() for probe, _ in self.results.values()])

    def footprint(self) -> Footprint:
        return self.next_probe.look_footprint()

    def _has_changed(self) -> bool:
        return any(probe.look() != result for probe, result in self.results.values())


def _program_state(program: object, depth: int = 3) -> tuple[Hashable, Hashable]:
    """Returns where a generator is, with those that it delegates to, and a summary of their variables."""
    site, variables = [], []
    while frame := getattr(program, "gi_frame", None):
        site.append((frame.f_code, frame.f_lasti))
        # The iterators of `for` loops are no variables, but the generator refers to them.
        iterators = (each for each in gc.get_referents(program) if isinstance(each, Iterator))
        variables += [_summarise(value, depth - 1) for value in (*frame.f_locals.values(), *iterators)]
        program = getattr(program, "gi_yieldfrom", None)
    return tuple(site), tuple(variables)


def _summarise(value: object, depth: int) -> Hashable:
    """Returns something that changes if a loop counts its tries in this value."""
    if isinstance(value, _SCALARS):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes() if value.size <= _MAX_ARRAY_SIZE else None
    if isinstance(value, Generator):
        return _program_state(value, depth) if depth else None
    if isinstance(value, Iterator):
        return repr(value) if isinstance(value, count) else length_hint(value)
    is_ours = type(value).__module__.startswith(("epsim.", "simpy."))
    parts = value if isinstance(value, Sized) or is_ours else getattr(value, "__dict__", None)
    parts = list(parts.values()) if isinstance(parts, dict) else parts
    if depth and isinstance(parts, list | tuple) and len(parts) <= _MAX_ARRAY_SIZE:
        return tuple(_summarise(part, depth - 1) for part in parts)
    return len(parts) if isinstance(parts, Sized) else None
