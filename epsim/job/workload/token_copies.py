"""The copies of tokens that dispatch must send: one per selected expert, or one per rank that a token goes to."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from epsim._util.arrays import Bools, Ints, cache_sized_slices

ShortInts = NDArray[np.int16]
"""Holds ranks or experts in a quarter of the memory. Programs get `Ints`, in which their products cannot overflow."""


@dataclass(frozen=True, eq=False)
class TokenCopies:
    """The copies of tokens that all ranks send, ordered by source rank. A copy's id is its index in that order.

    With `tokens_per_id`, several copies share an id. Only `counts` then counts copies, and the rest is by id.
    """

    num_sent: Ints
    """The number of ids that each rank sends, including those to itself."""
    _target: ShortInts
    tokens_per_id: Ints | None = None
    """The number of copies that each id stands for, or None if each has its own id."""

    @staticmethod
    def from_counts(counts: Ints) -> "TokenCopies":
        """Returns one id for each nonzero element of `counts`, whose first axis is the source and last the target."""
        indices = counts.nonzero()
        num_sent = np.bincount(indices[0], minlength=len(counts))
        return TokenCopies(num_sent, indices[-1].astype(np.int16), counts[indices])

    @property
    def num_ranks(self) -> int:
        return len(self.num_sent)

    @cached_property
    def source(self) -> Ints:
        """The rank that sends each copy, by id."""
        return np.arange(self.num_ranks).repeat(self.num_sent)

    @cached_property
    def target(self) -> Ints:
        """The rank that each copy goes to, by id."""
        return self._target.astype(np.int64)

    @cached_property
    def ids(self) -> Ints:
        """The ids of all copies, in order."""
        return np.arange(len(self._target))

    @cached_property
    def counts(self) -> Ints:
        """The number of copies from each rank to each rank, as sources x targets."""
        counts = np.zeros((self.num_ranks, self.num_ranks), np.int64)
        if self.tokens_per_id is not None:
            np.add.at(counts.ravel(), self.source * self.num_ranks + self.target, self.tokens_per_id)
            return counts
        for row, ids in zip(counts, _consecutive_slices(self.num_sent), strict=True):
            row[:] = count_values(self._target[ids], self.num_ranks)
        return counts

    @cached_property
    def sent_by(self) -> list[Ints]:
        """For each rank, the ids of the copies that it sends, in ascending order."""
        return [self.ids[ids] for ids in _consecutive_slices(self.num_sent)]

    @cached_property
    def held_by(self) -> list[Ints]:
        """For each rank, the ids of the copies that it holds after dispatch, in ascending order."""
        return group_indices(self._target, self.num_ranks)

    @cached_property
    def by_pair(self) -> "TokenCopies":
        """The same copies, with one id for all that go from one rank to another. `counts` still counts copies.

        If those always share their messages, the token check finds the same with far fewer ids.
        """
        return TokenCopies.from_counts(self.counts)

    def look_up(self, by_pair: Ints) -> Ints:
        """Returns `by_pair[source, target]` for each copy, where `by_pair` is an array of sources x targets."""
        entries = np.empty(len(self._target), np.int64)
        for row, ids in zip(by_pair, _consecutive_slices(self.num_sent), strict=True):
            entries[ids] = row.take(self._target[ids])
        return entries


def count_values(values: ShortInts, below: int) -> Ints:
    """Does what `np.bincount` does, without converting all of a long array to 64 bits at once."""
    counts = np.zeros(below, np.int64)
    for block in cache_sized_slices(len(values)):
        counts += np.bincount(values[block], minlength=below)
    return counts


def group_indices(groups: ShortInts, num_groups: int) -> list[Ints]:
    """Returns, for each group, the indices of its elements in ascending order."""
    order = groups.argsort(kind="stable")
    return [order[part] for part in _consecutive_slices(count_values(groups, num_groups))]


def _consecutive_slices(lengths: Ints) -> list[slice]:
    ends = lengths.cumsum().tolist()
    return [*map(slice, [0, *ends], ends)]


def make_copies_per_selection(selected: ShortInts, local_experts: int) -> TokenCopies:
    """Returns one copy for each element of `selected`, which holds experts as ranks x tokens x top-k."""
    return TokenCopies(np.full(len(selected), selected[0].size), selected.ravel() // local_experts)


def make_deduplicated_copies(selected: ShortInts, experts_per_target: int) -> TokenCopies:
    """Returns one copy for each token and each target that holds any of the token's experts.

    `selected` holds experts as ranks x tokens x top-k. A target is a rank or a node, which holds `experts_per_target`
    consecutive experts.
    """
    num_ranks, num_tokens, topk = selected.shape
    num_sent, copies, end = np.zeros(num_ranks, np.int64), np.empty(selected.size, np.int16), 0
    for ranks in cache_sized_slices(num_ranks, width=num_tokens * topk):
        for tokens in cache_sized_slices(num_tokens, width=topk):
            targets = selected[ranks, tokens] // np.int16(experts_per_target)
            is_sent = _is_first_occurrence(targets)
            num_sent[ranks] += [*map(np.count_nonzero, is_sent)]
            sent = targets.ravel().compress(is_sent.ravel())
            copies[end : end + len(sent)] = sent
            end += len(sent)
    return TokenCopies(num_sent, copies[:end])


def _is_first_occurrence(targets: ShortInts) -> Bools:
    """Returns whether each element of ranks x tokens x top-k differs from all earlier ones of the same token."""
    columns = np.ascontiguousarray(targets.reshape(-1, targets.shape[-1]).T)
    is_first = np.ones((columns.shape[1], len(columns)), bool)
    for k in range(1, len(columns)):
        is_first[:, k] = (columns[:k] != columns[k]).all(axis=0)
    return is_first.reshape(targets.shape)
