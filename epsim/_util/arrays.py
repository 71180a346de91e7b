"""Type aliases for numpy arrays, and the array operations that several layers share."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Bools = NDArray[np.bool_]

_ELEMENTS_PER_SLICE = 2**19
_MIN_SIZE_TO_NARROW = 2**14
_MAX_SIZE_FOR_ARGSORT = 400
_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


def cache_sized_slices(length: int, *, width: int = 1) -> Iterator[slice]:
    """Yields slices that together cover `length` rows of `width` elements each.

    A slice is small enough that its temporary arrays stay in the CPU cache and need no newly mapped pages.
    """
    step = max(_ELEMENTS_PER_SLICE // max(width, 1), 1)
    return (slice(start, start + step) for start in range(0, length, step))


def true_indices(mask: Bools | Ints) -> Ints:
    """Does what `np.flatnonzero` does for a flat array, in a fifth of the time if the array is short."""
    return mask.nonzero()[0]


def stable_argsort(keys: Ints) -> Ints:
    """Returns the permutation that sorts non-negative `keys` and keeps equal keys in their original order."""
    if len(keys) <= _MAX_SIZE_FOR_ARGSORT:
        return keys.argsort(kind="stable")
    # Sorting key and position as one integer uses numpy's SIMD sort, which is several times faster than argsort.
    position_bits, offsets = (len(keys) - 1).bit_length(), keys - keys.min()
    dtype = np.uint32 if int(offsets.max()).bit_length() + position_bits <= 32 else np.uint64
    packed = offsets.astype(dtype)
    packed <<= position_bits
    packed |= np.arange(len(keys), dtype=dtype)
    packed.sort()
    packed &= (1 << position_bits) - 1
    return packed.astype(np.int64)


def find_equal_runs(keys: Ints) -> tuple[Ints, Ints]:
    """Returns the start index and the length of each run of consecutive equal keys."""
    is_boundary = np.ones(len(keys) + 1, dtype=bool)
    is_boundary[1:-1] = keys[1:] != keys[:-1]
    boundaries = true_indices(is_boundary)
    return boundaries[:-1], boundaries[1:] - boundaries[:-1]


def find_distinct_columns(table: Ints) -> tuple[Ints, Ints]:
    """Returns the rising indices of the last column of each kind, and for each column the position of its kind.

    A hash table does this many times faster than `np.unique`, which sorts.
    """
    columns, slot_bits = np.arange(table.shape[1]), table.shape[1].bit_length() + 1
    # The seed differs in the recursion below, so that the same columns do not collide again.
    hashes = np.full(len(columns), len(columns) << 32, np.uint64)
    for row in table:
        hashes ^= row.view(np.uint64)
        hashes *= _HASH_FACTOR
    slots = (hashes >> np.uint64(64 - slot_bits)).view(np.int64)
    column_by_slot = np.empty(1 << slot_bits, np.int64)
    column_by_slot[slots] = columns
    last_equal = column_by_slot.take(slots)
    if len(collided := true_indices((table.take(last_equal, axis=1) != table).any(axis=0))):
        examples, kinds = find_distinct_columns(table.take(collided, axis=1))
        last_equal[collided] = collided.take(examples).take(kinds)
    examples = true_indices(last_equal == columns)
    columns[examples] = np.arange(len(examples))
    return examples, columns.take(last_equal)


def narrowed(values: Ints) -> Ints:
    """Returns a large array in as few bits as its values need, to save memory. Arithmetic must widen them first."""
    if values.size < _MIN_SIZE_TO_NARROW:
        return values
    return values.astype(np.min_scalar_type(min(int(values.min()), -1 - int(values.max()), -1)))


def concatenate_ranges(starts: Ints, lengths: Ints) -> Ints:
    """Returns the concatenation of `arange(start, start + length)` for each start and length."""
    offsets = (starts + lengths - lengths.cumsum()).repeat(lengths)
    return offsets + np.arange(len(offsets))


def sequence_numbers(keys: Ints) -> Ints:
    """Returns, for each element, the number of earlier elements with the same key.

    These are the values that one atomic counter per key would return.
    """
    order = stable_argsort(keys)
    starts, lengths = find_equal_runs(keys[order])
    numbers = np.empty_like(order)
    numbers[order] = np.arange(len(keys)) - np.repeat(starts, lengths)
    return numbers


class IndicesByKey:
    """Finds the elements that have some keys, in a time that does not grow with the number of other elements."""

    def __init__(self, keys: Ints, num_keys: int) -> None:
        self._order, self._counts = stable_argsort(keys), np.bincount(keys, minlength=num_keys)
        self._starts = self._counts.cumsum() - self._counts

    def find(self, keys: Ints) -> tuple[Ints, Ints]:
        """Returns the indices of the elements with each of the keys in turn, and how many each key has."""
        counts = self._counts.take(keys)
        return self._order.take(concatenate_ranges(self._starts.take(keys), counts)), counts
