"""Three ways to draw each token's experts, which all give the distribution of a router with noisy scores.

Each returns logical experts as tokens x top-k. They use random numbers differently, so the choice among them is part of
the routing that a seed gives.
"""

import numpy as np
from numpy.random import Generator

from epsim._util.arrays import Floats, Ints, true_indices
from epsim.job.workload.shape import WorkloadShape
from epsim.job.workload.token_copies import ShortInts

_TOKENS_PER_BLOCK = 2**18
"""This bounds the size of temporary arrays. Changing it would change the routing that a seed gives."""
_SELECTIONS_PER_WEIGHTED_BLOCK = 2**17
"""The same holds for this."""
_SCORES_PER_BLOCK = 2**16
_NEGLIGIBLE_LOG_RATIO = 100
"""No random number of 53 bits makes up for this difference between the logarithms of two weights."""


def select_by_score(shape: WorkloadShape, log_weights: Floats, num_tokens: int, rng: Generator) -> ShortInts:
    """Scores every expert, keeps the groups whose best scores are highest, and takes the top-k experts in them.

    The scores are in the order of `log_weights` plus Gumbel noise, so the top-k are a weighted sample without
    replacement. They need one logarithm where that noise needs two. No two weights may differ by more than e^700.
    """
    inverse_weights, num_dropped = np.exp(log_weights.max() - log_weights), shape.groups - shape.topk_groups
    selected, step = np.empty((num_tokens, shape.topk), np.int16), max(_SCORES_PER_BLOCK // len(log_weights), 1)
    for start in range(0, num_tokens, step):
        block = selected[start : start + step]
        scores = rng.random((len(block), len(log_weights)))
        np.log(np.subtract(1, scores, out=scores), out=scores)
        scores *= inverse_weights
        if num_dropped:
            by_group = scores.reshape(len(block), shape.groups, -1)
            best = np.maximum.reduceat(scores.ravel(), np.arange(0, scores.size, by_group.shape[2]))
            dropped = np.argsort(best.reshape(len(block), -1), axis=1)[:, :num_dropped]
            by_group[np.arange(len(block))[:, np.newaxis], dropped] = -np.inf
        block[:] = np.argpartition(scores, -shape.topk, axis=1)[:, -shape.topk :]
    return selected


def select_by_rejection_sampling(shape: WorkloadShape, num_tokens: int, rng: Generator) -> ShortInts:
    """Samples what `select_by_score` does with equal weights, at a cost that does not grow with the experts.

    With equal weights, the order of the experts by score is a random order. So it is enough to draw experts at random,
    and to reject one that the token already has or that would exceed its group limit.
    """
    selected = np.empty((num_tokens, shape.topk), np.int16)
    for start in range(0, num_tokens, _TOKENS_PER_BLOCK):
        block = selected[start : start + _TOKENS_PER_BLOCK]
        for k, experts in enumerate(_sample_block(shape, len(block), rng)):
            block[:, k] = experts
    return selected


def _sample_block(shape: WorkloadShape, num_tokens: int, rng: Generator) -> ShortInts:
    """Returns the logical experts of one block of tokens, as top-k x tokens."""
    experts_per_group = shape.logical_experts // shape.groups
    has_group_limit = shape.topk_groups < shape.groups
    selected, num_groups_used = np.empty((shape.topk, num_tokens), np.int16), np.zeros(num_tokens, np.int16)
    for k in range(shape.topk):
        # The first round covers every token, and a slice is much faster than indices.
        pending: Ints | slice = slice(None)
        earlier, is_full = selected[:k], num_groups_used == shape.topk_groups
        while num_pending := earlier.shape[1]:
            selected[k][pending] = drawn = rng.integers(shape.logical_experts, size=num_pending, dtype=np.int16)
            is_rejected = (earlier == drawn).any(axis=0)
            if has_group_limit:
                is_rejected |= is_full & (earlier // experts_per_group != drawn // experts_per_group).all(axis=0)
            rejected = true_indices(is_rejected)
            pending = rejected if isinstance(pending, slice) else pending[rejected]
            earlier, is_full = earlier.take(rejected, axis=1), is_full[rejected]
        if has_group_limit:
            num_groups_used += (selected[:k] // experts_per_group != selected[k] // experts_per_group).all(axis=0)
    return selected


def select_by_weight(shape: WorkloadShape, log_weights: Floats, num_tokens: int, rng: Generator) -> ShortInts:
    """Samples what `select_by_score` does, at a cost that does not grow with the experts.

    A token draws one expert after another in proportion to their weights, and rejects those that it has. Once it has
    reached its group limit, it draws only from its groups.
    """
    lists, selected = _ExpertLists(log_weights, shape.groups), np.empty((num_tokens, shape.topk), np.int16)
    step = _SELECTIONS_PER_WEIGHTED_BLOCK // shape.topk
    for start in range(0, num_tokens, step):
        block = selected[start : start + step]
        block[:] = _sample_weighted_block(shape, lists, len(block), rng).T
    return selected


class _ExpertLists:
    """A list of all experts and a list for each group, in one array. Each has its heaviest expert first.

    A draw may leave out the start of a list. A token leaves out the heavy experts that it has, which it would otherwise
    draw almost every time. Each list ends with an entry that is never drawn, so that all of it can be left out.
    """

    def __init__(self, log_weights: Floats, num_groups: int) -> None:
        log_weights, experts, log_totals = log_weights - log_weights.max(), [], []
        floor = log_weights.min() - _NEGLIGIBLE_LOG_RATIO
        for rows in (np.arange(len(log_weights)).reshape(num_rows, -1) for num_rows in (1, num_groups)):
            ascending = np.take_along_axis(rows, log_weights[rows].argsort(axis=1, kind="stable"), axis=1)
            totals = np.logaddexp.accumulate(log_weights[ascending], axis=1)
            experts.append(np.pad(ascending[:, ::-1], ((0, 0), (0, 1))).ravel())
            log_totals.append(np.pad(totals[:, ::-1], ((0, 0), (0, 1)), constant_values=floor).ravel())
        self.experts = np.concatenate(experts, dtype=np.int16)
        self.log_totals = np.concatenate(log_totals)
        """The logarithm of the total weight from each position to the end of its list."""
        is_end = self.log_totals == floor
        self.group_starts = true_indices(is_end)[:-1] + 1
        # Each list has a higher offset than the one before, which makes the keys ascend throughout.
        self._keys = (is_end.cumsum() - is_end) * (_NEGLIGIBLE_LOG_RATIO - floor) - self.log_totals

    def draw(self, starts: Ints, rng: Generator) -> Ints:
        """Returns a position from each start to the end of its list, in proportion to the weights."""
        return self._keys.searchsorted(self._keys[starts] + rng.standard_exponential(len(starts)), side="right") - 1


def _sample_weighted_block(shape: WorkloadShape, lists: _ExpertLists, num_tokens: int, rng: Generator) -> ShortInts:
    """Returns the logical experts of one block of tokens, as top-k x tokens."""
    experts_per_group = shape.logical_experts // shape.groups
    has_group_limit = shape.topk_groups < min(shape.groups, shape.topk)
    selected, num_groups_used = np.empty((shape.topk, num_tokens), np.int16), np.zeros(num_tokens, np.int64)
    # Where each token's draws start: in the list of all experts, and in the list of each group that it has used.
    starts = np.zeros((1 + shape.topk_groups if has_group_limit else 1, num_tokens), np.int64)
    for k in range(shape.topk):
        pending = np.arange(num_tokens)
        while len(pending):
            rows = np.zeros(len(pending), np.int64)
            if len(full := true_indices(num_groups_used[pending] == shape.topk_groups)):
                log_totals = lists.log_totals[starts[1:, pending[full]]]
                rows[full] = 1 + (log_totals - np.log(rng.standard_exponential(log_totals.shape))).argmax(axis=0)
            positions = lists.draw(first := starts[rows, pending], rng)
            starts[rows, pending] = first + (positions == first)
            selected[k, pending] = drawn = lists.experts[positions]
            pending = pending[(selected[:k, pending] == drawn).any(axis=0)]
        if has_group_limit:
            groups = selected[: k + 1] // experts_per_group
            in_new_group = true_indices((groups[:k] != groups[k]).all(axis=0))
            num_groups_used[in_new_group] += 1
            starts[num_groups_used[in_new_group], in_new_group] = lists.group_starts[groups[k, in_new_group]]
    return selected
