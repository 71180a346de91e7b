"""Advancing flows through time, one step of constant rates after another.

Exact sharing solves again whenever a flow ends, and an all-to-all has ranks squared of those. With a
tolerance, a step is instead a fixed fraction of the time that the busiest link still needs, and each flow
asks for no more than it has left. What the flows that end inside the step do not use goes to the others,
so no capacity is lost: on one link the state after a step is exact. On several, a flow misses the moments inside
a step at which its bottleneck changes, and that is the error.
"""

from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Floats
from epsim.fabric.max_min_fairness import Paths, fair_shares

_ROUNDING = 1e-9


@dataclass(frozen=True, slots=True)
class Resolution:
    """How finely time is stepped. All zeros is exact."""

    step: float = 0.0
    """A step's length, over the time that the busiest link still needs."""
    shortest_step: float = 0.0
    """Its floor, over the most that the busiest link has needed."""
    slack: float = 0.0
    """The share of a link that may go unused."""

    @classmethod
    def within(cls, tolerance: float) -> "Resolution":
        if tolerance < _ROUNDING:
            return cls()
        # On random networks of a few flows, the hardest case, the last finish is then off by under 0.8 tolerances.
        return cls(min(3 * tolerance, 0.5), min(2 * tolerance, 0.2), min(tolerance / 2, 0.1))

    def step_length(self, bound: float, longest_bound: float) -> float:
        return max(self.step * bound, self.shortest_step * longest_bound)


@dataclass(frozen=True, slots=True)
class Step:
    """What the flows do in the next `duration`, in the time unit of the capacities."""

    duration: float
    sent: Floats
    finish: Floats
    """How far into the step each flow ends; infinite for those that go on."""
    exact: bool
    """Rates are constant, and flows end only when the step does."""


def busiest_link_time(capacities: Floats, paths: Paths, sizes: Floats) -> float:
    """A lower bound on the last finish time."""
    return float((paths.load(sizes, len(capacities)) / capacities).max())


def next_step(capacities: Floats, paths: Paths, remaining: Floats, length: float, slack: float) -> Step:
    """A step of `length`, or up to the first finish if that comes later."""
    demands = remaining / length if length else np.full_like(remaining, np.inf)
    rates = fair_shares(capacities, paths, demands, slack)
    ends = rates == demands
    if not ends.any():
        needed = remaining / rates
        duration = float(needed.min())
        ends = needed <= duration * (1 + _ROUNDING)
        return Step(duration, np.where(ends, remaining, rates * duration), np.where(ends, duration, np.inf), True)

    sent = np.where(ends, remaining, rates * length)
    finish = np.full_like(remaining, np.inf)
    pace = _paces(capacities, paths, sent)[paths.select(ends).links].max(axis=0)
    finish[ends] = np.minimum(pace * sent[ends], length)
    return Step(float(finish.max()) if ends.all() else length, sent, finish, False)


def _paces(capacities: Floats, paths: Paths, sent: Floats) -> Floats:
    """Time a byte on each link, such that the link's largest flow ends when the link falls idle."""
    largest = np.full_like(capacities, np.finfo(float).tiny)
    for hop in paths.links:
        np.maximum.at(largest, hop, sent)
    return paths.load(sent, len(capacities)) / capacities / largest
