"""Advances flows through time, in steps during which every rate is constant.

Exact sharing solves for the rates again whenever a flow finishes, and an all-to-all has one flow per pair of ranks.
With a tolerance, a step instead lasts a fixed fraction of the time that the busiest link still needs, and each flow
asks for no more than it has left. The capacity that a flow frees by finishing inside the step goes to the others,
so none is lost, and with one link the state after a step is exact. With several links, a flow's bottleneck may
change inside a step. The solver misses that change, which is the source of its error.
"""

from dataclasses import dataclass

import numpy as np

from epsim._util.arrays import Floats, true_indices
from epsim.fabric.flow_paths import FlowPaths
from epsim.fabric.max_min_fairness import max_min_rates

_TINY = np.finfo(float).tiny
_ROUNDING_ERROR = 1e-9


@dataclass(frozen=True, slots=True)
class TimeResolution:
    """Sets how long the time steps are. With all fields zero, the sharing is exact."""

    step_fraction: float = 0.0
    """A step's length, as a fraction of the time that the busiest link still needs."""
    min_step_fraction: float = 0.0
    """A step's minimum length, as a fraction of the longest time that the busiest link has needed so far."""
    slack: float = 0.0
    """The fraction of a link's capacity that may go unused."""

    @classmethod
    def from_tolerance(cls, tolerance: float) -> "TimeResolution":
        """Returns a resolution that keeps the relative error of the last finish time within `tolerance`."""
        if tolerance < _ROUNDING_ERROR:
            return cls()
        # On random networks of a few flows, which are the hardest case, these give errors below 0.8 x tolerance.
        return cls(min(3 * tolerance, 0.5), min(2 * tolerance, 0.2), min(tolerance / 2, 0.1))

    def step_length(self, bound: float, max_bound: float) -> float:
        """Returns the next step's length, from the current `busiest_link_time` and its largest value so far."""
        return max(self.step_fraction * bound, self.min_step_fraction * max_bound)


@dataclass(frozen=True, slots=True)
class TimeStep:
    """The progress of all flows during one step. Times are in the time unit of the capacities."""

    duration: float
    sent: Floats
    """The amount that each flow sends."""
    finish: Floats
    """The time from the step's start at which each flow finishes, or infinity if it does not."""
    is_exact: bool
    """Whether flows finish only at the end of the step, so that the rates really are constant."""


def busiest_link_time(capacities: Floats, paths: FlowPaths, sizes: Floats) -> float:
    """Returns the time that the busiest link needs for its load, which is a lower bound on the last finish time."""
    return float((paths.load_per_link(sizes, len(capacities)) / capacities).max())


def solve_step(capacities: Floats, paths: FlowPaths, remaining: Floats, length: float, slack: float) -> TimeStep:
    """Returns a step that lasts `length`, or until the first flow finishes if that is later."""
    demands = remaining / length if length else np.full(len(remaining), np.inf)
    rates = max_min_rates(capacities, paths, demands, slack)
    finishing = true_indices(rates == demands)
    if not len(finishing):
        time_needed = remaining / rates
        duration = float(time_needed.min())
        finishes = time_needed <= duration * (1 + _ROUNDING_ERROR)
        sent = np.where(finishes, remaining, rates * duration)
        return TimeStep(duration, sent, np.where(finishes, duration, np.inf), is_exact=True)

    sent, finish = rates * length, np.full(len(remaining), np.inf)
    sent[finishing] = last_bytes = remaining.take(finishing)
    time_per_byte = paths.select(finishing).reduce_per_flow(np.maximum, _time_per_byte(capacities, paths, sent))
    finish[finishing] = np.minimum(time_per_byte * last_bytes, length)
    return TimeStep(float(finish.max()) if len(finishing) == len(sent) else length, sent, finish, is_exact=False)


def _time_per_byte(capacities: Floats, paths: FlowPaths, sent: Floats) -> Floats:
    """Returns each link's time per byte of a flow, such that its largest flow finishes when the link becomes idle."""
    largest = np.maximum(paths.largest_per_link(sent, len(capacities)), _TINY)
    return paths.load_per_link(sent, len(capacities)) / capacities / largest
