"""Chooses the batches to simulate in the search for a deployment's largest batch that fits and meets the target.

A guess comes from the compute model and from the simulations so far. Every answer is itself simulated.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from epsim._util.errors import InputError
from epsim.libraries.vendor import broken_rule
from epsim.studies.plan.candidate import Candidate
from epsim.studies.plan.gpu_memory import count_memory
from epsim.studies.step.own_times import ComputeProfile

_RELATIVE_TOLERANCE = 1 / 32
_MAX_GUESSES = 6
"""After this many simulations the search bisects, so that it also ends soon where the guesses are poor."""
_MAX_COST_SENSITIVITY = 3.0


def choose_next_batch(tried: Sequence[Candidate]) -> int | None:
    """Returns the next batch to simulate, or None once the largest batch is known to about 3%.

    `tried` holds the candidates of one deployment that have been simulated so far.
    """
    request = tried[0].request
    low = max((each.tokens for each in tried if each.meets_target), default=0)
    high = min((each.tokens for each in tried if each.tokens > low), default=request.max_batch + 1)
    # A batch just below one that missed the target would most likely miss it too.
    has_missed = any(each.tokens == high and not each.failure for each in tried)
    end = high - int(high * _RELATIVE_TOLERANCE / 2) if has_missed else high
    batches = range(max(low + max(int(low * _RELATIVE_TOLERANCE), 1), request.min_batch), end)
    runs = any(not each.step.whole.fatal_finding for each in tried)
    # A run that breaks no rule and still fails, as a hang does, would fail at a smaller batch too.
    if not batches or not (runs or broken_rule(tried[-1].job)):
        return None
    if request.target_ms and runs:
        # Aim slightly low, because a batch that just meets the target ends the search and one that misses does not.
        target_ms, aim = request.target_ms, 1 - _RELATIVE_TOLERANCE / 2
        largest = last_that(lambda batch: guess_latency_ms(tried, batch) <= target_ms, batches)
        if largest is None and low:
            return None
        if len(tried) > _MAX_GUESSES and high <= request.max_batch:
            largest = batches[len(batches) // 2]
        elif largest and largest < request.max_batch:
            largest = math.ceil(largest * aim)
        batches = range(batches.start, max(largest or 0, batches.start) + 1)
    return last_that(lambda batch: is_allowed(tried[0], batch), batches)


def last_that(holds: Callable[[int], bool], batches: range) -> int | None:
    """Returns the largest batch that passes a test, if every smaller one passes too."""
    if holds(batches[-1]):
        return batches[-1]
    if len(batches) == 1 or not holds(batches[0]):
        return None
    return batches[bisect_left(batches, True, lo=1, key=lambda batch: not holds(batch)) - 1]


def is_allowed(candidate: Candidate, batch: int) -> bool:
    """Returns whether the batch fits in memory and passes the library's rules, without simulating it."""
    setup = candidate.step.whole.setup.with_batch(batch)
    try:
        return count_memory(candidate.request, setup).free_bytes >= 0 and not broken_rule(setup.job)
    except InputError:  # The batch is past the limits of a simulation.
        return False


def guess_latency_ms(tried: Sequence[Candidate], batch: int) -> float:
    """Returns the latency without overlap, corrected by what overlap gained at the nearest simulated batch.

    Communication is taken to be linear between and beyond the simulated batches and micro-batches.
    """
    running = [each for each in tried if not each.step.whole.fatal_finding]
    nearest = min(running, key=lambda each: abs(math.log(each.tokens / batch)))
    simulated = (part for each in running for part in (each.step.whole, each.step.second) if part and part.run.calls)
    communication = ComputeProfile({each.setup.shape.batch: each.communication_us for each in simulated})

    def plain_ms(size: int) -> float:
        return nearest.step.whole.guess_step_ms(size, communication.interpolate_us(size))

    return nearest.latency_ms_of(nearest.step.fastest.step_ms * plain_ms(batch) / plain_ms(nearest.tokens), batch)


def best_batch(tried: Sequence[Candidate]) -> Candidate | None:
    """Returns the largest batch that meets the target, with how its cost would follow a slower step."""
    if not (best := max((each for each in tried if each.meets_target), key=lambda each: each.tokens, default=None)):
        return None
    target_ms, smaller = best.request.target_ms, best.tokens * 3 // 4
    latency_ms = guess_latency_ms(tried, best.tokens)
    is_at_target = target_ms and latency_ms >= target_ms * (1 - 3 * _RELATIVE_TOLERANCE)
    if not (is_at_target and smaller and best.shape.phase == "decode"):
        return best
    # At the target the throughput is proportional to the batch, which must shrink by more than the step slows down.
    slope = math.log(latency_ms / guess_latency_ms(tried, smaller)) / math.log(best.tokens / smaller)
    return replace(best, cost_sensitivity=max(1 / max(slope, 1 / _MAX_COST_SENSITIVITY), 1))
