"""Finds the first read of a buffer after each of many landings, by binary search in the reads of their ranks."""

from functools import cached_property

import numpy as np

from epsim._util.arrays import Floats, Ints
from epsim.engine.devices.token_ledger import NO_CALL, BufferRead
from epsim.engine.simpy_events import EPSILON_US

NO_SLOT = -1
"""Takes the place of a slot for a token that any read of its buffer takes."""


class FirstReads:
    """The reads of one buffer, numbered in the order of their times. One more number stands for no read."""

    def __init__(self, reads: list[BufferRead], num_ranks: int) -> None:
        self._reads, self._num_ranks = reads, num_ranks
        self._ranks = np.array([read.rank for read in reads], np.int64)
        self.times_us = np.array([*(read.time_us for read in reads), np.inf])
        self.token_tags = np.array([*(read.token_tag for read in reads), NO_CALL])

    def of_buffer(self, ranks: Ints, landed_us: Floats) -> Ints:
        """Returns, for each landing, the number of the first read on its rank that is no earlier."""
        return self._all_by_rank.first_from(ranks, landed_us)

    def of_slots(self, ranks: Ints, slots: Ints, landed_us: Floats) -> Ints:
        """Does the same with only the reads that cover each landing's slot."""
        first = np.full(len(ranks), len(self._reads))
        if self._whole_by_rank:
            first = self._whole_by_rank.first_from(ranks, landed_us)
        if self._partial_by_place:
            (known, by_place), places = self._partial_by_place, slots * self._num_ranks + ranks
            groups = known.searchsorted(places)
            groups[known.take(groups, mode="clip") != places] = len(known)
            first = np.minimum(first, by_place.first_from(groups, landed_us))
        if (is_unplaced := slots == NO_SLOT).any():
            first[is_unplaced] = self.of_buffer(ranks[is_unplaced], landed_us[is_unplaced])
        return first

    @cached_property
    def _all_by_rank(self) -> "_ReadsByGroup":
        return _ReadsByGroup(self._ranks, self._num_ranks, np.arange(len(self._reads)), self.times_us)

    @cached_property
    def _whole_by_rank(self) -> "_ReadsByGroup | None":
        numbers = np.array([number for number, read in enumerate(self._reads) if read.slots is None])
        return _ReadsByGroup(self._ranks[numbers], self._num_ranks, numbers, self.times_us) if len(numbers) else None

    @cached_property
    def _partial_by_place(self) -> "tuple[Ints, _ReadsByGroup] | None":
        """The sorted places that were read, each a slot on a rank, and their reads. A last group has no reads."""
        slots = {n: read.slots for n, read in enumerate(self._reads) if read.slots is not None and len(read.slots)}
        if not slots:
            return None
        numbers = np.repeat([*slots], [*map(len, slots.values())])
        places = np.concatenate([*slots.values()]) * self._num_ranks + self._ranks[numbers]
        known = np.sort(places)  # A place that is in here twice is always found at its first index.
        return known, _ReadsByGroup(known.searchsorted(places), len(known) + 1, numbers, self.times_us)


class _ReadsByGroup:
    """Lists of reads in one array. Each list ends with the number that stands for no read, whose time is infinite."""

    def __init__(self, groups: Ints, num_groups: int, numbers: Ints, times_us: Floats) -> None:
        order = np.concatenate([groups, np.arange(num_groups)]).argsort(kind="stable")
        self._numbers = np.concatenate([numbers, np.full(num_groups, len(times_us) - 1)])[order]
        self._latest_landing_us = times_us[self._numbers] + EPSILON_US
        lengths = np.bincount(groups, minlength=num_groups)
        self._ends = (lengths + 1).cumsum() - 1
        self._starts, self._num_steps = self._ends - lengths, int(lengths.max()).bit_length()

    def first_from(self, groups: Ints, landed_us: Floats) -> Ints:
        """Returns the number of the first read of each group that is no earlier than `landed_us`."""
        positions = self._starts[groups]
        for step in (1 << bit for bit in range(self._num_steps - 1, 0, -1)):
            last_skipped = np.minimum(positions + (step - 1), self._ends[groups])
            positions[self._latest_landing_us[last_skipped] < landed_us] += step
        positions += self._latest_landing_us[positions] < landed_us
        return self._numbers[positions]
