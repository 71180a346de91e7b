"""The copies of tokens that dispatch must send: one per selected expert, or one per rank that a token goes to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Bools, Ints, cache_sized_slices, stable_argsort


@dataclass(frozen=True, eq=False)
class TokenCopies:
    """The copies of tokens that all ranks send, ordered by source rank. A copy's id is its index in that order."""

    num_sent: Ints
    """The number of copies that each rank sends, including those to itself."""
    target: Ints
    """The rank that each copy goes to, by id."""

    @property
    def num_ranks(self) -> int:
        return len(self.num_sent)

    @cached_property
    def source(self) -> Ints:
        """The rank that sends each copy, by id."""
        return np.arange(self.num_ranks).repeat(self.num_sent)

    @cached_property
    def ids(self) -> Ints:
        """The ids of all copies, in order."""
        return np.arange(len(self.target))

    @cached_property
    def counts(self) -> Ints:
        """The number of copies from each rank to each rank, as sources x targets."""
        targets_by_source = self._split_by_source(self.target)
        return np.array([np.bincount(targets, minlength=self.num_ranks) for targets in targets_by_source])

    @cached_property
    def sent_by(self) -> list[Ints]:
        """For each rank, the ids of the copies that it sends, in ascending order."""
        return self._split_by_source(self.ids)

    @cached_property
    def held_by(self) -> list[Ints]:
        """For each rank, the ids of the copies that it holds after dispatch, in ascending order."""
        return np.split(stable_argsort(self.target), self.counts.sum(axis=0).cumsum()[:-1])

    def look_up(self, by_pair: Ints) -> Ints:
        """Returns `by_pair[source, target]` for each copy, where `by_pair` is an array of sources x targets."""
        entries = np.empty_like(self.target)
        targets_by_source, entries_by_source = self._split_by_source(self.target), self._split_by_source(entries)
        for row, targets, out in zip(by_pair, targets_by_source, entries_by_source, strict=True):
            out[:] = row[targets]
        return entries

    def _split_by_source(self, value_per_copy: Ints) -> list[Ints]:
        return np.split(value_per_copy, self.num_sent.cumsum()[:-1])


def make_copies_per_selection(targets: Ints) -> TokenCopies:
    """Returns one copy for each element of `targets`, which holds target ranks as ranks x tokens x top-k."""
    return TokenCopies(np.full(len(targets), targets[0].size), targets.ravel())


def make_deduplicated_copies(topk_idx: Ints, experts_per_target: int) -> TokenCopies:
    """Returns one copy for each token and each target that holds any of the token's experts.

    `topk_idx` is ranks x tokens x top-k, and -1 in it selects no expert. A target is a rank or a node, which holds
    `experts_per_target` consecutive experts.
    """
    num_sent, targets = [], []
    for ranks in cache_sized_slices(len(topk_idx), width=topk_idx[0].size):
        selected = topk_idx[ranks].astype(np.int16) // np.int16(experts_per_target)
        is_sent = _is_first_occurrence(selected) & (selected >= 0)
        num_sent.append(np.count_nonzero(is_sent.reshape(len(selected), -1), axis=1))
        targets.append(selected.ravel().compress(is_sent.ravel()))
    return TokenCopies(np.concatenate(num_sent), np.concatenate(targets, dtype=np.int64))


def _is_first_occurrence(targets: NDArray[np.int16]) -> Bools:
    """Returns whether each element of ranks x tokens x top-k differs from all earlier ones of the same token."""
    columns = np.ascontiguousarray(targets.reshape(-1, targets.shape[-1]).T)
    is_first = np.ones(columns.shape, bool)
    for k in range(1, len(columns)):
        is_first[k] = (columns[:k] != columns[k]).all(axis=0)
    return np.ascontiguousarray(is_first.T).reshape(targets.shape)
