"""The largest batch within a latency target, and the largest buffers that a library and a GPU allow."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from epsim import libraries
from epsim.formats.scenario import MAX_TOKENS
from epsim.libraries.rule import check_all
from epsim.studies.plan.candidate import DOES_NOT_FIT, Candidate, room_bytes

PRECISION = 1 / 32


def next_batch(tried: Sequence[Candidate]) -> int | None:
    """For one deployment: the batch to try next, or None once the largest is known to about `PRECISION`."""
    low = max((each.tokens for each in tried if each.meets_target), default=0)
    high = min((each.tokens for each in tried if each.tokens > low), default=None)
    step, most = max(int(low * PRECISION), 1), tried[0].request.max_batch
    if low >= most or (high and high - low <= step):
        return None
    timed = [each for each in tried if not each.obstacle]
    guess = _secant(timed)
    if low and guess and len(timed) > 1 and low <= guess < low + step:
        return None
    # Aim a little short: a batch that just meets the target ends the search, and one that just misses does not.
    guess = guess and guess - int(guess * PRECISION / 4)
    if high is None:
        return min(max(guess or 2 * low, low + step), most)
    guess = (low + high) // 2 if guess is None or guess >= high else guess
    return min(max(guess, low + step), high - 1, most)


def _secant(timed: Sequence[Candidate]) -> int | None:
    """Where a line through the two batches nearest the target reaches it. With one, the line starts at zero."""
    if not timed:
        return None
    target_ms = timed[0].request.target_ms or 0.0
    nearest = sorted(((each.tokens, each.step_ms.value) for each in timed), key=lambda at: abs(at[1] - target_ms))
    (tokens, time_ms), (other_tokens, other_ms) = [*nearest, (0, 0.0)][:2]
    slope_ms = (time_ms - other_ms) / (tokens - other_tokens)
    return max(math.floor(tokens + (target_ms - time_ms) / slope_ms), 1) if slope_ms > 0 else None


class Ceiling(NamedTuple):
    max_tokens: int
    buffer_bytes: int
    beyond: str
    """The id of what stops a larger one."""


def buffer_ceiling(candidate: Candidate) -> Ceiling:
    """For a candidate that works. It takes only the rules and the sizes, and no simulation."""
    request, library = candidate.request, libraries.find(candidate.deployment.library)

    def probe(max_tokens: int) -> Ceiling:
        job = candidate.deployment.job(request, candidate.tokens, max_tokens=max_tokens)
        size_bytes = library.buffer_bytes(job)
        broken = [finding.id for finding in check_all(library.rules, job) if finding.severity == "fatal"]
        too_large = [DOES_NOT_FIT] * (size_bytes > room_bytes(request, job))
        return Ceiling(max_tokens, size_bytes, next(iter(broken + too_large), ""))

    # Libraries want a multiple of some small power of two, which a search one by one would trip over.
    sizes = [candidate.tokens, *range(candidate.tokens // 16 * 16 + 16, MAX_TOKENS + 1, 16)]
    illegal = bisect_left(sizes, True, lo=1, key=lambda size: bool(probe(size).beyond))
    return probe(sizes[illegal - 1])._replace(beyond=probe(sizes[illegal]).beyond if illegal < len(sizes) else "")
