"""Searches for the largest batch whose step time meets the target, by the secant method and bisection."""

import math
from collections.abc import Sequence

from epsim.studies.plan.candidate import Candidate

_RELATIVE_TOLERANCE = 1 / 32


def choose_next_batch(tried: Sequence[Candidate]) -> int | None:
    """Returns the next batch to simulate, or None once the largest batch is known to about 3%.

    `tried` holds the candidates of one deployment that have been simulated so far.
    """
    low = max((each.tokens for each in tried if each.meets_target), default=0)
    high = min((each.tokens for each in tried if each.tokens > low), default=None)
    tolerance, max_batch = max(int(low * _RELATIVE_TOLERANCE), 1), tried[0].request.max_batch
    if low >= max_batch or (high and high - low <= tolerance):
        return None
    working = [each for each in tried if not each.failure]
    guess = _secant_guess(working)
    if low and guess and len(working) > 1 and low <= guess < low + tolerance:
        return None
    # Aim slightly low, because a batch that just meets the target ends the search and one that just misses does not.
    guess = guess and guess - int(guess * _RELATIVE_TOLERANCE / 4)
    if high is None:
        return min(max(guess or 2 * low, low + tolerance), max_batch)
    guess = (low + high) // 2 if guess is None or guess >= high else guess
    return min(max(guess, low + tolerance), high - 1, max_batch)


def _secant_guess(working: Sequence[Candidate]) -> int | None:
    """Returns the batch at which a line through the two candidates nearest the target reaches the target.

    With only one candidate, the line passes through the origin.
    """
    if not working:
        return None
    target_ms = working[0].request.target_ms or 0.0
    samples = [(each.tokens, each.step_ms.value) for each in working]
    samples.sort(key=lambda sample: abs(sample[1] - target_ms))
    (tokens, time_ms), (other_tokens, other_ms) = [*samples, (0, 0.0)][:2]
    ms_per_token = (time_ms - other_ms) / (tokens - other_tokens)
    return max(math.floor(tokens + (target_ms - time_ms) / ms_per_token), 1) if ms_per_token > 0 else None
