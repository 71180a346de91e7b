"""Independent sources of error in a prediction. A source that two predictions share cancels in their ratio."""

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from epsim.studies.run_summary import Estimate


class Reach(NamedTuple):
    """How far one source can move a time or a cost, down and up, as natural logarithms."""

    down: float
    up: float


ErrorSources = Mapping[Hashable, Reach]
"""Two predictions share a source if they have it under the same key."""


def scale_sources(sources: ErrorSources, factor: float) -> ErrorSources:
    return {key: Reach(reach.down * factor, reach.up * factor) for key, reach in sources.items()}


def add_sources(one: ErrorSources, other: ErrorSources) -> ErrorSources:
    """Returns the sources of a sum, if each argument has been scaled by its part's share of that sum."""
    pairs = {key: (one.get(key, Reach(0, 0)), other.get(key, Reach(0, 0))) for key in {**one, **other}}
    return {key: Reach(first.down + second.down, first.up + second.up) for key, (first, second) in pairs.items()}


def with_range(value: float, sources: ErrorSources) -> Estimate:
    down, up = (math.hypot(*(reach[side] for reach in sources.values())) for side in (0, 1))
    return Estimate(value, value / math.exp(down), value * math.exp(up))


def ratio_with_range(ratio: float, numerator: ErrorSources, denominator: ErrorSources) -> Estimate:
    """Returns the ratio of two predictions with its range. A shared source moves both the same way."""
    sources = {}
    for key in {**numerator, **denominator}:
        top, bottom = numerator.get(key, Reach(0, 0)), denominator.get(key, Reach(0, 0))
        moves = bottom.down - top.down, top.up - bottom.up
        sources[key] = Reach(max(-min(moves), 0), max(*moves, 0))
    return with_range(ratio, sources)
