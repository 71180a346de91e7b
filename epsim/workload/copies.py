"""The copies of tokens that a routing asks for: one for each selection, or one for each rank that a token selects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from epsim.arrays import Bools, Ints, stable_order


@dataclass(frozen=True, eq=False)
class Copies:
    """In order of source. A copy's index is its id."""

    num_ranks: int
    source: Ints
    target: Ints

    @cached_property
    def ids(self) -> Ints:
        return np.arange(len(self.source))

    @cached_property
    def pair(self) -> Ints:
        return self.source * self.num_ranks + self.target

    @cached_property
    def counts(self) -> Ints:
        """Sources x targets."""
        return np.bincount(self.pair, minlength=self.num_ranks**2).reshape(self.num_ranks, self.num_ranks)

    @cached_property
    def sent_by(self) -> list[Ints]:
        return np.split(self.ids, self.counts.sum(axis=1).cumsum()[:-1])

    @cached_property
    def held_by(self) -> list[Ints]:
        return np.split(stable_order(self.target), self.counts.sum(axis=0).cumsum()[:-1])


def firsts(choices: Ints) -> Bools:
    """For ranks x tokens x top-k, whether a choice is the token's first of that value."""
    columns = np.ascontiguousarray(choices.reshape(-1, choices.shape[-1]).T, dtype=np.int16)
    first = np.ones(columns.shape, bool)
    for k in range(1, len(columns)):
        first[k] = (columns[:k] != columns[k]).all(axis=0)
    return np.ascontiguousarray(first.T).reshape(choices.shape)


def copies_of(targets: Ints, chosen: Bools | None = None) -> Copies:
    """A copy for each of `targets` (ranks x tokens x top-k), or for the `chosen` ones."""
    num_ranks = len(targets)
    if chosen is None:
        return Copies(num_ranks, np.arange(num_ranks).repeat(targets[0].size), targets.ravel())
    per_rank = np.count_nonzero(chosen.reshape(num_ranks, -1), axis=1)
    return Copies(num_ranks, np.arange(num_ranks).repeat(per_rank), targets.ravel().compress(chosen.ravel()))
