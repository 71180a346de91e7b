"""Array types, and the few array idioms that several parts share."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

_BLOCK = 2**19


def blocks(length: int, *, width: int = 1) -> Iterator[slice]:
    """Cuts rows of `width` elements into blocks whose temporaries stay in the cache, and need no fresh pages."""
    step = max(_BLOCK // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))


def stable_order(keys: Ints) -> Ints:
    """The permutation that sorts non-negative `keys` and keeps equal ones in order."""
    # Sorting key and position as one integer uses numpy's SIMD sort, several times faster than argsort.
    bits = len(keys).bit_length()
    return np.sort((keys << bits) | np.arange(len(keys))) & ((1 << bits) - 1)


def runs(sorted_keys: Ints) -> tuple[Ints, Ints]:
    """Where each run of equal keys starts, and its length."""
    edge = np.ones(len(sorted_keys) + 1, dtype=bool)
    edge[1:-1] = sorted_keys[1:] != sorted_keys[:-1]
    edges = np.flatnonzero(edge)
    return edges[:-1], edges[1:] - edges[:-1]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)


def sequence_numbers(keys: Ints) -> Ints:
    """For each element, how many earlier ones have the same key: what an atomic counter per key hands out."""
    order = stable_order(keys)
    starts, lengths = runs(keys[order])
    numbers = np.empty_like(order)
    numbers[order] = np.arange(len(keys)) - np.repeat(starts, lengths)
    return numbers
