"""The copies of tokens that a routing asks for: one for each selection, or one for each rank that a token selects."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Bools, Ints, blocks, stable_order


@dataclass(frozen=True, eq=False)
class Copies:
    """In order of source. A copy's index is its id."""

    num_sent: Ints
    """By rank."""
    target: Ints

    @property
    def num_ranks(self) -> int:
        return len(self.num_sent)

    @cached_property
    def source(self) -> Ints:
        return np.arange(self.num_ranks).repeat(self.num_sent)

    @cached_property
    def ids(self) -> Ints:
        return np.arange(len(self.target))

    @cached_property
    def counts(self) -> Ints:
        """Sources x targets."""
        return np.array([np.bincount(targets, minlength=self.num_ranks) for targets in self._by_source(self.target)])

    @cached_property
    def sent_by(self) -> list[Ints]:
        return self._by_source(self.ids)

    @cached_property
    def held_by(self) -> list[Ints]:
        return np.split(stable_order(self.target), self.counts.sum(axis=0).cumsum()[:-1])

    def look_up(self, by_pair: Ints) -> Ints:
        """Each copy's entry in a table of sources x targets."""
        entries = np.empty_like(self.target)
        for row, targets, out in zip(by_pair, self._by_source(self.target), self._by_source(entries), strict=True):
            out[:] = row[targets]
        return entries

    def _by_source(self, of_each_copy: Ints) -> list[Ints]:
        return np.split(of_each_copy, self.num_sent.cumsum()[:-1])


def _firsts(choices: NDArray[np.int16]) -> Bools:
    """For ranks x tokens x top-k, whether a choice is the token's first of that value."""
    columns = np.ascontiguousarray(choices.reshape(-1, choices.shape[-1]).T)
    first = np.ones(columns.shape, bool)
    for k in range(1, len(columns)):
        first[k] = (columns[:k] != columns[k]).all(axis=0)
    return np.ascontiguousarray(first.T).reshape(choices.shape)


def copies_of(targets: Ints) -> Copies:
    """A copy for each of `targets`: ranks x tokens x top-k."""
    return Copies(np.full(len(targets), targets[0].size), targets.ravel())


def distinct_copies(topk_idx: Ints, experts_per_target: int) -> Copies:
    """A copy for each token and each target that holds any of its experts. An expert of -1 is none."""
    num_sent, targets = [], []
    for ranks in blocks(len(topk_idx), width=topk_idx[0].size):
        chosen = topk_idx[ranks].astype(np.int16) // np.int16(experts_per_target)
        is_first = _firsts(chosen) & (chosen >= 0)
        num_sent.append(np.count_nonzero(is_first.reshape(len(chosen), -1), axis=1))
        targets.append(chosen.ravel().compress(is_first.ravel()))
    return Copies(np.concatenate(num_sent), np.concatenate(targets, dtype=np.int64))
